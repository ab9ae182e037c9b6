"""Independent random streams from one seed."""

import contextlib
import threading
import zlib
from collections.abc import Iterator

import numpy as np


def derive_seed(seed: int | None, purpose: str, *numbers: int) -> int:
    """A seed that shares no stream with that of another purpose or of a neighboring seed.

    It is a Python int below 2**30: ALE and EnvPool refuse 2**31, and copies add their index to it.
    """
    key = (zlib.crc32(purpose.encode()), *numbers)
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 2)


_GLOBALS = threading.RLock()
GLOBALS_SECONDS = 5


@contextlib.contextmanager
def borrowing_globals() -> Iterator[None]:
    """One thread at a time may put its own state into the global generators.

    The wait has a limit, since an environment in one thread may be waiting for one in another.
    """
    is_held = _GLOBALS.acquire(timeout=GLOBALS_SECONDS)
    try:
        yield
    finally:
        if is_held:
            _GLOBALS.release()


@contextlib.contextmanager
def restored_on_error(rng: np.random.Generator) -> Iterator[None]:
    before = rng.bit_generator.state
    try:
        yield
    except BaseException:
        rng.bit_generator.state = before
        raise
