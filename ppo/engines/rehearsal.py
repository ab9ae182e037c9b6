"""Find what a CUDA graph can't hold, by watching one eager call.

A wait for the GPU would break the capture. A change in Python would be left out of the replays.
"""

import contextlib
import contextvars
import pickle
import random
import sysconfig
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])
WAIT_WARNING = "synchronizing CUDA operation"
_FOR_A_GRAPH = contextvars.ContextVar("for_a_graph", default=False)


def is_traced() -> bool:
    """Whether this step is being compiled or captured, and so must not look at a value."""
    return torch.compiler.is_compiling() or _FOR_A_GRAPH.get()


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """Torch's distributions check their arguments on the host. The eager steps still do."""
    validates, token = Distribution._validate_args, _FOR_A_GRAPH.set(True)  # noqa: SLF001 (no getter)
    Distribution.set_default_validate_args(False)
    try:
        with _WithoutWaits():
            yield
    finally:
        Distribution.set_default_validate_args(validates)
        _FOR_A_GRAPH.reset(token)


@contextlib.contextmanager
def rehearsing(owners: Sequence[object]) -> Iterator[list[str]]:
    """The list holds the obstacles once the block has ended."""
    obstacles: list[str] = []

    def note(message: Warning | str, *_: object) -> None:
        if WAIT_WARNING in str(message):
            obstacles.append(f"a CUDA graph can't wait for the GPU{_place()}")

    kept = attributes(owners)  # alive, so that no new object takes one's id
    before, mode = _python_state(kept), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="always"), without_waiting():
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield obstacles
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    after = _python_state(attributes(owners))
    changed = [name for name, value in before.items() if after.get(name) != value]
    obstacles += [f"it changes {name} in Python, which a CUDA graph would skip" for name in changed]


def attributes(owners: Sequence[object]) -> dict[str, object]:
    """Of the owners, and of all the modules that they are or hold."""
    found: dict[str, object] = {}
    for owner in owners:
        own, root = getattr(owner, "__dict__", {}), type(owner).__name__
        found |= {root: owner} | {f"{root}.{name}": value for name, value in own.items()}
    for prefix, value in list(found.items()):
        for path, module in (
            value.named_modules(prefix=prefix) if isinstance(value, nn.Module) else ()
        ):
            inside = vars(module) | dict(module.named_buffers(recurse=False))
            found |= {f"{path}.{name}": part for name, part in inside.items()}
    return found


def _python_state(values: Mapping[str, object]) -> dict[str, object]:
    state = {name: _mark(value) for name, value in values.items()}
    state["the state of random"] = random.getstate()
    state["the state of np.random"] = pickle.dumps(np.random.get_state(legacy=False))
    state["the CPU's random state"] = torch.get_rng_state().numpy().tobytes()
    return state


def _mark(value: object) -> object:
    """Something that differs once a value has been changed or replaced."""
    if isinstance(value, np.random.Generator):
        return pickle.dumps(value.bit_generator.state)
    if isinstance(value, list | dict | set | deque):
        return id(value), len(value)
    return repr(value) if isinstance(value, int | float) else id(value)


def _place() -> str:
    """The last line of the user's code on the way here, if there is one inside the step."""
    others = *LIBRARIES, sysconfig.get_path("stdlib")
    for frame, line in traceback.walk_stack(None):
        if frame.f_code.co_name == "_rehearse":
            break
        if not frame.f_code.co_filename.startswith(others):
            return f", at {frame.f_code.co_filename}:{line}"
    return ""


class _WithoutWaits(TorchFunctionMode):
    """Stands in for the two calls by which `Normal(mean, 0.5).sample()` would wait for the GPU."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        match args:
            case (Tensor() as mean, Tensor() as std) if func is torch.normal and not kwargs:
                if mean.shape == std.shape:
                    return torch.addcmul(mean, std, torch.randn_like(mean)).detach()
            case (number,) if func is torch.tensor and type(number) in (int, float):
                return torch.full((), number, **kwargs or {})
        return func(*args, **kwargs or {})
