"""The torch engine's gradient step, written so that `torch.compile` can take it whole."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ppo.engines.base import Batch

Loss = Callable[[Batch], tuple[Tensor, dict[str, Tensor]]]
Gradients = Sequence[Tensor | None]


class AdamGroup(NamedTuple):
    """One of Adam's parameter groups. The tensors are the optimizer's own, changed in place."""

    parameters: list[nn.Parameter]
    firsts: list[Tensor]
    seconds: list[Tensor]
    steps: list[Tensor]
    lr: Tensor
    betas: tuple[float, float]
    eps: float


def gradients(
    loss: Loss, batch: Batch, rows: Tensor, parameters: list[nn.Parameter]
) -> tuple[Gradients, dict[str, Tensor]]:
    total, metrics = loss(batch.select(rows))
    found = torch.autograd.grad(total, parameters, allow_unused=True)
    return found, {name: value.detach().float() for name, value in metrics.items()}


def whole_step(
    loss: Loss, batch: Batch, rows: Tensor, groups: list[AdamGroup], max_norm: Tensor
) -> tuple[tuple[str, ...], Tensor]:
    """The metrics' names and values. No weight moves if the last, the norm, isn't finite."""
    parameters = [parameter for group in groups for parameter in group.parameters]
    found, metrics = gradients(loss, batch, rows, parameters)
    with torch.no_grad():
        norm = torch.stack([g.square().sum() for g in found if g is not None]).sum().sqrt()
        shrink, is_finite = (max_norm / (norm + 1e-6)).clamp(max=1), norm.isfinite()
        for group in groups:
            count = len(group.parameters)
            _adam(group, found[:count], shrink, is_finite)
            found = found[count:]
        return (*metrics, "grad_norm"), torch.stack([*metrics.values(), norm])


def _adam(group: AdamGroup, found: Gradients, shrink: Tensor, is_finite: Tensor) -> None:
    beta1, beta2 = group.betas
    for parameter, gradient, first, second, step in zip(
        group.parameters, found, group.firsts, group.seconds, group.steps, strict=True
    ):
        if gradient is not None:
            step += 1
            rate = (group.lr / (1 - beta1 ** step.double())).float()
            correction = (1 - beta2 ** step.double()).sqrt().float()
            first.lerp_(gradient * shrink, 1 - beta1)
            second.lerp_((gradient * shrink).square(), 1 - beta2)
            change = rate * first / (second.sqrt() / correction + group.eps)
            parameter.sub_(torch.where(is_finite, change, 0))
