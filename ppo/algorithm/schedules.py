"""Settings that change as a run goes on."""

import math
from typing import NamedTuple

from ppo.config.parsing import real
from ppo.config.settings import parse_value
from ppo.interfaces import Schedule

# The adaptive rate aims at this KL. It moves by this factor at a time, within these of `lr`.
KL_GOAL, STEERING, LEAST_FACTOR, MOST_FACTOR = 0.01, 1.5, 0.01, 10.0


class Scheduled(NamedTuple):
    """The values in force for one update."""

    lr: float
    clip: float
    entropy_coef: float


def value_at(name: str, schedule: Schedule, progress: float) -> float:
    if not callable(schedule):
        return schedule
    value = schedule(progress)
    number = value.item() if hasattr(value, "item") else value
    return parse_value(f"{name}({progress:.3g})", number, real(0))


def decay(lr_schedule: str, progress: float) -> float:
    """The share of the learning rate that is left."""
    if lr_schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if lr_schedule == "linear" else 1.0


def steered(factor: float, kl: float, goal: float) -> float:
    """The adaptive rate's next factor. It stands still while the KL is within twice its goal."""
    if kl > 2 * goal:
        return max(factor / STEERING, LEAST_FACTOR)
    return min(factor * STEERING, MOST_FACTOR) if kl < goal / 2 else factor
