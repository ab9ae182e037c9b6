"""The torch engine's gradient step, in a form that can be compiled or captured whole."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ppo.accel.checked import CheckedStep
from ppo.accel.optimizer import CapturedOptimizer, PackedOptimizer, capturable
from ppo.algorithm.objective import Objective
from ppo.algorithm.schedules import Scheduled
from ppo.engines.autograd import AutogradEngine
from ppo.engines.base import Batch, Loss, Pool
from ppo.engines.compiler import Compiler
from ppo.interfaces import Numbers
from ppo.utils.tensors import upload

GRADIENT_STEP = "gradient step"
# The gradients, or None if the optimizer has followed them; the metrics' names; and their values.
Outcome = tuple[list[Any] | None, tuple[str, ...], Tensor]


class GradientStep:
    """Stands for the engine's plain step during one update.

    It includes the optimizer where it can. Otherwise the engine goes on from its gradient.
    """

    def __init__(self, engine: AutogradEngine, compiler: Compiler) -> None:
        self._engine, self._compiler = engine, compiler
        self._is_set_up = bool(engine.optimizer.state)  # an optimizer's first step makes its state
        self._usual_rows = 0
        self._step: Callable[..., Outcome] | None = None

    def __call__(self, rows: Tensor, lr: float, pool: Pool | None) -> None:
        engine = self._engine
        if not (self._fits(rows) and self._is_set_up and self._compiler.covers(GRADIENT_STEP)):
            self._is_set_up = True
            return engine.plain_step(rows, lr, pool)
        self._step = self._step or self._begin(lr, pool)
        plain = partial(self._plain, pool, rows)
        gradients, names, values = self._step(upload(rows, engine.device), plain=plain)
        if gradients is None:
            return engine.record(rows, names, values)
        for parameter, gradient in zip(engine.parameters, gradients, strict=True):
            parameter.grad = gradient
        metrics = dict(zip(names, values, strict=True))
        return engine.descend(rows, lr, metrics | engine.clip(pool) if pool else metrics)

    def _fits(self, rows: Tensor) -> bool:
        """A short last minibatch would take a compilation of its own. Sequences vary in size."""
        self._usual_rows = self._usual_rows or len(rows)
        return len(rows) == self._usual_rows if self._engine.batch.starts is None else len(rows) > 1

    def _begin(self, lr: float, pool: Pool | None) -> Callable[..., Outcome]:
        engine, compiler, optimizer = self._engine, self._compiler, self._engine.optimizer
        objective, is_graph = cast(Objective, engine.objective), engine.device.type == "cuda"
        trained = [parameter for parameter in engine.parameters if parameter.requires_grad]
        if any(_has_hooks(p.register_hook, p.register_post_accumulate_grad_hook) for p in trained):
            compiler.give_up(GRADIENT_STEP, "some weights have hooks")
        elif is_graph and engine.batch.starts is not None:
            compiler.give_up(GRADIENT_STEP, "a CUDA graph has one size, and sequences vary")
        engine.groups.follow(lr)
        is_hooked = _has_hooks(optimizer.register_step_pre_hook, optimizer.register_step_post_hook)
        kind = CapturedOptimizer if is_graph else PackedOptimizer
        self._included = included = None if pool or is_hooked else kind.of(optimizer)
        variables = Variables(objective, compiler.first_seen, engine.device)
        if is_graph:
            function, around = partial(self._plain, pool, captured=True), variables.for_a_graph
        else:
            max_norm = None if pool else torch.tensor(float(objective.max_grad_norm))
            packed = cast(PackedOptimizer | None, included)
            given = objective.loss, engine.batch, engine.parameters, max_norm, packed
            function, around = partial(_whole_step, *given), variables.for_compiling
        state = (engine.parameters, *included.state) if included else ()
        learner, rows_vary = objective.learner, engine.batch.starts is not None
        step = CheckedStep(
            compiler, GRADIENT_STEP, engine.device, learner, around, state, rows_vary
        )
        return partial(step, function)

    def _plain(self, pool: Pool | None, rows: Tensor, captured: bool = False) -> Outcome:
        """The engine's own step, as far as an accelerator goes. A graph holds this very one."""
        engine, included = self._engine, self._included
        metrics = engine.backward(rows, checked=not captured) | ({} if pool else engine.clip(None))
        gradients = [parameter.grad for parameter in engine.parameters]
        is_whole = _can_step(included, gradients)
        if is_whole and engine.device.type == "cpu":
            is_whole = bool(metrics["grad_norm"].isfinite())
        if is_whole:
            with capturable(engine.optimizer) if captured else contextlib.nullcontext():
                engine.optimizer.step()
        return None if is_whole else gradients, tuple(metrics), torch.stack([*metrics.values()])


class Variables:
    """Inside its contexts, floats that change between updates are tensors, and so no constants."""

    def __init__(self, objective: Objective, first_seen: Numbers, device: torch.device) -> None:
        learner = objective.learner
        self._value: Any = objective.value
        self._own, self._first_seen = vars(learner), first_seen
        self._offset = torch.zeros((), device=device)
        self._variance = torch.tensor(float(self._value.variance))
        self._stock = {
            "value_coef": torch.tensor(float(learner.value_coef)),
            "scheduled": Scheduled._make(torch.tensor(float(x)) for x in learner.scheduled),
        }

    @contextlib.contextmanager
    def for_a_graph(self) -> Iterator[None]:
        """It lasts for one update, in which only recomputed advantages move a number."""
        offset = self._value.offset
        vars(self._value).update(offset=self._offset.fill_(offset))
        try:
            yield
        finally:
            self._value.offset = offset

    @contextlib.contextmanager
    def for_compiling(self) -> Iterator[None]:
        """Those of the stock loss, and any other that has changed since it was first seen.

        One that never changes stays a float, on which a subclass's loss is free to branch.
        """
        own, value = self._own, self._value
        floats = {name: x for name, x in own.items() if isinstance(x, float)}
        changed = [k for k, x in floats.items() if self._first_seen.setdefault(k, float(x)) != x]
        stock, numbers = {name: own[name] for name in self._stock}, (value.offset, value.variance)
        own |= {name: torch.tensor(floats[name], dtype=torch.float64) for name in changed}
        own |= self._stock
        vars(value).update(offset=self._offset.fill_(value.offset), variance=self._variance)
        try:
            yield
        finally:
            # The loss may set them. Otherwise the same objects return, so no change is seen.
            now = {name: float(own[name]) for name in changed}
            own |= {name: floats[name] if x == floats[name] else x for name, x in now.items()}
            own |= stock
            value.offset, value.variance = numbers


def _whole_step(
    loss: Loss,
    batch: Batch,
    parameters: list[Any],
    max_norm: Tensor | None,
    packed: PackedOptimizer | None,
    rows: Tensor,
) -> Outcome:
    total, metrics = loss(batch.select(rows), checked=False)
    gradients, norm = _clipped_gradients(total, parameters, max_norm)
    metrics = metrics if max_norm is None else metrics | {"grad_norm": norm}
    if is_whole := _can_step(packed, gradients):
        cast(PackedOptimizer, packed).step(parameters, gradients)
    return None if is_whole else gradients, tuple(metrics), torch.stack([*metrics.values()])


def _can_step(optimizer: object, gradients: list[Any]) -> bool:
    return optimizer is not None and all(gradient is not None for gradient in gradients)


@torch.compiler.allow_in_graph  # so that the backward pass is in one graph with the forward one
def _clipped_gradients(
    total: Tensor, parameters: list[Tensor], max_norm: Tensor | None
) -> tuple[list[Any], Tensor]:
    found = torch.autograd.grad(total, parameters, allow_unused=True)
    norm = torch.stack([g.square().sum() for g in found if g is not None]).sum().sqrt()
    shrink = 1.0 if max_norm is None else (max_norm / (norm + 1e-6)).clamp(max=1)
    # Fused optimizers need each laid out as its parameter is.
    pairs = zip(parameters, found, strict=True)
    return [None if g is None else torch.empty_like(p).copy_(g * shrink) for p, g in pairs], norm


def _has_hooks(*registers: Callable[..., Any]) -> bool:
    """Torch lists them only to the handle of a new one."""
    with contextlib.ExitStack() as stack:
        handles = [stack.enter_context(register(lambda *_: None)) for register in registers]
        return any(len(handle.hooks_dict_ref()) > 1 for handle in handles)
