"""The threads that share a gradient step.

An actor and a critic that are apart, and about as large, are two *sides*, whose weights can each
stay on one core. A side's rows may be cut into *pieces* as well. Adam takes the weights in two
*halves*, which are the sides if there are two.
"""

import bisect
import contextlib
import functools
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from ppo.accel.numba.actor import aligned_zeros
from ppo.accel.numba.flat import FlatNetwork
from ppo.accel.numba.kernels import work_queue
from ppo.accel.numba.kernels.muon import SPARE_ROWS
from ppo.accel.numba.kernels.network import CHUNK, activations_size
from ppo.accel.numba.kernels.table import (
    ACTION_HEAD,
    INPUTS,
    KIND,
    OUTPUTS,
    PICK,
    VALUE_HEAD,
    WEIGHTS,
    feeding,
    is_apart,
)
from ppo.accel.numba.kernels.work_queue import ADAM, ADD_UP, CLOSED, DONE, GRADIENT, MEASURE, MUON
from ppo.config.constants import UPDATE_METRICS
from ppo.engines.base import Pool
from ppo.utils.backoff import Backoff
from ppo.utils.machine import available_cores

# Rows times weights. Below these, a second core saves no more than it costs.
WORK_FOR_PIECES, WORK_FOR_SIDES = 1_500_000, 300_000
ROWS_FOR_DOUBLING = 512, 2048, 8192  # a gradient has 2 parts, and twice as many from each of these
MOST_PARTS = 2 << len(ROWS_FOR_DOUBLING)
LEAST_SIDE = 0.4  # of the weights
# A leader that got less of a core than this is on a busy machine, where helpers hold it up.
LEAST_SHARE, MOST_UPDATES_ALONE = 0.8, 32
LINE = 16  # 8-byte entries that keep one thread's row out of another's cache lines


class Team:
    """A job's parts depend on sizes alone and are added in order, so threads change no result."""

    def __init__(self, network: FlatNetwork, matrices: list[tuple[int, ...]]) -> None:
        self._layers, self._size = network.layers, network.size
        self._sides, self._halves = _sides_and_halves(network)
        self._matrices, self._adam_moves = np.array(matrices, int), np.ones(self._size, np.float32)
        for start, rows, columns in matrices:
            self._adam_moves[start : start + rows * columns] = 0
        self.threads = min(torch.get_num_threads(), available_cores())
        self._backoff = Backoff(MOST_UPDATES_ALONE)
        self._queue: np.ndarray | None = None
        self._helpers: list[Future[None]] = []
        self._rows, self._numbers = -1, np.zeros(LINE)  # of the latest minibatch
        self._parts = np.full(MUON + 1, 2)  # of each job: those of the halves, or as set below
        self._allocate(1)

    @contextlib.contextmanager
    def working_on(self, data: tuple[np.ndarray, ...], moments: np.ndarray) -> Iterator[None]:
        """`data` is as the kernel `gradient` takes it."""
        self._data, self._moments, self._totals = data, moments, np.zeros((MOST_PARTS, LINE))
        self._is_crowded = self._backoff.skips_turn()
        began, used = time.perf_counter(), time.thread_time()
        try:
            yield
        finally:
            self._close_queue()
        if not self._is_crowded:
            seconds = time.perf_counter() - began
            self._backoff.note(time.thread_time() - used >= LEAST_SHARE * seconds)

    def step(self, indices: np.ndarray, step: int, lr: float, pool: Pool | None) -> None:
        self._set_up(indices)
        self._numbers[work_queue.STEP], self._numbers[work_queue.LR] = step, lr
        if pool:
            self._work(GRADIENT, ADD_UP)
            pool(torch.from_numpy(self._buffers[-1][0, : self._size]))
        self._work(MEASURE if pool else GRADIENT, MUON if len(self._matrices) else ADAM)

    def probe(self, indices: np.ndarray) -> None:
        """Add the metrics of these rows to the totals, and move nothing."""
        self._set_up(indices)
        self._work(GRADIENT, GRADIENT)

    def totals(self) -> np.ndarray:
        return self._totals[:, : len(UPDATE_METRICS)].sum(0)

    def _set_up(self, indices: np.ndarray) -> None:
        rows = len(indices)
        if rows > len(self._order):
            self._close_queue()
            self._allocate(rows)
        if self._queue is None:
            self._open_queue()
        elif self._helpers and self._helpers[0].done():  # they left in a pause between epochs
            self._call_helpers(len(self._helpers))
        self._order[:rows] = indices
        if rows != self._rows:
            self._rows, pieces = rows, self._pieces(rows)
            self._numbers[work_queue.ROWS], self._numbers[work_queue.PIECES] = rows, pieces
            self._parts[GRADIENT], self._parts[ADD_UP] = len(self._sides) * pieces, 2 * (pieces > 1)

    def _pieces(self, rows: int) -> int:
        if rows < 2 or rows * self._size < WORK_FOR_PIECES:
            return 1
        return (2 << bisect.bisect(ROWS_FOR_DOUBLING, rows)) // len(self._sides)

    def _open_queue(self) -> None:
        rows, parts = len(self._order), len(self._spare)
        self._queue = np.full((max(parts, 2), LINE), DONE)
        plan = self._numbers, self._order, self._sides, self._halves, self._moments
        arrays = (*plan, self._adam_moves), self._data, (*self._buffers, self._totals)
        for_muon = (self._matrices, self._spare) if len(self._matrices) else None
        self._work = functools.partial(
            work_queue.share, self._queue, self._parts, *arrays, for_muon
        )
        is_alone = self._is_crowded or rows * self._size < WORK_FOR_SIDES
        self._call_helpers(0 if is_alone else min(self.threads, parts) - 1)

    def _call_helpers(self, count: int) -> None:
        self._helpers = []
        with contextlib.suppress(RuntimeError):  # no thread can be started
            self._helpers = [_pool().submit(self._work, CLOSED, CLOSED) for _ in range(count)]

    def _close_queue(self) -> None:
        if self._queue is not None:
            self._queue[:, 0] = CLOSED
            self._queue, self._helpers = None, []

    def _allocate(self, rows: int) -> None:
        layers, pieces = self._layers, self._pieces(rows)
        parts, used = len(self._sides) * pieces, activations_size(layers)
        grads = aligned_zeros(pieces, self._size)
        transposed = aligned_zeros(parts, grads.shape[1] + layers[:, INPUTS].max())
        self._order = np.zeros(rows, np.int64)
        own = aligned_zeros(parts, used), aligned_zeros(parts, used), transposed
        self._buffers = *own, np.zeros((parts, 2 * CHUNK + LINE)), grads
        self._rows, self._parts[MUON] = -1, parts
        largest = max((rows * columns for _, rows, columns in self._matrices), default=0)
        self._spare = aligned_zeros(parts * SPARE_ROWS, largest).reshape(parts, SPARE_ROWS, -1)


def _sides_and_halves(network: FlatNetwork) -> tuple[np.ndarray, np.ndarray]:
    """A table of layers for each side, and each half as three (start, end) in the weights."""
    layers, size = network.layers, network.size
    critic = feeding(layers, VALUE_HEAD)
    trunk = critic[(critic[:, OUTPUTS] > 0) & (critic[:, KIND] != PICK)][0, WEIGHTS]
    head, value = layers[ACTION_HEAD:, WEIGHTS]
    log_stds = value + layers[VALUE_HEAD, INPUTS] + 1
    if is_apart(layers) and LEAST_SIDE < trunk / size < 1 - LEAST_SIDE:
        sides = [feeding(layers, ACTION_HEAD), critic]
        cuts = [0, min(trunk, head), head, value, log_stds, size, size]
    else:
        sides, cuts = [layers], [0, size // 32 * 16, *[size] * 5]
    spans = list(itertools.pairwise(cuts))
    return np.array(sides), np.array([spans[::2], spans[1::2]])


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_PARTS - 1, "ppo-gradient")
