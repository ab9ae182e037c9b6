"""Choose gamma and GAE's lambda from how an environment's observations and rewards change.

A step may be a millisecond or a day. Where little changes in one, credit must reach many steps
back; where much does, the far future is only noise.
"""

import functools
from typing import NamedTuple

import numpy as np

from ppo.algorithm.rollout import Rollout
from ppo.networks.batches import to_numpy
from ppo.networks.normalizers import Moments
from ppo.utils.nested import walk
from ppo.utils.process_group import ProcessGroup

# A slow and a quick pace, and what each gets. Between them it is interpolated.
PACES, GAMMAS, LAMBDAS = (0.25, 0.65), (0.99, 0.97), (0.95, 0.85)
# Rewards cancel out if their sums over many steps vary less, for each step, than those over few.
FEW_STEPS, MANY_STEPS, CANCELLING, FAR_GAMMA = 10, 100, 0.9, 0.9993
MOST_NUMBERS = 1000  # of each leaf, evenly spaced: all of an image's would not fit as floats


class Horizon(NamedTuple):
    gamma: float
    gae_lambda: float


def measured_horizon(rollout: Rollout, ranks: ProcessGroup) -> Horizon | None:
    """None where no observation was seen to follow another, as in a bandit."""
    parts = zip(*ranks.gather(_moments(rollout)), strict=True)
    states, changes, endings, few, many = (functools.reduce(Moments.merge, p) for p in parts)
    varies = states.var > (1e-7 * states.mean) ** 2
    if not (changes.rows and varies.any()):
        return None
    # One less the correlation of each number with itself a step later: 1 if it is drawn anew.
    paces = (changes.var + changes.mean**2)[varies] / (2 * states.var[varies])
    pace = paces.mean()
    gamma, gae_lambda = (round(float(np.interp(pace, PACES, y)), 3) for y in (GAMMAS, LAMBDAS))
    cancels = many.rows and many.var[0] / MANY_STEPS < CANCELLING * few.var[0] / FEW_STEPS
    # There a near view borrows from the future. But a policy that can fall would only stand still.
    looks_far = cancels and pace <= PACES[0] and not endings.mean[0]
    return Horizon(FAR_GAMMA if looks_far else gamma, gae_lambda)


def _moments(rollout: Rollout) -> list[Moments]:
    """Of the observations, their changes, the terminations, and two kinds of sums of rewards."""
    valid, dones = to_numpy(rollout.valid), to_numpy(rollout.dones)
    leaves = [leaf.reshape(*valid.shape, -1) for _, leaf in walk(rollout.states)]
    sampled = [to_numpy(leaf[..., :: leaf.shape[2] // MOST_NUMBERS + 1]) for leaf in leaves]
    states = np.concatenate(sampled, axis=2, dtype=np.float64)
    changes = np.diff(states, axis=0)[valid[:-1] & valid[1:] & ~dones[:-1]]
    endings = to_numpy(rollout.terminations)[valid, None]
    totals = np.where(valid, to_numpy(rollout.rewards), 0).cumsum(0, np.float64)
    sums = [(totals[n:] - totals[:-n]).reshape(-1, 1) for n in (FEW_STEPS, MANY_STEPS)]
    return [Moments.of(rows) for rows in (states[valid], changes, endings, *sums)]
