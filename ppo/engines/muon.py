"""Muon (Jordan et al., 2024) for a network's weight matrices, and Adam for its other parameters.

Torch's own Muon takes matrices alone, and works in bfloat16, which most processors are slow at.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from ppo.config.constants import (
    ADAM_BETA1,
    ADAM_BETA2,
    ADAM_EPSILON,
    MUON_DECAY,
    MUON_STEP_SIZE,
    MUON_STRIP,
    NEWTON_SCHULZ,
    NEWTON_SCHULZ_STEPS,
    SMALLEST_NORM,
)
from ppo.engines.autograd import MOMENTS, can_fuse


class Muon(torch.optim.Optimizer):
    """A matrix moves equally far along each direction of its momentum, and slowly decays.

    Steps are scaled to the size of Adam's (Liu et al., 2025), so that one rate serves both. The
    state has Adam's form, so a run can go on with either.
    """

    def __init__(
        self, parameters: Iterable[Any], lr: float, weight_decay: float = MUON_DECAY
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            moving = [p for p in group["params"] if p.grad is not None]
            matrices = [p for p in moving if is_matrix(p)]
            self._adam([p for p in moving if not is_matrix(p)], group["lr"])
            self._adam(matrices, 0.0)  # for their moments alone
            for matrix in matrices:
                momentum = self.state[matrix]["exp_avg"]
                move_matrix(matrix, matrix.grad, momentum, group["lr"], group["weight_decay"])
        return loss

    def _adam(self, parameters: list[Any], lr: float) -> None:
        is_fused = can_fuse(parameters)
        states = [self._state_of(p, p.device if is_fused else "cpu") for p in parameters]
        firsts, seconds, steps = ([s[k] for s in states] for k in (*MOMENTS, "step"))
        adam(
            parameters, [p.grad for p in parameters], firsts, seconds, [], steps,
            fused=is_fused, foreach=not is_fused, beta1=ADAM_BETA1, beta2=ADAM_BETA2, lr=lr,
            eps=ADAM_EPSILON, weight_decay=0, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _state_of(self, parameter: Tensor, counts_on: torch.device | str) -> dict[str, Tensor]:
        if not (state := self.state[parameter]):
            state["step"] = torch.zeros((), device="cpu")
            state |= {name: torch.zeros_like(parameter) for name in MOMENTS}
        state["step"] = state["step"].to(counts_on)
        return state


def is_matrix(parameter: Tensor) -> bool:
    """A convolution counts. A single row, such as a value head or a `log_std`, does not."""
    return parameter.ndim > 1 and 1 < len(parameter) < parameter.numel()


def move_matrix(
    matrix: Tensor, gradient: Tensor, momentum: Tensor, lr: float | Tensor, decay: float
) -> None:
    """One step, in place. `momentum` has taken in the gradient already."""
    ahead = gradient.lerp(momentum, ADAM_BETA1).flatten(1)  # as Nesterov's momentum
    size = lr * MUON_STEP_SIZE * math.sqrt(max(ahead.shape))
    matrix.mul_(1 - lr * decay).sub_(size * in_strips(ahead).reshape(matrix.shape))


def in_strips(matrix: Tensor) -> Tensor:
    """Orthogonalized, a strip of its shorter side at a time."""
    if len(matrix) > matrix.shape[1]:
        return torch.cat([orthogonalized(strip) for strip in matrix.split(MUON_STRIP, 1)], 1)
    return torch.cat([orthogonalized(strip.T).T for strip in matrix.split(MUON_STRIP)])


def orthogonalized(matrix: Tensor) -> Tensor:
    """With the same singular vectors, and all but the smallest singular values near 1."""
    x, (a, b, c) = matrix / (matrix.norm() + SMALLEST_NORM), NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.T @ x
        x = x.addmm(x, gram.addmm(gram, gram, beta=b, alpha=c), beta=a)
    return x
