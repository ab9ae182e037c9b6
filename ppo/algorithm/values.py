"""How an update fits the values: their units, the exact step on their mean, and newer targets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ppo.algorithm import losses
from ppo.algorithm.rollout import PerStep, Rollout
from ppo.engines.base import Batch
from ppo.errors import InputError
from ppo.interfaces import UserCode
from ppo.nn.acting import call_act, eval_mode, method_name, parts_in
from ppo.nn.batches import assign, device_of, for_statistics, on_device, placed_like
from ppo.nn.normalizers import ValueNormalizer
from ppo.utils.nested import map_leaves
from ppo.utils.overrides import overridden


@dataclass
class ValueFit:
    """One update's value loss, and the `offset` that it adds to all values in one exact step.

    Early on, every return is far from its prediction, in one direction. Gradient steps close that
    gap by saturating the trunk, which ruins the policy that shares it.
    """

    normalizer: ValueNormalizer | None = None  # the one that gives the policy's `v`
    layer: nn.Linear | None = None  # the last one before `v`, if its bias may move
    has_own_loss: bool = False  # whether the policy's `value_loss` is a user's
    offset: float = 0.0
    variance: float = 1.0  # by which the loss is divided, unless a normalizer knows the returns'
    # A learner's own `loss` may leave this one out. The values then get no offset.
    is_watched: bool = False
    was_used: bool = False

    @property
    def due_offset(self) -> float:
        return self.offset if self.was_used or not self.is_watched else 0.0

    def loss(self, policy: UserCode, batch: Batch, out: Mapping[str, Tensor]) -> Tensor:
        """The column `value_loss`. Values and returns are in reward units, and the loss is not."""
        values, returns = out["v"], batch.returns - self.offset
        if self.normalizer is not None and not self.has_own_loss:
            loss = losses.value_error(values, returns, self.normalizer.scale)
        else:
            loss = getattr(policy, "value_loss", losses.value_error)(values, returns)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise InputError(f"{method_name(policy, 'value_loss')} must return one number, a mean.")
        if self.is_watched and loss.requires_grad and not torch.compiler.is_compiling():
            loss.register_hook(lambda _: setattr(self, "was_used", True))
        return loss

    def aim(self, mean_error: float, return_variance: float) -> None:
        if self.layer is not None:
            self.offset = mean_error
        is_scaled = self.normalizer is not None and self.normalizer.var.item()
        if not (is_scaled or self.has_own_loss):
            self.variance = max(return_variance, 1.0)

    def add_offset(self) -> None:
        if self.due_offset and self.layer is not None:
            scale = 1.0 if self.normalizer is None else for_statistics(self.normalizer.scale)
            assign(self.layer.bias, for_statistics(self.layer.bias) + self.offset / scale)


def value_fit(policy: UserCode, rollout: Rollout, is_recognized: bool) -> ValueFit:
    """The parts that give the policy's `v`. They are found by its slopes on one row.

    A network that the compiled engine has recognized needs no such trial.
    """
    normalizers = parts_in(policy, ValueNormalizer)
    layers = [one for one in parts_in(policy, nn.Linear)[::-1] if one.out_features == 1]
    layers = [one for one in layers if one.bias is not None and one.bias.requires_grad]
    if is_recognized:
        return ValueFit(normalizers[0], layers[0])
    shifts, biases = [one.shift for one in normalizers], [one.bias for one in layers]
    slopes = dict(zip(normalizers + layers, _slopes(policy, rollout, shifts, biases), strict=True))
    normalizer = next((one for one in normalizers if slopes[one] == 1), None)
    has_own_loss = hasattr(policy, "value_loss") and bool(overridden(policy, ["value_loss"]))
    if normalizer is None and has_own_loss:
        return ValueFit(has_own_loss=True)
    scale = 1.0 if normalizer is None else normalizer.scale.item()
    layer = next((one for one in layers if abs(slopes[one] / scale - 1) < 1e-5), None)
    return ValueFit(normalizer, layer, has_own_loss)


def with_moved_values(rollout: Rollout, change: PerStep) -> Rollout:
    """`change` is (T, n). A state that a row bootstraps from moves as that row's own state does.

    That takes no last observations, which a simulator or a hand-made rollout may lack.
    """
    values, last, final = (
        placed_like(change, x) for x in (rollout.values, rollout.vals_last, rollout.final_values)
    )
    return replace(
        rollout, values=values + change, vals_last=last + change[-1], final_values=final + change
    )


@torch.enable_grad()
def _slopes(
    policy: UserCode, rollout: Rollout, buffers: list[Tensor], weights: list[Tensor]
) -> list[float]:
    """Of the first row's value, by each of these single numbers."""
    given, device = (
        (rollout.states, rollout.actions, rollout.masks, rollout.memory),
        device_of(policy),
    )
    states, actions, mask, memory = map_leaves(lambda x: on_device(x[:1], device), given)
    numbers = [buffer.requires_grad_() for buffer in buffers] + weights
    try:
        with eval_mode(policy):
            value = call_act(policy, 1, states, actions, mask=mask, memory=memory)["v"]
        if not (value.requires_grad and numbers):
            return [0.0] * len(numbers)
        return torch.cat(torch.autograd.grad(value, numbers, materialize_grads=True)).tolist()
    finally:
        for buffer in buffers:
            buffer.requires_grad_(False)
