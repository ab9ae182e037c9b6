"""The threads that share a gradient, and Muon's step."""

import contextlib
import functools
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from ppo.accel.numba.actor import aligned_zeros
from ppo.accel.numba.flat import FlatNetwork
from ppo.accel.numba.kernels.learning import GRAD_NORM
from ppo.accel.numba.kernels.muon import SPARE_ROWS
from ppo.accel.numba.kernels.network import CHUNK
from ppo.accel.numba.kernels.table import ACTION_HEAD, INPUTS, OUTPUTS, VALUE_HEAD, WRITES
from ppo.accel.numba.kernels.work_queue import CLOSED, GRADIENT, MUON, STATE, share
from ppo.utils.machine import available_cores

# Rows times weights. Below this, moving weights between cores costs what a second core saves.
LEAST_WORK = 1_500_000
MOST_PARTS, ROWS_FOR_MOST = 4, 512
# A leader that got less of a core than this is on a busy machine, where helpers hold it up.
LEAST_SHARE = 0.8
LINE = 16  # 8-byte entries that keep one thread's row out of another's cache lines


class Team:
    """A job's parts depend on sizes alone and are added in order, so threads change no result."""

    def __init__(self, network: FlatNetwork, matrices: list[tuple[int, ...]]) -> None:
        self._layers, self._size = network.layers, network.size
        self._matrices, self._lr = np.array(matrices, int).reshape(-1, 3), np.zeros(1)
        self.threads = min(torch.get_num_threads(), available_cores())
        self._is_crowded = False
        self._queue: np.ndarray | None = None
        self._helpers: list[Future[None]] = []
        self._allocate(1)

    @contextlib.contextmanager
    def working_on(self, data: tuple[np.ndarray, ...], momentum: np.ndarray) -> Iterator[None]:
        """`data` is as the kernel `gradient` takes it."""
        self._data, self._momentum = data, momentum
        began, used = time.perf_counter(), time.thread_time()
        try:
            yield
        finally:
            self._close_queue()
        self._is_crowded = time.thread_time() - used < LEAST_SHARE * (time.perf_counter() - began)

    def gradient(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the metrics, in buffers that the next call reuses."""
        rows = len(indices)
        if rows > len(self._order):
            self._close_queue()
            self._allocate(rows)
        if self._queue is None:
            self._open_queue()
        elif self._helpers and self._helpers[0].done():  # they left in a pause between epochs
            self._call_helpers(len(self._helpers))
        self._order[:rows] = indices
        self._work(GRADIENT, rows, self._parts(rows))
        return self._result

    def muon(self, lr: float) -> None:
        """Move the matrices by the last gradient, which `adam` has clipped."""
        self._lr[0] = lr
        self._work(MUON, len(self._matrices), len(self._spare))

    def _parts(self, rows: int) -> int:
        if rows < 2 or rows * self._size < LEAST_WORK:
            return 1
        return MOST_PARTS if rows >= ROWS_FOR_MOST else 2

    def _open_queue(self) -> None:
        parts = self._parts(len(self._order))
        self._queue = np.zeros((parts, LINE), np.int64)
        for_muon = self._momentum, self._matrices, self._lr, self._spare
        arrays = self._queue, self._order, self._data, self._buffers
        # Views are taken anew for each queue: they would come apart in a copy of the learner.
        grads, totals = self._buffers[-2:]
        self._result = grads[0, : self._size], totals[0, : GRAD_NORM + 1]
        self._work = functools.partial(share, *arrays, for_muon if len(self._matrices) else None)
        self._call_helpers(0 if self._is_crowded else min(self.threads, parts) - 1)

    def _call_helpers(self, count: int) -> None:
        self._helpers = []
        with contextlib.suppress(RuntimeError):  # no thread can be started
            self._helpers = [_pool().submit(self._work, 0, 0, 0) for _ in range(count)]

    def _close_queue(self) -> None:
        if self._queue is not None:
            self._queue[:, STATE] = CLOSED
            self._queue, self._helpers = None, []

    def _allocate(self, rows: int) -> None:
        layers, parts = self._layers, self._parts(rows)
        used = CHUNK * (layers[VALUE_HEAD, WRITES] + 1)
        sizes = used, used + 3 * layers[ACTION_HEAD, OUTPUTS]
        grads = aligned_zeros(parts, self._size)
        transposed = aligned_zeros(parts, grads.shape[1] + layers[:, INPUTS].max())
        self._order = np.zeros(rows, np.int64)
        arrays = [aligned_zeros(parts, size) for size in sizes]
        self._buffers = *arrays, transposed, grads, np.zeros((parts, LINE))
        largest = self._matrices[:, 1:].prod(axis=1).max(initial=0)
        self._spare = aligned_zeros(parts * SPARE_ROWS, largest).reshape(parts, SPARE_ROWS, -1)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_PARTS - 1, "ppo-gradient")
