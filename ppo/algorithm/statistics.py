"""What an update takes from a rollout's means and variances, beside its gradients."""

import functools
import math

import numpy as np
import torch

from ppo.algorithm.rollout import Rollout
from ppo.engines.torch_actor import call_act
from ppo.errors import InputError
from ppo.interfaces import Observation, Policy
from ppo.networks.actor_critic import ActorCritic, measure, take_in, value_head
from ppo.networks.batches import device_of, on_device
from ppo.networks.normalizers import Moments
from ppo.utils.nested import map_leaves
from ppo.utils.process_group import ProcessGroup


class RolloutMoments:
    """Ranks pool them before the epochs, so that losing a rank never leaves an update half done."""

    def __init__(
        self,
        policy: Policy,
        rollout: Rollout,
        advantages: np.ndarray,
        returns: np.ndarray,
        ranks: ProcessGroup,
    ) -> None:
        self._policy, self._rollout = policy, rollout
        self._valid = valid = np.flatnonzero(rollout.valid)
        self._returns = returns.ravel()[valid]
        if not np.isfinite(self._returns).all():
            raise InputError(
                "the rollout's rewards or values hold NaN or infinity; nothing was learned."
            )
        moments = [Moments.of(np.stack([advantages.ravel()[valid], self._returns]).T)]
        if ranks.size > 1 and isinstance(policy, ActorCritic):
            moments += measure(policy, self._states(), self._returns)
        each = zip(*ranks.gather(moments), strict=True)
        targets, *self._pooled = [functools.reduce(Moments.merge, parts) for parts in each]
        self.rows, self._mean_error = targets.rows, targets.mean[0]
        self._error_var, self._return_var = targets.var

    @property
    def explained_variance(self) -> float:
        return float(1 - self._error_var / self._return_var) if self._return_var else math.nan

    def standardized(self, advantages: np.ndarray) -> np.ndarray:
        """Over the whole rollout and not each minibatch, where one row would have no spread."""
        return (advantages - self._mean_error) / (np.sqrt(self._error_var) + 1e-8)

    def value_correction(self, engine: str) -> tuple[float, float]:
        """What to add to all values in one exact step, and a variance to divide their loss by.

        Early on, every return is far from its prediction, in one direction. Gradient steps close
        that gap by saturating the trunk, which ruins the policy that shares it.
        """
        if not isinstance(policy := self._policy, ActorCritic):
            return 0.0, 1.0
        # Until the policy knows the returns' spread, this rollout's stands in for it.
        variance = 1.0 if policy.value_normalizer.is_known else max(float(self._return_var), 1.0)
        can_shift = engine == "compiled" or self._bias_moves_values(policy)
        return float(self._mean_error) * can_shift, variance

    def update_policy(self, offset: float) -> None:
        policy = self._policy
        if isinstance(policy, ActorCritic):
            if offset and (head := value_head(policy)):
                policy.value_normalizer.add_to_values(head, offset)
            policy.trained_steps += self.rows
            policy.provenance.needs_mask = self._rollout.masks is not None
            if self._pooled:
                return take_in(policy, self._pooled)
        if hasattr(policy, "update_normalizers"):
            policy.update_normalizers(self._states(), self._returns)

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
        is_whole = len(self._valid) == self._rollout.valid.size
        return self._rollout.states if is_whole else self._rollout.states[self._valid]
