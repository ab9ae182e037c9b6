"""What an update takes from a rollout's means and variances, beside its gradients."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo.algorithm import losses
from ppo.algorithm.rollout import PerStep, Rollout
from ppo.engines.base import Batch
from ppo.errors import InputError
from ppo.interfaces import Observation, Policy
from ppo.networks.acting import call_act, method_name
from ppo.networks.actor_critic import ActorCritic, measure, take_in, value_head
from ppo.networks.batches import (
    device_of,
    for_statistics,
    library_of,
    on_device,
    placed_like,
    to_numpy,
)
from ppo.networks.normalizers import Moments
from ppo.networks.provenance import provenance_of
from ppo.utils.nested import Nested, map_leaves
from ppo.utils.overrides import overridden
from ppo.utils.process_group import ProcessGroup
from ppo.vector.masks import IN_NEWER_PLACE


@dataclass
class ValueCorrection:
    """What an update adds to all values in one exact step, and the loss on the error that is left.

    Early on, every return is far from its prediction, in one direction. Gradient steps close that
    gap by saturating the trunk, which ruins the policy that shares it.
    """

    offset: float = 0.0
    variance: float = 1.0  # by which the loss is divided
    # A subclass may put a value loss of its own in the place of this one. It then gets no offset.
    is_watched: bool = False
    was_used: bool = False

    @property
    def due_offset(self) -> float:
        return self.offset if self.was_used or not self.is_watched else 0.0

    def loss(self, policy: Policy, batch: Batch, out: Mapping[str, Tensor]) -> Tensor:
        values, returns = out["v"], batch.returns - self.offset
        if isinstance(policy, ActorCritic) and not overridden(policy, ["value_loss"]):
            loss = losses.value_error(values, returns, policy.value_normalizer.scale)
        else:
            loss = getattr(policy, "value_loss", losses.value_error)(values, returns)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise InputError(f"{method_name(policy, 'value_loss')} must return one number, a mean.")
        if self.is_watched and loss.requires_grad and not torch.compiler.is_compiling():
            loss.register_hook(lambda _: setattr(self, "was_used", True))
        return loss


def standardized(advantages: PerStep, moments: Moments) -> PerStep:
    """Over the whole rollout and not each minibatch, where one row would have no spread."""
    return (advantages - moments.mean[0]) / (np.sqrt(moments.var[0]) + 1e-8)


class RolloutMoments:
    """Ranks pool them before the epochs, so that losing a rank never leaves an update half done."""

    def __init__(
        self,
        policy: Policy,
        rollout: Rollout,
        advantages: PerStep,
        returns: PerStep,
        ranks: ProcessGroup,
        is_gae: bool,
    ) -> None:
        self._policy, self._rollout = policy, rollout
        self._is_whole, flags = bool(rollout.valid.all()), rollout.valid.ravel()
        self.valid = np.arange(len(flags)) if self._is_whole else np.flatnonzero(to_numpy(flags))
        self._returns = self.valid_rows(returns.ravel())
        # GAE's advantages are the values' errors. Others may be anything.
        gains = self.valid_rows(advantages.ravel())
        errors = [] if is_gae else [self._returns - self.valid_rows(rollout.values.ravel())]
        columns = library_of(gains).stack([gains, self._returns, *errors]).T
        moments = [Moments.of(for_statistics(columns))]
        if not np.isfinite(moments[0].mean[1]):
            raise InputError(
                "the rollout's rewards or values hold NaN or infinity; nothing was learned."
            )
        self._pools_moments = (
            ranks.size > 1
            and isinstance(policy, ActorCritic)
            and not overridden(policy, ["update_normalizers"])
        )
        if isinstance(policy, ActorCritic) and self._pools_moments:
            moments += measure(policy, self._states(), self._returns)
        each = zip(*ranks.gather(moments), strict=True)
        self._targets, *self._pooled = [functools.reduce(Moments.merge, parts) for parts in each]
        self.rows, error = self._targets.rows, 0 if is_gae else 2
        self._mean_error, self._error_var = self._targets.mean[error], self._targets.var[error]
        self._return_var = self._targets.var[1]
        self._samples: list[tuple[Observation, PerStep]] = []
        if hasattr(policy, "update_normalizers") and not self._pools_moments:
            sample = self._states(), self._returns
            if ranks.size > 1:  # a tensor would arrive on the device of the rank that sent it
                sample = map_leaves(Tensor.cpu, sample[0]), to_numpy(sample[1])
            self._samples = ranks.gather(sample)

    @property
    def explained_variance(self) -> float:
        return float(1 - self._error_var / self._return_var) if self._return_var else math.nan

    def standardized(self, advantages: PerStep) -> PerStep:
        return standardized(advantages, self._targets)

    def value_correction(self, engine: str) -> ValueCorrection:
        if not isinstance(policy := self._policy, ActorCritic):
            return ValueCorrection()
        # Until the policy knows the returns' spread, this rollout's stands in for it.
        variance = 1.0 if policy.value_normalizer.is_known else max(float(self._return_var), 1.0)
        can_shift = engine == "compiled" or self._bias_moves_values(policy)
        return ValueCorrection(float(self._mean_error) * can_shift, variance)

    def update_policy(self, value: ValueCorrection) -> None:
        policy: Any = self._policy
        if value.due_offset and (head := value_head(policy)):
            policy.value_normalizer.add_to_values(head, value.offset)
        if provenance_of(policy) is getattr(policy, "provenance", None):
            policy.trained_steps += self.rows
            policy.provenance.needs_mask = self._rollout.masks is not None
            found = self._rollout.source.masked if self._rollout.source else 0
            policy.provenance.mask_is_optional = found == IN_NEWER_PLACE
        if self._pools_moments:
            take_in(policy, self._pooled)
        elif len(self._samples) == 1:
            policy.update_normalizers(*self._samples[0])
        elif self._samples:  # every rank takes in the rows of all, and so they stay alike
            states, returns = zip(*self._samples, strict=True)
            joined = map_leaves(lambda *parts: torch.cat(parts), *states)
            here, everyones = self._rollout.log_probs_old.device, np.concatenate(returns)
            joined = map_leaves(lambda leaf: leaf.to(here), joined)
            policy.update_normalizers(joined, placed_like(self._returns, everyones))

    @torch.enable_grad()
    def _bias_moves_values(self, policy: ActorCritic) -> bool:
        """Tried on one row, since a subclass may take its values from a critic of its own."""
        head, rollout, device = value_head(policy), self._rollout, device_of(policy)
        if head is None or not head.bias.requires_grad:
            return False
        given = rollout.states, rollout.actions, rollout.masks, rollout.memory
        states, actions, mask, memory = map_leaves(lambda x: on_device(x[:1], device), given)
        value = call_act(policy, 1, states, actions, mask=mask, memory=memory)["v"]
        if not value.requires_grad:
            return False
        (slope,) = torch.autograd.grad(value, head.bias, materialize_grads=True)
        return bool(torch.allclose(slope, policy.value_normalizer.scale, atol=0))

    def _states(self) -> Observation:
        return self.valid_rows(self._rollout.states)

    def valid_rows(self, batch: Nested) -> Nested:
        return batch if self._is_whole else batch[self.valid]
