"""Choose gamma and GAE's lambda from how an environment's observations change.

A step may be a millisecond or a day. Where little changes in one, credit must reach many steps
back; where much does, the far future is only noise.
"""

import functools
from typing import NamedTuple, Protocol

import numpy as np

from ppo.algorithm.rollout import Rollout
from ppo.algorithm.statistics import observed_numbers
from ppo.config.settings import DEFAULTS
from ppo.nn.batches import to_numpy
from ppo.nn.normalizers import Moments
from ppo.utils.process_group import ProcessGroup

# A quick and a slow task, by the autocorrelation of their observations over one step, and what each
# gets. Between them it is interpolated.
AUTOCORRELATIONS, GAMMAS, LAMBDAS = (0.35, 0.75), (0.97, 0.99), (0.85, 0.95)


class Horizon(NamedTuple):
    gamma: float
    gae_lambda: float


class HasHorizon(Protocol):
    gamma: float
    gae_lambda: float
    auto_horizon: bool
    ranks: ProcessGroup


def adopt(learner: HasHorizon, rollout: Rollout) -> None:
    """Give a rollout its learner's horizon. `auto_horizon` takes the place of a default, once."""
    if learner.auto_horizon:
        learner.auto_horizon, horizon = False, measured_horizon(rollout, learner.ranks)
        for name, value in horizon._asdict().items() if horizon else ():
            if getattr(learner, name) == DEFAULTS[name]:
                setattr(learner, name, value)
    rollout.gamma, rollout.gae_lambda = learner.gamma, learner.gae_lambda


def measured_horizon(rollout: Rollout, ranks: ProcessGroup) -> Horizon | None:
    """None where no observation was seen to follow another, as in a bandit."""
    parts = zip(*ranks.gather(_statistics(rollout)), strict=True)
    states, changes = (functools.reduce(Moments.merge, p) for p in parts)
    varies = states.var > (1e-7 * states.mean) ** 2
    if not (changes.rows and varies.any()):
        return None
    squared_changes = (changes.var + changes.mean**2)[varies]
    autocorrelation = 1 - (squared_changes / (2 * states.var[varies])).mean()
    gamma, gae_lambda = (
        round(float(np.interp(autocorrelation, AUTOCORRELATIONS, y)), 3) for y in (GAMMAS, LAMBDAS)
    )
    return Horizon(gamma, gae_lambda)


def _statistics(rollout: Rollout) -> list[Moments]:
    """Of the observations and of their changes."""
    valid, dones = to_numpy(rollout.valid), to_numpy(rollout.dones)
    states = to_numpy(observed_numbers(rollout)).astype(np.float64).reshape(*valid.shape, -1)
    changes = np.diff(states, axis=0)[valid[:-1] & valid[1:] & ~dones[:-1]]
    if (next_rows := rollout.next_rows) is not None:  # agents take turns in a column
        changes = (states.reshape(valid.size, -1)[next_rows] - states)[next_rows >= 0]
    return [Moments.of(states[valid]), Moments.of(changes)]
