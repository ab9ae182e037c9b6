"""How kernels are compiled and cached."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event

from ppo.errors import notice

F = np.float32
Array = Any
SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def kernel(*fastmath: str) -> Callable[[Any], Any]:
    """Compile with the given liberties. Full fastmath would make the checks for NaN vanish."""

    def decorate(function: Any) -> Any:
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


def announcing_compilation() -> Any:
    """A context that tells the user why it is slow, if numba starts to compile."""
    return event.install_listener("numba:compile", _ANNOUNCER)


class _Announcer(event.Listener):
    told = False

    def on_start(self, event: Any) -> None:
        if not self.told:
            self.told = True
            notice("Compiling the engine for this machine. It takes some seconds, and is cached.")

    def on_end(self, event: Any) -> None:
        pass


_ANNOUNCER = _Announcer()
