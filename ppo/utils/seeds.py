"""Independent random streams from one seed."""

import zlib

import numpy as np


def derive_seed(seed: int | None, purpose: str, *numbers: int) -> int:
    """A seed that shares no stream with that of another purpose or of a neighboring seed.

    It is a Python int below 2**30: ALE and EnvPool refuse 2**31, and copies add their index to it.
    """
    key = (zlib.crc32(purpose.encode()), *numbers)
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 2)
