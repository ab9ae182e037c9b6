"""The torch engine's gradient step, written to be compiled or captured whole."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ppo.engines.base import Batch

Loss = Callable[[Batch], tuple[Tensor, dict[str, Tensor]]]
Gradients = Sequence[Tensor | None]


class AdamGroup(NamedTuple):
    """One of Adam's parameter groups. The tensors are the optimizer's own, changed in place."""

    parameters: list[nn.Parameter]
    firsts: list[Tensor]
    seconds: list[Tensor]
    steps: list[Tensor]
    lr: Tensor  # on the CPU
    betas: tuple[float, float]
    eps: float


def gradients(
    loss: Loss, batch: Batch, rows: Tensor, parameters: list[nn.Parameter]
) -> tuple[Gradients, dict[str, Tensor]]:
    total, metrics = loss(batch.select(rows))
    found = torch.autograd.grad(total, parameters, allow_unused=True)
    return found, {name: value.detach().float() for name, value in metrics.items()}


def whole_step(
    loss: Loss, batch: Batch, rows: Tensor, groups: list[AdamGroup], max_norm: Tensor | float
) -> tuple[tuple[str, ...], Tensor]:
    """The metrics' names and values. No weight moves if the last, the norm, isn't finite."""
    parameters = [parameter for group in groups for parameter in group.parameters]
    found, metrics = gradients(loss, batch, rows, parameters)
    with torch.no_grad():
        norm = torch.stack([g.square().sum() for g in found if g is not None]).sum().sqrt()
        shrink, is_finite = (max_norm / (norm + 1e-6)).clamp(max=1), norm.isfinite()
        # The compiler fuses the plain sums with the rest. A graph needs them fused already.
        descend = _adam if torch.compiler.is_compiling() else _fused_adam
        for group in groups:
            count = len(group.parameters)
            descend(group, found[:count], shrink, is_finite)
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


def _fused_adam(group: AdamGroup, found: Gradients, shrink: Tensor, is_finite: Tensor) -> None:
    each = zip(group.parameters, found, group.firsts, group.seconds, group.steps, strict=True)
    moving = [(p, laid_out_like(p, g), *state) for p, g, *state in each if g is not None]
    if moving:
        parameters, grads, firsts, seconds, steps = map(list, zip(*moving, strict=True))
        adam(
            parameters, grads, firsts, seconds, [], steps,
            fused=True, grad_scale=1 / shrink, found_inf=(~is_finite).float(),
            lr=float(group.lr), beta1=group.betas[0], beta2=group.betas[1], eps=group.eps,
            weight_decay=0, amsgrad=False, maximize=False,
        )  # fmt: skip


def laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """A copy, since one tensor may be the gradient of two parameters."""
    return torch.empty_like(parameter).copy_(gradient)
