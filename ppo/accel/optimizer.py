"""Adam or Muon, to be accelerated with the gradient, where their own Python would be slow."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from ppo.config.constants import ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON
from ppo.engines.autograd import MOMENTS
from ppo.engines.muon import Muon, is_matrix, move_matrix

STATE = *MOMENTS, "step"
MUONS_ADAM = {"betas": (ADAM_BETA1, ADAM_BETA2), "eps": ADAM_EPSILON, "weight_decay": 0}


class PackedOptimizer(NamedTuple):
    """A compiled call costs by the tensor, so each kind of state is one, of which it has views."""

    state: list[Tensor]
    lr: Tensor
    adam: dict[str, Any]
    muon_decay: float | None  # None where Adam moves the matrices too

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> "PackedOptimizer | None":
        """None unless one call of torch's `adam` on all the weights can serve for it."""
        group, *others = optimizer.param_groups
        states = [optimizer.state.get(parameter, {}) for parameter in group["params"]]
        if type(optimizer) not in (torch.optim.Adam, Muon) or others or not all(states):
            return None
        if any(map(group.get, ("amsgrad", "maximize", "decoupled_weight_decay"))):
            return None
        kinds = {(p.dtype, p.is_contiguous()) for p in group["params"]}
        if kinds != {(torch.float32, True)} or len({float(state["step"]) for state in states}) > 1:
            return None
        packed = [_pack(states, name) for name in STATE], torch.tensor(float(group["lr"]))
        if isinstance(optimizer, Muon):
            return cls(*packed, MUONS_ADAM, group["weight_decay"])
        return cls(*packed, {name: group[name] for name in MUONS_ADAM}, None)

    @torch.no_grad()
    def step(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        weights, flat = (torch.cat([x.flatten() for x in xs]) for xs in (parameters, gradients))
        # With finite weights, the engine can look for the cause. `nan_to_num` compiles slowly.
        flat = flat.where(flat.abs() < math.inf, 0)
        self._adam(weights, flat)
        sizes = [parameter.numel() for parameter in parameters]
        parts = (x.split(sizes) for x in (weights, flat, self.state[0]))
        for parameter, *views in zip(parameters, *parts, strict=True):
            moved, gradient, momentum = (view.view_as(parameter) for view in views)
            if self.muon_decay is not None and is_matrix(parameter):
                move_matrix(parameter, gradient, momentum, self.lr, self.muon_decay)
            else:
                parameter.copy_(moved)

    def _adam(self, weights: Tensor, gradient: Tensor) -> None:
        """With the bias corrections in the rate and epsilon, as in Kingma and Ba's section 2.

        Left to `adam`, they would be worked out anew for each weight. So it is told of an
        infinite count of steps, and the stack has the compiler store them.
        """
        (firsts, seconds, steps), (beta1, beta2) = self.state, self.adam["betas"]
        step = steps.add_(1)[0]
        root = (1 - beta2**step).sqrt()
        lr, eps = torch.stack([self.lr * root / (1 - beta1**step), self.adam["eps"] * root])
        adam(
            [weights], [gradient], [firsts], [seconds], [], [torch.full((), math.inf)],
            lr=lr, eps=eps, beta1=beta1, beta2=beta2, weight_decay=self.adam["weight_decay"],
            foreach=False, amsgrad=False, maximize=False,
        )  # fmt: skip


class CapturedOptimizer(NamedTuple):
    """One whose own `step` can be a part of a CUDA graph."""

    state: list[list[Tensor]]

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> "CapturedOptimizer | None":
        """None unless all its state is made and on the GPU, where a fused Adam counts its steps."""
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, Muon):
            return None
        states = [optimizer.state.get(p, {}) for g in optimizer.param_groups for p in g["params"]]
        if not all(state.keys() == set(STATE) and state["step"].is_cuda for state in states):
            return None
        return cls([[state[name] for state in states] for name in STATE])


@contextlib.contextmanager
def capturable(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Torch asks for this option, though a fused Adam does the same with or without it."""
    groups = [group for group in optimizer.param_groups if group.get("capturable") is False]
    for group in groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in groups:
            group["capturable"] = False


def _pack(states: list[dict[str, Tensor]], name: str) -> Tensor:
    whole = torch.cat([state[name].flatten() for state in states])
    parts = whole.split([state[name].numel() for state in states])
    for state, part in zip(states, parts, strict=True):
        state[name] = part.view_as(state[name])
    return whole
