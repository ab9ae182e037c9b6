"""Start a Python process that runs one of our modules."""

import os
import subprocess
import sys
from typing import Any

# Left alone, every maths library would take every core in every process.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def start_child(module: str, args: tuple[int, ...], threads: int, **options: Any) -> Any:
    """Call the module's `main`. Unlike multiprocessing, this doesn't import the user's script."""
    path = [os.path.abspath(entry) for entry in sys.path]
    program = f"import sys; sys.path[:] = {path!a}; from {module} import main; main(*{args})"
    return subprocess.Popen(
        [sys.executable, "-u", "-c", program],
        start_new_session=True,  # Ctrl-C is for the parent
        env=dict.fromkeys(THREAD_VARIABLES, str(threads)) | dict(os.environ),
        **options,
    )
