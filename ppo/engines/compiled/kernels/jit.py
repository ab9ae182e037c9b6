"""How kernels are compiled and cached."""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event

from ppo.config import constants
from ppo.errors import notice

F = np.float32
Array = Any  # numba's view of an array, a tuple of them or a scalar, which it types itself
# Kernels take in the constants when they compile.
FILES = [*sorted(Path(__file__).parent.glob("*.py")), Path(constants.__file__)]
SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, FILES)))


def kernel(*fastmath: str) -> Callable[[Callable[..., object]], Any]:
    """Compile with the given liberties. Full fastmath would make the checks for NaN vanish."""

    def decorate(function: Callable[..., object]) -> object:
        # The name keys numba's cache, which would miss a change to a callee in another file.
        function.__qualname__ += f"_{SOURCES:08x}"
        options: dict[str, Any] = {"fastmath": {"contract", *fastmath}, "error_model": "numpy"}
        # With no runtime, a view costs no count of references.
        options |= {"nogil": True, "no_cfunc_wrapper": True, "_nrt": False}
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder is writable
            return numba.njit(**options)(function)

    return decorate


# With no runtime, only a function that is inlined may return a view.
view: Any = numba.njit(inline="always")


def announcing_compilation() -> AbstractContextManager[object]:
    """A context that tells the user why it is slow, if numba starts to compile."""
    return event.install_listener("numba:compile", _ANNOUNCER)


class _Announcer(event.Listener):
    told = False

    def on_start(self, event: event.Event) -> None:
        if not self.told:
            self.told = True
            notice("Compiling the engine for this machine. It takes some seconds, and is cached.")

    def on_end(self, event: event.Event) -> None:
        pass


_ANNOUNCER = _Announcer()
