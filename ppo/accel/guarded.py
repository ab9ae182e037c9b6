"""Call a step through `torch.compile`, and learn which code its guards chose.

Torch rewrites a function into code that fetches the tensors, calls the compiled graph, builds the
result and repeats the function's changes in Python. Getting to that code takes longer than a small
network does, even if the guards are skipped, so later calls go to it directly.

`aot_compile` gives such code too. But in torch 2.13 it never finds its work in the cache, and in a
seeded run it can fetch that of another graph.
"""

import inspect
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch

from ppo.utils.nested import Nested

# Torch caches a graph that calls one of these only if it is told when their code has changed.
CALLED_IN_GRAPHS = {"learning": "_clipped_gradients", "lstm": "_recur"}
CHECKSUMS = {
    f"ppo.accel.{module}.{name}": sha256(Path(__file__).with_stem(module).read_bytes()).hexdigest()
    for module, name in CALLED_IN_GRAPHS.items()
}
OLDEST_TORCH = "2.13"  # that is known to have all these options
OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "cpp_wrapper": True,
    "cpp.vec_isa_ok": True,  # trial builds for each set of instructions would take ten seconds
    "size_asserts": False,
    "fallback_random": True,  # the draws are the plain step's, so the two can be compared
    "unsafe_marked_cacheable_functions": CHECKSUMS,
}
Step = Callable[..., Nested]
Direct = Callable[[Step, Nested], Nested]
_config: Any = torch.compiler.config
_last = threading.local()


class Guarded:
    """One step. Torch compiles a version of it for each set of the Python values that it reads."""

    def __init__(self, rows_vary: bool) -> None:
        """With `rows_vary`, a version serves for any length of the step's first input."""
        self._rows_vary = rows_vary
        self._direct: dict[CodeType, Direct] = {}

    @cached_property
    def _compiled(self) -> Direct:
        """Made at the first call, where a failure leaves the step to run eagerly."""
        if torch.__version__ < OLDEST_TORCH:
            raise RuntimeError(f"that needs torch {OLDEST_TORCH} or later")
        # Torch keeps versions by the code object. With one of its own, a run is the same whatever
        # ran before it in the process.
        own = FunctionType(_call.__code__.replace(), globals())
        return torch.compile(own, fullgraph=True, dynamic=False, options=OPTIONS)

    def __call__(self, function: Step, inputs: Nested) -> tuple[Nested, Direct | None]:
        """The result, and the version that gave it, if this torch lets that be known."""
        _last.code, compiled = None, self._compiled
        with _config.patch(dynamic_sources="L['inputs'][0]") if self._rows_vary else nullcontext():
            result = compiled(function, inputs)
        code = _last.code
        if code is None or code.co_qualname != _call.__qualname__:
            return result, None
        return result, self._direct.setdefault(code, FunctionType(code, globals()))


def _call(function: Step, inputs: Nested) -> Nested:
    if CAN_DEFER:
        _note_caller()
    return function(*inputs)


def _note_caller() -> None:
    frame: Any = inspect.currentframe()
    _last.code = frame.f_back.f_code


# Torch doesn't trace these functions, but has the rewritten code call them.
if CAN_DEFER := hasattr(_config, "reorderable_logging_functions"):
    _config.reorderable_logging_functions.add(_note_caller)
