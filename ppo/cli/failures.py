"""Say in plain words why a command failed, where the cause is the input or the machine."""

import errno
import re

from ppo.errors import InputError, RunError, describe

# Torch has a class only for a GPU's allocator. CUDA itself and the CPU's raise RuntimeError.
NO_MEMORY = re.compile(r"OutOfMemoryError|out of memory|can't allocate memory|not enough memory")
TRAINING_SIZES = "--num-envs, --rollout-length, --minibatch-size or --hidden"
SIZES = {
    "train": TRAINING_SIZES,
    "tune": TRAINING_SIZES,
    "plan": "--num-envs, --candidates, --horizon or --members",
    "evaluate": "--episodes",
    "record": "--episodes or --workers",
}


def explain(error: Exception, command: str) -> str | None:
    """None for a fault of the trainer's own, whose traceback is the best report."""
    lower = f"Lower {SIZES[command]}, or close" if command in SIZES else "Close"
    cure = f"{lower} other programs."
    if isinstance(error, InputError | RunError):
        return f"{error}\n{cure}" if _is_out_of_memory(error.__cause__) else str(error)
    if _is_out_of_memory(error):
        return f"{'the GPU' if 'CUDA' in str(error) else 'the machine'} ran out of memory. {cure}"
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or repr(error)}."
    return None


def _is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, RuntimeError):
        return bool(NO_MEMORY.search(describe(error)))
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
