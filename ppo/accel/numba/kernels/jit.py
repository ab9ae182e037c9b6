"""How kernels are compiled and cached."""

import contextlib
import gc
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, event
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult

from ppo.config import constants
from ppo.errors import notice
from ppo.utils.machine import release_freed_memory

F = np.float32
Array = Any  # numba's view of an array, a tuple of them or a scalar, which it types itself
# Kernels take in the constants when they compile.
FILES = [*sorted(Path(__file__).parent.glob("*.py")), Path(constants.__file__)]
SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, FILES)))


def kernel(*fastmath: str, is_inner: bool = False) -> Callable[[Callable[..., object]], Any]:
    """Compile with the given liberties. Full fastmath would make the checks for NaN vanish.

    An inner kernel takes less time and memory to compile, but only other kernels may call it.
    """

    def decorate(function: Callable[..., object]) -> object:
        # The name keys numba's cache, which would miss a change to a callee in another file.
        function.__qualname__ += f"_{SOURCES:08x}"
        options: dict[str, Any] = {"fastmath": {"contract", *fastmath}, "error_model": "numpy"}
        options |= {"nogil": True, "no_cfunc_wrapper": True, "no_cpython_wrapper": is_inner}
        options["_nrt"] = False  # with no runtime, a view costs no count of references
        compiled = numba.njit(**options)(function)
        with contextlib.suppress(RuntimeError):  # no folder is writable
            compiled._cache = _ForgivingCache(function)  # noqa: SLF001 (as cache=True does)
        return compiled

    return decorate


class _ForgivingCache(caching.FunctionCache):
    """An entry that can't be read or written costs a compilation, and never the run."""

    def load_overload(self, sig: object, target_context: BaseContext) -> CompileResult | None:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()  # an empty index, so that the new entry can be saved
            return None

    def save_overload(self, sig: object, data: CompileResult) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)
            # Numba doesn't sync, so a power cut could leave holes in the machine code.
            for path in Path(self.cache_path).glob(f"*_{SOURCES:08x}*.nbc"):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())


# With no runtime, only a function that is inlined may return a view. It also spares the megabytes
# that numba keeps of each function that it compiles.
inlined: Any = numba.njit(inline="always")


@contextlib.contextmanager
def announcing_compilation() -> Iterator[None]:
    """Tell the user why it is slow, if numba starts to compile. Then give back what that took."""
    before = _ANNOUNCER.compilations
    with event.install_listener("numba:compile", _ANNOUNCER):
        yield
    if _ANNOUNCER.compilations > before:
        gc.collect()
        release_freed_memory()


class _Announcer(event.Listener):
    compilations = 0

    def on_start(self, event: event.Event) -> None:
        self.compilations += 1
        if self.compilations == 1:
            notice("Compiling the engine for this machine. It takes some seconds, and is cached.")

    def on_end(self, event: event.Event) -> None:
        pass


_ANNOUNCER = _Announcer()
