"""Generalized advantage estimation (Schulman et al., 2016)."""

from ppo.algorithm.rollout import PerStep, Rollout
from ppo.config.settings import parse_argument
from ppo.networks.batches import library_of, placed_like


def compute_gae(
    rollout: Rollout, gamma: float = 0.99, gae_lambda: float = 0.95
) -> tuple[PerStep, PerStep]:
    """Returns (advantages, returns), each (T, n) float32, and tensors if the values are.

    A time limit bootstraps from the true last observation. A termination does not, and wins when
    both flags are set. Neither reaches into the next episode. Steps that aren't valid get zero.

    `gamma` is 0.99 here, but 0.995 in `PPO`: in a subclass, pass `self.gamma`.
    """
    gamma, gae_lambda = parse_argument("gamma", gamma), parse_argument("gae_lambda", gae_lambda)
    xp = library_of(rollout.values)
    values = xp.asarray(rollout.values, dtype=xp.float64)
    # A learner may have put numbers of its own into the rollout, of either kind.
    given = rollout.rewards, rollout.vals_last, rollout.final_values
    flags = rollout.dones, rollout.terminations, rollout.valid
    rewards, last, final, dones, terminated, valid = (placed_like(values, x) for x in given + flags)
    next_values = xp.concatenate([values[1:], last[None]])
    next_values = xp.where(terminated, 0, xp.where(dones, final, next_values))
    deltas = xp.where(valid, rewards + gamma * next_values - values, 0)
    goes_on = xp.asarray(valid & ~dones, dtype=xp.float64)
    advantages = discounted_sums(deltas, gamma * gae_lambda * goes_on)
    returns = advantages + values
    return xp.asarray(advantages, dtype=xp.float32), xp.asarray(returns, dtype=xp.float32)


def discounted_sums(terms: PerStep, discounts: PerStep) -> PerStep:
    """Solve `sums[t] = terms[t] + discounts[t] * sums[t + 1]` for (T, n) arrays.

    Each pass doubles the steps that a sum covers, so there are log2(T) passes and not T.
    """
    xp = library_of(terms)
    sums, discounts, reach = xp.asarray(terms, copy=True), xp.asarray(discounts, copy=True), 1
    while reach < len(sums):
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums
