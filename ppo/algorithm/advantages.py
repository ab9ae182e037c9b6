"""Generalized advantage estimation (Schulman et al., 2016)."""

import numpy as np

from ppo.algorithm.rollout import Rollout
from ppo.config.settings import parse_argument


def compute_gae(
    rollout: Rollout, gamma: float = 0.99, gae_lambda: float = 0.95
) -> tuple[np.ndarray, np.ndarray]:
    """Returns (advantages, returns), each (T, n) float32.

    A time limit bootstraps from the true last observation. A termination does not, and wins when
    both flags are set. Neither reaches into the next episode. Steps that aren't valid get zero.

    `gamma` is 0.99 here, but 0.995 in `train` and `PPO`: in a subclass, pass `self.gamma`.
    """
    gamma, gae_lambda = parse_argument("gamma", gamma), parse_argument("gae_lambda", gae_lambda)
    values = np.asarray(rollout.values, np.float64)
    next_values = np.concatenate([values[1:], rollout.vals_last[None]])
    next_values = np.where(rollout.dones, rollout.final_values, next_values)
    next_values = np.where(rollout.terminations, 0, next_values)
    deltas = np.where(rollout.valid, rollout.rewards + gamma * next_values - values, 0)
    advantages = discounted_sums(deltas, gamma * gae_lambda * (rollout.valid & ~rollout.dones))
    return advantages.astype(np.float32), (advantages + values).astype(np.float32)


def discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Solve `sums[t] = terms[t] + discounts[t] * sums[t + 1]` for (T, n) arrays.

    Each pass doubles the steps that a sum covers, so there are log2(T) passes and not T.
    """
    sums, discounts, reach = terms.copy(), discounts.copy(), 1
    while reach < len(sums):
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums
