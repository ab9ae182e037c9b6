"""Draw a policy toward rare observations, while rewards are rare, or low and free of risk.

The bonus joins the advantages and not the rewards, so the values stay those of the task. Actions
are sampled and scored as ever, and once the bonus has faded the update is plain PPO's.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ppo.algorithm.gae import compute_gae
from ppo.algorithm.rollout import PerStep, Rollout
from ppo.algorithm.statistics import observed_numbers, valid_part
from ppo.nn.batches import placed_like, to_numpy
from ppo.nn.threads import torch_threads

COMMON = 0.02  # of the steps: signals are common above that share, if most episodes have one
ENOUGH_EPISODES = 50  # with a signal, over which the bonus fades
BEFORE_ANY_SIGNAL = 4.0  # times the weight: advantages then hold only noise and the cost of acting
FADED_AT = 0.8  # of the run, for `free_novelty`
LANDMARKS, NEIGHBORS = 256, 8  # rows that stand for the rollout, and how many of them are near
DISCOUNT = 0.95
LEAST_ROWS = 4 * NEIGHBORS


class Bonus(NamedTuple):
    """That of one update."""

    weight: float = 0.0
    advantages: np.ndarray | None = None

    @classmethod
    def of(cls, rollout: Rollout, valid: np.ndarray, weight: float) -> Self:
        return cls(weight, novelty_advantages(rollout, valid) if weight else None)

    def added_to(self, advantages: PerStep) -> PerStep:
        """Those are standardized, and so is the sum."""
        if self.advantages is None:
            return advantages
        bonus = placed_like(advantages, self.advantages)
        return (advantages + self.weight * bonus) / math.hypot(1, self.weight)


def search_weight(found: int) -> float:
    """After so many episodes with a signal."""
    return max(0, 1 - found / ENOUGH_EPISODES) if found else BEFORE_ANY_SIGNAL


def free_weight(rollout: Rollout, valid: np.ndarray, coef: float, progress: float) -> float:
    """By how far the rewards fall short of the best among them.

    A step without a reward counts as none, since the bonus would draw a policy out of the few
    states that pay. So a task that pays 0 or 1 gets no bonus.
    """
    if (left := coef * (1 - progress / FADED_AT)) <= 0:
        return 0.0
    rewards = to_numpy(rollout.rewards).ravel()[valid]
    if not len(paid := rewards[rewards > 0]):
        return 0.0
    shortfall = 1 - paid.mean(dtype=np.float64) / paid.max()
    return left * float(len(paid) / len(valid) * shortfall)


def episodes_with_signal(rollout: Rollout, valid: np.ndarray) -> int:
    """Or enough of them, where signals are so common that the task needs no search."""
    has_signal = np.zeros(math.prod(rollout.valid.shape), bool)
    has_signal[valid] = signals(rollout, valid)
    if not has_signal.any():
        return 0
    if (share := has_signal[valid].mean()) > 0.5:
        return ENOUGH_EPISODES
    each = [has_signal[rows].any() for rows in rollout.sequences()]
    return ENOUGH_EPISODES if share > COMMON and np.mean(each) > 0.5 else int(sum(each))


def signals(rollout: Rollout, valid: np.ndarray) -> np.ndarray:
    """Which of the valid rows tell something of the task.

    No reward, a fixed cost for each step and a cost for the size of the action tell nothing. Any
    other reward does, and so does an ending that spares such costs. One that lies among the costs
    spoils their fit, and then all rows pass for signals.
    """
    rewards = to_numpy(rollout.rewards).ravel()[valid].astype(np.float64)
    if len(unpaid := rewards[rewards <= 0]) < LEAST_ROWS or not np.isfinite(rewards).all():
        return rewards != 0
    costs = np.column_stack([np.ones(len(valid)), _effort(rollout)[valid]])
    low, high = np.quantile(unpaid, [COMMON, 1 - COMMON], method="nearest")
    usual = (low <= rewards) & (rewards <= high)
    expected = costs @ np.linalg.lstsq(costs[usual], rewards[usual], rcond=None)[0]
    is_unusual = np.abs(rewards - expected) > 1e-4 * abs(low)
    ends = to_numpy(rollout.terminations).ravel()[valid]
    return (rewards > 0) | is_unusual | (ends & (rewards != 0))


def novelty_advantages(rollout: Rollout, valid: np.ndarray) -> np.ndarray | None:
    """(T, n), standardized: how rare the observations after each step are, if they differ in it."""
    if len(valid) < LEAST_ROWS:
        return None
    with torch_threads(1):  # so that the machine's load changes no result
        rarity = to_numpy(_rarity(valid_part(rollout, valid, observed_numbers(rollout))))
    rarity = rarity.astype(np.float64) - rarity.mean(dtype=np.float64)
    if not rarity.std() > 1e-6:
        return None
    ahead = _discounted(rollout, valid, rarity)
    # No action changes where it was taken, so what follows from that is a baseline.
    ahead -= ahead.mean() + rarity * (rarity * ahead).sum() / np.square(rarity).sum()
    if not ahead.std() > 1e-3 * rarity.std():  # episodes of one step
        return None
    return _per_step(rollout, valid, ahead / ahead.std())


def _effort(rollout: Rollout) -> np.ndarray:
    """For each row, the sum of the squares of the continuous actions that the environment got."""
    rows = math.prod(rollout.valid.shape)
    if rollout.source is None or not (layout := rollout.source.env_info.actions).num_gaussian:
        return np.zeros(rows)
    actions = layout.bound(to_numpy(rollout.source.buffer.actions).reshape(rows, -1))
    return np.square(actions[:, layout.choices == 0]).sum(axis=1)


def _rarity(numbers: Tensor) -> Tensor:
    """How far each row is from the nearest of some rows picked at random, on a log scale."""
    std = numbers.std(0)
    numbers = (numbers - numbers.mean(0)) / std.where(std > 1e-6 * numbers.abs().amax(0), math.inf)
    picked = np.random.default_rng(0).permutation(len(numbers))[:LANDMARKS]
    distances = torch.cdist(numbers, numbers[picked]).topk(NEIGHBORS, largest=False).values.mean(1)
    return (distances / (distances.mean() + 1e-8)).log1p()


def _discounted(rollout: Rollout, valid: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """From each valid row to the end of its episode. An ending is worth the mean, which is zero."""
    rewards = _per_step(rollout, valid, terms)
    zeros = np.zeros_like(rewards)
    valueless = replace(
        rollout, rewards=rewards, values=zeros, vals_last=zeros[0], final_values=zeros
    )
    return to_numpy(compute_gae(valueless, DISCOUNT, 1)[0]).ravel()[valid].astype(np.float64)


def _per_step(rollout: Rollout, valid: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    spread = np.zeros(rollout.valid.shape, np.float32)
    spread.flat[valid] = numbers
    return spread
