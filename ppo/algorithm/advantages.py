"""Generalized advantage estimation (Schulman et al., 2016)."""

from functools import partial

from torch import Tensor

from ppo.algorithm.rollout import PerStep, Rollout
from ppo.config.settings import parse_argument
from ppo.engines.compiler import Compiler
from ppo.networks.batches import library_of, placed_like


def compute_gae(
    rollout: Rollout, gamma: float = 0.99, gae_lambda: float = 0.95
) -> tuple[PerStep, PerStep]:
    """Returns (advantages, returns), each (T, n) float32, and tensors if the values are.

    A time limit bootstraps from the true last observation. A termination does not, and wins when
    both flags are set. Neither reaches into the next episode. Steps that aren't valid get zero.

    `gamma` is 0.99 here, but 0.995 in `PPO`: in a subclass, pass `self.gamma`.
    """
    return replayed_gae(rollout, gamma, gae_lambda, None)


def replayed_gae(
    rollout: Rollout, gamma: float, gae_lambda: float, compiler: Compiler | None
) -> tuple[PerStep, PerStep]:
    """`compute_gae`, as a CUDA graph if the rollout is on a GPU and the compiler is on."""
    numbers = parse_argument("gamma", gamma), parse_argument("gae_lambda", gae_lambda)
    gae, replay = partial(_gae, *numbers), None
    if compiler and isinstance(values := rollout.values, Tensor):
        replay = compiler.replay("GAE", values.device, key=(numbers, values.shape))
    if not replay:
        return gae(*_columns(rollout))
    advantages, returns = replay(gae, *_columns(rollout))
    return advantages.clone(), returns.clone()


def _columns(rollout: Rollout) -> list[PerStep]:
    # A learner may have put numbers of its own into the rollout, of either kind.
    given = rollout.values, rollout.rewards, rollout.vals_last, rollout.final_values
    flags = rollout.dones, rollout.terminations, rollout.valid
    return [placed_like(rollout.values, column) for column in given + flags]


def _gae(gamma: float, gae_lambda: float, *columns: PerStep) -> tuple[PerStep, PerStep]:
    values, rewards, last, final, dones, terminated, valid = columns
    xp = library_of(values)
    values = xp.asarray(values, dtype=xp.float64)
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
