"""Generalized advantage estimation (Schulman et al., 2016)."""

from functools import partial

from torch import Tensor

from ppo.algorithm.rollout import PerStep, Rollout
from ppo.config.settings import parse_argument
from ppo.engines.compiler import Compiler
from ppo.nn.batches import library_of, placed_like
from ppo.vector.buffer import copy_of


def compute_gae(
    rollout: Rollout, gamma: float | None = None, gae_lambda: float | None = None
) -> tuple[PerStep, PerStep]:
    """Returns (advantages, returns), each (T, n) float32, and tensors if the values are.

    A time limit bootstraps from the true last observation. A termination does not, and wins when
    both flags are set. Neither reaches into the next episode. Steps that aren't valid get zero.
    With many agents, a step is followed by the one in `rollout.next_rows`.

    `gamma` and `gae_lambda` default to those of the learner that has the rollout, or else the plain
    0.995 and 0.95.
    """
    gamma = rollout.gamma if gamma is None else gamma
    gae_lambda = rollout.gae_lambda if gae_lambda is None else gae_lambda
    return accelerated_gae(rollout, gamma, gae_lambda, None)


def accelerated_gae(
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
    next_rows = getattr(rollout, "next_rows", None)  # a hand-made rollout may lack it
    links = () if next_rows is None else (next_rows,)
    return [placed_like(rollout.values, column) for column in given + flags + links]


def _gae(gamma: float, gae_lambda: float, *columns: PerStep) -> tuple[PerStep, PerStep]:
    values, rewards, last, final, dones, terminated, valid, *links = columns
    xp = library_of(values)
    values = xp.asarray(values, dtype=xp.float64)
    if links:
        next_values, dones = values.ravel()[links[0]], dones | (links[0] < 0)
    else:
        next_values = xp.concatenate([values[1:], last[None]])
    next_values = xp.where(terminated, 0, xp.where(dones, final, next_values))
    deltas = xp.where(valid, rewards + gamma * next_values - values, 0)
    goes_on = xp.asarray(valid & ~dones, dtype=xp.float64)
    sums = linked_sums if links else discounted_sums
    advantages = sums(deltas, gamma * gae_lambda * goes_on, *links)
    returns = advantages + values
    return xp.asarray(advantages, dtype=xp.float32), xp.asarray(returns, dtype=xp.float32)


def discounted_sums(terms: PerStep, discounts: PerStep) -> PerStep:
    """Solve `sums[t] = terms[t] + discounts[t] * sums[t + 1]` for (T, n) arrays.

    Each pass doubles the steps that a sum covers, so there are log2(T) passes and not T.
    """
    sums, discounts, reach = copy_of(terms), copy_of(discounts), 1
    while reach < len(sums):
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums


def linked_sums(terms: PerStep, discounts: PerStep, next_rows: PerStep) -> PerStep:
    """The same with `next_rows` in the place of `t + 1`. Where there is none, the discount is 0."""
    sums, discounts, ahead = terms.ravel(), discounts.ravel(), next_rows.ravel()
    for _ in range((len(terms) - 1).bit_length()):
        sums = sums + discounts * sums[ahead]
        discounts, ahead = discounts * discounts[ahead], ahead[ahead]
    return sums.reshape(terms.shape)
