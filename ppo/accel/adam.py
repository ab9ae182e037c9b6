"""Let torch's Adam be compiled with the gradient, where its own Python would be slow."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

STATE = "exp_avg", "exp_avg_sq", "step"
OPTIONS = "eps", "weight_decay", "decoupled_weight_decay", "maximize", "amsgrad"


class PackedAdam(NamedTuple):
    """A compiled call costs by the tensor, so each kind of state is one. Adam's own are views."""

    state: list[Tensor]
    options: dict[str, Any]

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> "PackedAdam | None":
        """None unless one call of torch's `adam` on all the weights does what this would."""
        group, *others = optimizer.param_groups
        states = [optimizer.state.get(parameter, {}) for parameter in group["params"]]
        if type(optimizer) is not torch.optim.Adam or others or group["amsgrad"] or not all(states):
            return None
        kinds = {(p.dtype, p.is_contiguous()) for p in group["params"]}
        if kinds != {(torch.float32, True)} or len({float(state["step"]) for state in states}) > 1:
            return None
        packed = [torch.cat([state[name].flatten() for state in states]) for name in STATE]
        for name, whole in zip(STATE, packed, strict=True):
            parts = whole.split([state[name].numel() for state in states])
            for state, part in zip(states, parts, strict=True):
                state[name] = part.view_as(state[name])
        options = {name: group[name] for name in OPTIONS if name in group}
        options |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        return cls(packed, options | {"lr": torch.tensor(float(group["lr"])), "foreach": False})

    @torch.no_grad()
    def step(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        firsts, seconds, steps = self.state
        weights, flat = (torch.cat([x.flatten() for x in xs]) for xs in (parameters, gradients))
        flat = flat.nan_to_num(0, 0, 0)  # with finite weights, the engine can look for the cause
        adam([weights], [flat], [firsts], [seconds], [], [steps[0].clone()], **self.options)
        steps.add_(1)
        parts = weights.split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))
