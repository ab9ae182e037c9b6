"""Gradient steps in plain PyTorch: the reference, and the engine for any network on any device."""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppo.engines.base import Batch, Metrics, Objective, Pool
from ppo.engines.compiler import Compiler
from ppo.interfaces import Numbers, State
from ppo.nn.acting import call_act, eval_mode
from ppo.nn.batches import device_of, to_numpy
from ppo.nn.state import freeze, thaw
from ppo.utils.nested import Nested, map_leaves
from ppo.utils.tensors import upload

MOMENTS = "exp_avg", "exp_avg_sq"
GROUPS, OUTSIDE = "the groups", "outside the policy"  # keys of the state that name no parameter


class AutogradEngine:
    def __init__(
        self, policy: Any, optimizer: torch.optim.Optimizer, lr: float, compiler: Compiler
    ) -> None:
        """`lr` is the learner's rate, as it was when the optimizer was made."""
        self.policy, self.optimizer, self._compiler = policy, optimizer, compiler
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
        self.batch = Batch(**map_leaves(lambda x: torch.as_tensor(x, device=device), vars(batch)))
        self.batch.advantages, self.batch.returns = map(
            torch.clone, (self.batch.advantages, self.batch.returns)
        )
        self.objective, self.device = objective, device
        self._totals: dict[tuple[str, ...], Tensor] = {}  # by the names of a step's metrics
        weights, groups = self.policy.state_dict(), self.groups.state_dict()
        weights.update({name: _copied(value) for name, value in weights.items()})
        # These stay on the device, where `state_dict` would fetch each to the host.
        entries = map_leaves(_copied, self.optimizer.state_dict()["state"])
        outside = list(map(_copied, self._outside))
        self._step = self._compiler.gradient_step(self) or self.plain_step
        self._steps = 0
        try:
            with torch.enable_grad(), eval_mode(self.policy):
                yield
            self._compiler.steps_taken += self._steps
        except BaseException:
            self.policy.load_state_dict(weights)
            self._load(entries, groups, outside)
            raise
        finally:
            del self.batch, self._step  # a rollout of images is too large to keep beside the next

    def step(self, rows: Tensor, lr: float, pool: Pool | None) -> None:
        """`plain_step`, or an accelerator that is checked against it."""
        self._step(rows, lr, pool)
        self._steps += 1

    def plain_step(self, rows: Tensor, lr: float, pool: Pool | None) -> None:
        self.descend(rows, lr, self.backward(rows) | self.clip(pool))

    def backward(self, rows: Tensor, checked: bool = True) -> Metrics:
        """Leave the gradient of the loss on these rows in the parameters."""
        loss, metrics = self.objective.loss(self._rows(rows), checked)
        self.optimizer.zero_grad()
        loss.backward()
        return metrics

    def clip(self, pool: Pool | None) -> Metrics:
        """Clip the gradient that the parameters hold, once it has been pooled."""
        if pool:
            self._pool_gradients(pool)
        most = self.objective.max_grad_norm
        return {"grad_norm": nn.utils.clip_grad_norm_(self.parameters, most, foreach=True)}

    def descend(self, rows: Tensor, lr: float, metrics: Metrics) -> None:
        """Let the optimizer follow that gradient."""
        self.record(rows, tuple(metrics), torch.stack([*metrics.values()]))
        self.groups.follow(lr)
        self.optimizer.step()

    def record(self, rows: Tensor, names: tuple[str, ...], metrics: Tensor) -> None:
        """The last of the metrics is the gradient's norm."""
        # Reading a number back from a GPU would make each step wait for it.
        if metrics.is_cpu and not math.isfinite(metrics.tolist()[-1]):
            self.objective.explain(self._rows(rows))
        self._totals[names] = self._totals.get(names, 0) + metrics

    @torch.no_grad()
    def values(self) -> Tensor:
        """In pieces no larger than a gradient step's would be. Each row has its own memory."""
        parts = map(self._rows, self.batch.rows.split(self.objective.minibatch_size))
        return torch.cat([self._values_of(part) for part in parts]).float()

    def _values_of(self, part: Batch) -> Tensor:
        inputs = {"mask": part.masks, "memory": part.memory}
        return call_act(self.policy, len(part.rows), part.states, part.actions, **inputs)["v"]

    def retarget(self, advantages: Tensor, returns: Tensor, value_offset: float) -> None:
        """In place, since a CUDA graph goes on reading the same tensors."""
        self.batch.advantages.copy_(advantages)
        self.batch.returns.copy_(returns)

    def totals(self) -> Numbers:
        totals: Numbers = {}
        for names, sums in self._totals.items():
            totals |= {k: totals.get(k, 0) + v for k, v in zip(names, sums.tolist(), strict=True)}
        return totals

    @torch.no_grad()
    def is_healthy(self, rows: Tensor) -> bool:
        tensors = [*self.parameters, *self.objective.loss(self._rows(rows))[1].values()]
        return bool(torch.cat([tensor.flatten() for tensor in tensors]).isfinite().all())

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
        return self.batch.select(upload(rows, self.device))

    def _pool_gradients(self, pool: Pool) -> None:
        grads = [p.grad for p in self.parameters if p.grad is not None]
        flat = torch.cat([grad.flatten() for grad in grads])
        pool(flat)
        for grad, part in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
            grad.copy_(part.view(grad.shape))


class ParameterGroups:
    """Each group's rate keeps its ratio to the learner's.

    A rate that something else has written, as torch's schedulers do, gives the group a new ratio.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, lr: float) -> None:
        self._optimizer, self._as_made = optimizer, self._options(optimizer)
        # While the learner's rate is `base`, those of the groups are `_rates`.
        self.base, self._rates = lr, [group.get("lr", lr) for group in optimizer.param_groups]
        self._written, self._share, self._was_set = list(self._rates), 1.0, False

    def follow(self, lr: float) -> list[float]:
        """Give the groups their rates for this one of the learner's, and return them."""
        self._heed_changes()
        self._share = lr / self.base if self.base else 1
        self._write([lr if rate == self.base else rate * self._share for rate in self._rates])
        return self._written

    def state_dict(self) -> State:
        """Only what has been changed, so that the rest follows a resumed run's settings."""
        self._heed_changes()
        options = [
            {name: value for name, value in now.items() if repr(value) != repr(then.get(name))}
            for now, then in zip(self._options(self._optimizer), self._as_made, strict=True)
        ]
        state: State = {"options": freeze(options)} if any(options) else {}
        if self._was_set:
            state["rates"] = freeze([self.base, self._rates, self._share, self._written])
        return state

    def load_state_dict(self, state: State) -> None:
        groups = self._optimizer.param_groups
        for group, options in zip(groups, thaw(state.get("options", [])), strict=False):
            group.update(options)
        if "rates" in state and len(state["rates"][1]) == len(groups):
            self.base, self._rates, self._share, written = thaw(state["rates"])
            self._was_set = True
            self._write(written)

    def _write(self, rates: list[float]) -> None:
        self._written = rates
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _heed_changes(self) -> None:
        for index, group in enumerate(self._optimizer.param_groups):
            rate = group.get("lr", self._written[index])
            if rate != self._written[index] and self._share:
                self._rates[index], self._written[index] = rate / self._share, rate
                self._was_set = True

    @staticmethod
    def _options(optimizer: torch.optim.Optimizer) -> list[State]:
        return [
            {name: value for name, value in group.items() if name not in ("params", "lr")}
            for group in optimizer.param_groups
        ]


def can_fuse(parameters: Sequence[Tensor]) -> bool:
    """Whether torch's quickest Adam takes them."""
    return all(
        (p.is_cpu or p.is_cuda) and p.dtype == torch.float32 and p.is_contiguous()
        for p in parameters
    )


def _copied(value: Nested) -> Nested:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _entries(saved: list[Nested] | State) -> State:
    if not isinstance(saved, list):
        return thaw(saved)
    step, *moments = saved
    return {"step": torch.tensor(float(step))} | dict(
        zip(MOMENTS, map(torch.tensor, moments), strict=True)
    )
