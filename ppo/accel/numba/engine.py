"""PPO's update on the compiled kernels."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo.accel.numba.actor import CompiledActor, aligned, aligned_zeros
from ppo.accel.numba.flat import FlatNetwork
from ppo.accel.numba.kernels.jit import announcing_compilation
from ppo.accel.numba.kernels.learning import GRAD_NORM, adam
from ppo.accel.numba.kernels.muon import SPARE_ROWS, muon
from ppo.accel.numba.kernels.network import CHUNK
from ppo.accel.numba.kernels.table import ACTION_HEAD, INPUTS, OUTPUTS, VALUE_HEAD, WRITES
from ppo.accel.numba.kernels.work_queue import CLOSED, STATE, share_gradient
from ppo.config.constants import FEATURE_CLIP, UPDATE_METRICS
from ppo.engines.base import Batch, Objective, Pool
from ppo.interfaces import Numbers, State
from ppo.nn.actor_critic import ActorCritic
from ppo.nn.batches import flat_actions, to_numpy
from ppo.utils.machine import available_cores

# Rows times weights. Below this, moving weights between cores costs what a second core saves.
LEAST_WORK = 1_500_000
MOST_PARTS, ROWS_FOR_MOST = 4, 512
# A leader that got less of a core than this is on a busy machine, where helpers hold it up.
LEAST_SHARE = 0.8
LINE = 16  # 8-byte entries that keep one thread's row out of another's cache lines


def make_actor(policy: ActorCritic) -> CompiledActor:
    network = FlatNetwork(policy)
    arrays = network.read(), network.layers, network.columns, network.norms()
    actor = CompiledActor(*arrays, policy.observation_layout)
    actor.load()
    return actor


class CompiledEngine:
    def __init__(self, policy: ActorCritic, uses_muon: bool) -> None:
        self.policy, self.network = policy, FlatNetwork(policy)
        matrices = self.network.matrices() if uses_muon else []
        self._matrices = np.array(matrices, int).reshape(-1, 3)
        self._adam_moves = np.ones(self.network.size, np.float32)
        for start, rows, columns in matrices:
            self._adam_moves[start : start + rows * columns] = 0
        largest = max((rows * columns for _, rows, columns in matrices), default=0)
        self._spare = aligned_zeros(SPARE_ROWS, largest)
        self.gradient = SharedGradient(self.network)
        self.moments = np.zeros((2, self.network.size), np.float32)
        self.steps = 0
        if not adam.signatures or (len(self._matrices) and not muon.signatures):
            self._load_kernels()

    @contextlib.contextmanager
    def updating(self, batch: Batch, objective: Objective) -> Iterator[None]:
        settings = (
            objective.clip,
            objective.value_coef,
            objective.entropy_coef,
            objective.max_grad_norm,
        )
        before = self.moments.copy(), self.steps
        try:
            with self._working_on(self._prepare(batch, objective.value_offset), settings):
                yield
        except BaseException:
            self.moments, self.steps = before
            raise
        self.network.write(self.params)

    def step(self, rows: Tensor, lr: float, pool: Pool | None) -> None:
        grads, metrics = self.gradient.compute(rows.numpy())
        if pool:
            pool(torch.from_numpy(grads))
        self.steps += 1
        moments, moves = self.moments, self._adam_moves
        adam(self.params, grads, moments, moves, self.steps, lr, self._settings, metrics)
        if len(self._matrices):
            muon(self.params, grads, moments[0], self._matrices, lr, self._spare)
        self._totals += metrics

    def values(self) -> Tensor:
        network, layout = self.network, self.policy.observation_layout
        actor = CompiledActor(self.params, network.layers, network.columns, self._norms, layout)
        return torch.from_numpy(actor.values(self._leaves))

    def retarget(self, advantages: Tensor, returns: Tensor, value_offset: float) -> None:
        shift, scale, _ = self._norms[:, -1]
        self._targets[:, 1] = to_numpy(advantages)
        self._targets[:, 2] = (to_numpy(returns) - value_offset - shift) / scale

    def totals(self) -> Numbers:
        return dict(zip(UPDATE_METRICS, self._totals.tolist(), strict=True))

    def is_healthy(self, rows: Tensor) -> bool:
        _, probe = self.gradient.compute(rows.numpy())
        return all(np.isfinite(a).all() for a in (probe, self.params, self.moments))

    def state_dict(self) -> State:
        names: dict[Tensor, str] = {
            parameter: name for name, parameter in self.policy.named_parameters()
        }
        first, second = (self.network.views(moment) for moment in self.moments)
        pairs = zip(first, second, strict=True)
        return {
            names[p]: [self.steps, m.copy(), v.copy()] for (p, m), (_, v) in pairs if p in names
        }

    def load_state_dict(self, state: State) -> None:
        saved: dict[Tensor, Any] = {
            p: state[name] for name, p in self.policy.named_parameters() if name in state
        }
        for index, moment in enumerate(self.moments, 1):
            for parameter, view in self.network.views(moment):
                view[...] = saved[parameter][index] if parameter in saved else 0
        self.steps = max((entry[0] for entry in saved.values()), default=0)

    def _working_on(
        self, rows: tuple[np.ndarray, ...], settings: Sequence[float]
    ) -> contextlib.AbstractContextManager[None]:
        self.params, self._totals = aligned(self.network.read()), np.zeros(len(UPDATE_METRICS))
        self._settings = np.array(settings, np.float64)
        network = self.params, self.network.layers, self.network.columns
        return self.gradient.working_on((*network, *rows, self._settings))

    def _prepare(self, batch: Batch, offset: float) -> tuple[np.ndarray, ...]:
        """The features, actions, masks and targets that `gradient` takes."""
        observations, layout = self.policy.observation_layout, self.policy.action_layout
        self._norms = shift, scale, limit = self.network.norms()
        self._leaves = [to_numpy(x) for x in observations.split(batch.states)]
        features = observations.features(self._leaves)
        features -= shift[:-1]
        features /= scale[:-1]
        # One number for all features is several times quicker.
        most = limit[:-1] if self.policy.inputs.raw_paths else FEATURE_CLIP
        np.clip(features, -most, most, out=features)
        rows = len(features)
        # The kernels index by these without checking.
        actions = to_numpy(flat_actions(layout, batch.actions, rows))
        actions = np.where(layout.choices, np.clip(actions, layout.low, layout.high), actions)
        masks = np.ones((rows, layout.mask_size), bool)
        if batch.masks is not None:
            masks[:] = to_numpy(batch.masks)
        self._targets = targets = np.empty((rows, 3), np.float32)
        targets[:, 0] = to_numpy(batch.log_probs_old)
        self.retarget(batch.advantages, batch.returns, offset)
        return features, np.ascontiguousarray(actions, np.float32), masks, targets

    def _load_kernels(self) -> None:
        """Take a step on no rows, so that the first update is no slower than the others."""
        empty = np.zeros((0, 0), np.float32)
        rows = empty, empty, empty.astype(bool), empty
        with announcing_compilation(), self._working_on(rows, [0] * 4):
            self.step(torch.zeros(0, dtype=torch.long), 0.0, None)
        self.load_state_dict({})


class SharedGradient:
    """A minibatch's gradient on several threads.

    Its parts depend on sizes alone and are added in order, so the threads never change the result.
    """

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


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_PARTS - 1, "ppo-gradient")
