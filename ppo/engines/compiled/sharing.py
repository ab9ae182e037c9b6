"""A minibatch's gradient on several threads.

Its parts depend on sizes alone and are added in order, so the threads never change the result.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from ppo.engines.compiled.alignment import aligned_zeros
from ppo.engines.compiled.flat import FlatNetwork
from ppo.engines.compiled.kernels.learning import GRAD_NORM
from ppo.engines.compiled.kernels.network import CHUNK
from ppo.engines.compiled.kernels.table import ACTION_HEAD, INPUTS, OUTPUTS, VALUE_HEAD, WRITES
from ppo.engines.compiled.kernels.work_queue import CLOSED, STATE, share_gradient
from ppo.utils.machine import available_cores

# Rows times weights. Below this, moving weights between cores costs what a second core saves.
LEAST_WORK = 1_500_000
MOST_PARTS, ROWS_FOR_MOST = 4, 512
# A leader that got less of a core than this is on a busy machine, where helpers hold it up.
LEAST_SHARE = 0.8
LINE = 16  # 8-byte entries that keep one thread's row out of another's cache lines


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_PARTS - 1, "ppo-gradient")


class SharedGradient:
    def __init__(self, network: FlatNetwork) -> None:
        self._layers, self._size = network.layers, network.size
        self.threads = min(torch.get_num_threads(), available_cores())
        self._is_crowded = False
        self._queue: np.ndarray | None = None
        self._allocate(1)

    @contextlib.contextmanager
    def working_on(self, data: tuple[np.ndarray, ...]) -> Iterator[None]:
        """`data` is as `share_gradient` takes it."""
        self._data, began, used = data, time.perf_counter(), time.thread_time()
        try:
            yield
        finally:
            self._close_queue()
        self._is_crowded = time.thread_time() - used < LEAST_SHARE * (time.perf_counter() - began)

    def compute(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the metrics, in buffers that the next call reuses."""
        rows = len(indices)
        if rows > len(self._order):
            self._close_queue()
            self._allocate(rows)
        if self._queue is None:
            self._open_queue()
        self._order[:rows] = indices
        self._work(rows, self._parts(rows))
        return self._result

    def _parts(self, rows: int) -> int:
        if rows < 2 or rows * self._size < LEAST_WORK:
            return 1
        return MOST_PARTS if rows >= ROWS_FOR_MOST else 2

    def _open_queue(self) -> None:
        parts = self._parts(len(self._order))
        self._queue = np.zeros((parts, LINE), np.int64)
        arrays = self._queue, self._order, self._data, self._buffers
        # Views are taken anew for each queue: they would come apart in a copy of the learner.
        grads, totals = self._buffers[-2:]
        self._result = grads[0, : self._size], totals[0, : GRAD_NORM + 1]
        self._work = functools.partial(share_gradient, *arrays)
        with contextlib.suppress(RuntimeError):  # no thread can be started
            for _ in range(0 if self._is_crowded else min(self.threads, parts) - 1):
                _helpers().submit(self._work, 0, 0)

    def _close_queue(self) -> None:
        if self._queue is not None:
            self._queue[:, STATE] = CLOSED
            self._queue = None

    def _allocate(self, rows: int) -> None:
        layers, parts = self._layers, self._parts(rows)
        used = CHUNK * (layers[VALUE_HEAD, WRITES] + 1)
        sizes = used, used + 3 * layers[ACTION_HEAD, OUTPUTS]
        grads = aligned_zeros(parts, self._size)
        transposed = aligned_zeros(parts, grads.shape[1] + layers[:, INPUTS].max())
        self._order = np.zeros(rows, np.int64)
        arrays = [aligned_zeros(parts, size) for size in sizes]
        self._buffers = *arrays, transposed, grads, np.zeros((parts, LINE))
