"""PPO's update on the compiled kernels."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo.accel.numba.actor import CompiledActor, aligned
from ppo.accel.numba.flat import FlatNetwork
from ppo.accel.numba.kernels.jit import announcing_compilation
from ppo.accel.numba.team import Team
from ppo.config.constants import FEATURE_CLIP, UPDATE_METRICS
from ppo.engines.base import Batch, Objective, Pool
from ppo.interfaces import Numbers, State
from ppo.nn.actor_critic import ActorCritic
from ppo.nn.batches import flat_actions, to_numpy

_LOADED: set[bool] = set()  # the kernels that this process has: those with Muon, those without


def make_actor(policy: ActorCritic) -> CompiledActor:
    network = FlatNetwork(policy)
    actor = _actor(policy, network, network.read(), network.norms())
    actor.load()
    return actor


def _actor(
    policy: ActorCritic, network: FlatNetwork, params: np.ndarray, norms: np.ndarray
) -> CompiledActor:
    layout = policy.observation_layout
    is_one_box = len(layout.leaves) == 1 and not layout.leaves[0].is_categorical
    encode = None if is_one_box else layout.features
    return CompiledActor(params, network.layers, network.columns, norms, encode)


class CompiledEngine:
    def __init__(self, policy: ActorCritic, uses_muon: bool) -> None:
        self.policy, self.network = policy, FlatNetwork(policy)
        self._matrices = self.network.matrices() if uses_muon else []
        self.team = Team(self.network, self._matrices)
        self.moments = np.zeros((2, self.network.size), np.float32)
        self.steps = 0
        if bool(self._matrices) not in _LOADED:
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
        self.steps += 1
        self.team.step(rows.numpy(), self.steps, lr, pool)

    def values(self) -> Tensor:
        actor = _actor(self.policy, self.network, self.params, self._norms)
        return torch.from_numpy(actor.values(self._leaves))

    def retarget(self, advantages: Tensor, returns: Tensor, value_offset: float) -> None:
        shift, scale, _ = self._norms[:, -1]
        self._targets[:, 1] = to_numpy(advantages)
        self._targets[:, 2] = (to_numpy(returns) - value_offset - shift) / scale

    def totals(self) -> Numbers:
        return dict(zip(UPDATE_METRICS, self.team.totals().tolist(), strict=True))

    def is_healthy(self, rows: Tensor) -> bool:
        self.team.probe(rows.numpy())
        return all(np.isfinite(a).all() for a in (self.team.totals(), self.params, self.moments))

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
        self.params = aligned(self.network.read())
        data = self.params, self.network.columns, *rows, np.array(settings, np.float64)
        return self.team.working_on(data, self.moments)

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
        _LOADED.add(bool(self._matrices))
