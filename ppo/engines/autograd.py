"""Gradient steps in plain PyTorch: the reference, and the engine for any network on any device."""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppo.engines.base import Batch, Objective, Pool
from ppo.engines.groups import ParameterGroups
from ppo.engines.transfers import upload
from ppo.interfaces import Numbers, State
from ppo.networks.acting import call_act
from ppo.networks.batches import device_of, to_numpy
from ppo.networks.frozen import freeze, thaw
from ppo.utils.nested import Nested, map_leaves

MOMENTS = "exp_avg", "exp_avg_sq"
GROUPS, OUTSIDE = "the groups", "outside the policy"  # keys of the state that name no parameter


class AutogradEngine:
    def __init__(self, policy: Any, optimizer: torch.optim.Optimizer, lr: float) -> None:
        """`lr` is the learner's rate, as it was when the optimizer was made."""
        self.policy, self.optimizer = policy, optimizer
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.groups = ParameterGroups(optimizer, lr)
        names = {parameter: name for name, parameter in policy.named_parameters()}
        others = (f"outside the policy.{k}" for k in itertools.count())
        self._names = [names.get(parameter) or next(others) for parameter in self.parameters]
        # Those of a module that the learner holds, which no other `state_dict` need have.
        self._outside = [parameter for parameter in self.parameters if parameter not in names]

    @contextlib.contextmanager
    def updating(self, batch: Batch, objective: Objective) -> Iterator[None]:
        device = device_of(self.policy)
        self._batch = Batch(**map_leaves(lambda x: torch.as_tensor(x, device=device), vars(batch)))
        self._objective, self._device = objective, device
        self._totals: dict[tuple[str, ...], Tensor] = {}  # by the names of a step's metrics
        weights, groups = copy.deepcopy(self.policy.state_dict()), self.groups.state_dict()
        # These stay on the device, where `state_dict` would fetch each to the host.
        entries = map_leaves(_copied, self.optimizer.state_dict()["state"])
        outside = list(map(_copied, self._outside))
        try:
            with torch.enable_grad():
                yield
        except BaseException:
            self.policy.load_state_dict(weights)
            self._load(entries, groups, outside)
            raise
        finally:
            del self._batch  # a rollout of images is too large to keep beside the next

    def step(self, rows: Tensor, lr: float, pool: Pool | None) -> None:
        loss, metrics = self._objective.loss(self._rows(rows))
        self.optimizer.zero_grad()
        loss.backward()
        self._descend(rows, lr, pool, metrics)

    def _descend(
        self, rows: Tensor, lr: float, pool: Pool | None, metrics: dict[str, Tensor]
    ) -> None:
        """Clip the gradient that the parameters hold, and let the optimizer follow it."""
        if pool:
            self._pool_gradients(pool)
        norm = nn.utils.clip_grad_norm_(
            self.parameters, self._objective.max_grad_norm, foreach=True
        )
        self._record(rows, (*metrics, "grad_norm"), torch.stack([*metrics.values(), norm]))
        self.groups.follow(lr)
        self.optimizer.step()

    def _record(self, rows: Tensor, names: tuple[str, ...], metrics: Tensor) -> None:
        """The last of the metrics is the gradient's norm."""
        # Reading a number back from a GPU would make each step wait for it.
        if metrics.is_cpu and not math.isfinite(metrics.tolist()[-1]):
            self._objective.explain(self._rows(rows))
        self._totals[names] = self._totals.get(names, 0) + metrics

    @torch.no_grad()
    def values(self) -> Tensor:
        """In pieces no larger than a gradient step's would be. Each row has its own memory."""
        parts = map(self._rows, self._batch.rows.split(self._objective.minibatch_size))
        return torch.cat([self._values_of(part) for part in parts]).float()

    def _values_of(self, part: Batch) -> Tensor:
        inputs = {"mask": part.masks, "memory": part.memory}
        return call_act(self.policy, len(part.rows), part.states, part.actions, **inputs)["v"]

    def retarget(self, advantages: Tensor, returns: Tensor, value_offset: float) -> None:
        self._batch.advantages = advantages.to(self._device)
        self._batch.returns = returns.to(self._device)

    def totals(self) -> Numbers:
        totals: Numbers = {}
        for names, sums in self._totals.items():
            totals |= {k: totals.get(k, 0) + v for k, v in zip(names, sums.tolist(), strict=True)}
        return totals

    @torch.no_grad()
    def is_healthy(self, rows: Tensor) -> bool:
        tensors = [*self.parameters, *self._objective.loss(self._rows(rows))[1].values()]
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())

    def state_dict(self) -> State:
        """Adam's (step, first moment, second moment), or another optimizer's own entries."""
        own = {GROUPS: self.groups.state_dict(), OUTSIDE: freeze(self._outside)}
        state = {key: value for key, value in own.items() if value}
        for name, parameter in zip(self._names, self.parameters, strict=True):
            entries = self.optimizer.state.get(parameter, {})
            if entries.keys() == {"step", *MOMENTS} and isinstance(entries["step"], Tensor):
                state[name] = [
                    int(entries["step"]),
                    *(to_numpy(entries[k]).copy() for k in MOMENTS),
                ]
            elif entries:
                state[name] = freeze(entries)
        return state

    def load_state_dict(self, state: State) -> None:
        saved = {k: _entries(state[name]) for k, name in enumerate(self._names) if name in state}
        self._load(saved, state.get(GROUPS, {}), thaw(state.get(OUTSIDE, [])))

    def _load(self, entries: dict[int, State], groups: State, outside: Sequence[Tensor]) -> None:
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": entries})
        self.groups.load_state_dict(groups)
        for parameter, values in zip(self._outside, outside, strict=False):
            parameter.data.copy_(values)

    def _rows(self, rows: Tensor) -> Batch:
        return self._batch.select(upload(rows, self._device))

    def _pool_gradients(self, pool: Pool) -> None:
        grads = [p.grad for p in self.parameters if p.grad is not None]
        flat = torch.cat([grad.flatten() for grad in grads])
        pool(flat)
        for grad, part in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
            grad.copy_(part.view(grad.shape))


def _copied(value: Nested) -> Nested:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _entries(saved: list[Nested] | State) -> State:
    if not isinstance(saved, list):
        return thaw(saved)
    step, *moments = saved
    return {"step": torch.tensor(float(step))} | dict(
        zip(MOMENTS, map(torch.tensor, moments), strict=True)
    )
