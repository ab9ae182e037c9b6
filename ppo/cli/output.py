"""How a command ends: its result as JSON, a signal, or a failure in plain words."""

import errno
import json
import os
import re
from collections.abc import Callable, Mapping

from ppo.errors import InputError, RunError, describe
from ppo.interfaces import Settings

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


def reserve_stdout(given: Settings) -> Callable[[Mapping[str, object]], None] | None:
    """Take --json from `given`. If it is there, return the function that prints the result.

    All other output then goes to standard error, for good: if it were put back, output that C
    code has buffered would land after the JSON.
    """
    if not given.pop("json", False):
        return None
    print(end="", flush=True)
    reserved = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def print_result(result: Mapping[str, object]) -> None:
        # Strict JSON has no NaN or infinity, at any depth.
        strict = json.loads(json.dumps(result), parse_constant=lambda _: None)
        try:
            with reserved:
                print(json.dumps(strict), file=reserved)
        except OSError as error:
            raise RunError(f"can't print the result: {error.strerror}.") from None

    return print_result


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
