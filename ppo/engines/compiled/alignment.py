"""Arrays that begin at a cache line, on which the kernels are quicker."""

import numpy as np


def aligned_zeros(rows: int, width: int) -> np.ndarray:
    """Float32 rows of at least `width`, each at the start of a cache line."""
    width += -width % 16
    room = np.zeros(rows * width + 15, np.float32)
    start = -room.ctypes.data % 64 // 4
    return room[start : start + rows * width].reshape(rows, width)


def aligned(values: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(1, len(values))[0, : len(values)]
    copy[:] = values
    return copy
