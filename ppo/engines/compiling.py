"""The torch engine, with its steps compiled where the learner's `Compiler` says so."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from ppo.engines import traced_step
from ppo.engines.autograd import MOMENTS, AutogradEngine
from ppo.engines.base import Batch, Objective, Pool
from ppo.engines.compiler import Compiler
from ppo.engines.shortcut import Shortcut
from ppo.engines.traced_step import AdamGroup, laid_out_like
from ppo.engines.transfers import upload

T = TypeVar("T")
GRADIENT_STEP = "gradient step"
# Adam's options that `traced_step` doesn't follow.
OTHER_OPTIONS = "weight_decay", "amsgrad", "maximize"


class CompilingEngine(AutogradEngine):
    """An update's first step is eager: it makes the checks, and the optimizer's state.

    So is a short last minibatch, which would take a compilation of its own. With another optimizer
    than plain Adam, or with ranks, only the gradient is compiled.
    """

    def __init__(
        self, policy: nn.Module, optimizer: torch.optim.Optimizer, lr: float, compiler: Compiler
    ) -> None:
        super().__init__(policy, optimizer, lr)
        self._compiler = compiler

    @contextlib.contextmanager
    def updating(self, batch: Batch, objective: Objective) -> Iterator[None]:
        self._usual_rows: int | None = None
        try:
            with super().updating(batch, objective):
                yield
        finally:
            self._shortcut: Shortcut | None = None  # it holds the batch

    def step(self, rows: Tensor, lr: float, pool: Pool | None) -> None:
        if not self._compiler.covers(GRADIENT_STEP):
            super().step(rows, lr, pool)
        elif self._usual_rows is None:
            super().step(rows, lr, pool)
            self._prepare(len(rows), lr, pool)
        elif not (self._fits(rows) and self._compiled_step(rows, lr, pool)):
            super().step(rows, lr, pool)

    def retarget(self, advantages: Tensor, returns: Tensor, value_offset: float) -> None:
        super().retarget(advantages, returns, value_offset)
        self._start_afresh()

    def _fits(self, rows: Tensor) -> bool:
        """Minibatches of sequences vary in size, and are compiled for any size but 1."""
        if self._batch.starts is None:
            return len(rows) == self._usual_rows
        torch._dynamo.maybe_mark_dynamic(rows, 0)  # noqa: SLF001 (torch's documented way)
        return len(rows) > 1

    def _prepare(self, rows: int, lr: float, pool: Pool | None) -> None:
        self._usual_rows = rows
        max_norm = float(self._objective.max_grad_norm)
        self._max_norm = torch.tensor(max_norm) if self._device.type == "cpu" else max_norm
        self._adam = None if pool else _adam_groups(self.optimizer, self.groups.follow(lr))
        # Torch has no public way to ask for hooks, and would trace the step without them.
        if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in self.parameters):  # noqa: SLF001
            self._compiler.give_up(GRADIENT_STEP, "some weights have hooks")
        elif self._device.type == "cuda" and self._batch.starts is not None:
            self._compiler.give_up(GRADIENT_STEP, "a CUDA graph has one size, and sequences vary")
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._shortcut = None
        self._replay = self._compiler.replay(GRADIENT_STEP, self._device, self._objective.learner)

    def _compiled_step(self, rows: Tensor, lr: float, pool: Pool | None) -> bool:
        if self._adam:
            if step := self._run(traced_step.whole_step, rows, self._adam, self._max_norm):
                self._record(rows, *step)
            return bool(step)
        if found := self._run(traced_step.gradients, rows, self.parameters):
            for parameter, gradient in zip(self.parameters, found[0], strict=True):
                parameter.grad = None if gradient is None else laid_out_like(parameter, gradient)
            self._descend(rows, lr, pool, found[1])
        return bool(found)

    def _run(self, step: Callable[..., T], rows: Tensor, *others: object) -> T | None:
        loss, batch, rows = self._objective.loss, self._batch, upload(rows, self._device)
        if self._replay:
            return self._replay(lambda rows: step(loss, batch, rows, *others), rows)
        if self._shortcut and (result := self._shortcut([rows])):
            return result
        with self._objective.traceable():
            result = self._compiler.run(GRADIENT_STEP, step, loss, batch, rows, *others)
        call = self._compiler.take_call(GRADIENT_STEP)
        # Another optimizer runs Python of its own between the steps. Sequences vary in size.
        if self._adam and batch.starts is None:
            self._shortcut = Shortcut.of(call, [rows], result)
        return result


def _adam_groups(optimizer: torch.optim.Optimizer, rates: list[float]) -> list[AdamGroup] | None:
    """None unless `traced_step` does just what this optimizer would."""
    hooks = [vars(optimizer)[f"_optimizer_step_{when}_hooks"] for when in ("pre", "post")]
    if type(optimizer) is not torch.optim.Adam or any(hooks):
        return None
    groups = []
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        parameters = [p for p in group["params"] if p.requires_grad]
        states = [optimizer.state.get(parameter, {}) for parameter in parameters]
        if any(group[name] for name in OTHER_OPTIONS) or not all(states):
            return None
        if any(p.is_cuda for p in parameters) and not group["fused"]:
            return None  # it counts its steps on the host
        firsts, seconds, steps = ([state[name] for state in states] for name in (*MOMENTS, "step"))
        lr, betas = torch.tensor(float(rate), dtype=torch.float64), group["betas"]
        groups.append(AdamGroup(parameters, firsts, seconds, steps, lr, betas, group["eps"]))
    return groups
