"""Settings that change as a run goes on."""

import math
from typing import Any, NamedTuple

from ppo.config.parsing import real
from ppo.config.settings import parse_argument, parse_value
from ppo.errors import InputError, notice_once
from ppo.interfaces import Schedule

# The adaptive rate aims at this KL. It moves by this factor at a time, within these of `lr`.
KL_GOAL, ADAPTIVE_STEP, LEAST_FACTOR, MOST_FACTOR = 0.01, 1.5, 0.01, 10.0
PEAK_SAMPLES = 100


class Scheduled(NamedTuple):
    """The values in force for one update."""

    lr: float
    clip: float
    entropy_coef: float
    teacher_coef: float = 0.0


class Clock:
    """Tells the progress of a loop that doesn't say."""

    def __init__(self, total: int) -> None:
        self.steps, self._total = 0, total

    def progress(self, rollout_size: int) -> float:
        """A loop that goes on past its total gets twice as much, or its rate would stay at zero."""
        while self.steps >= self._total:
            self._total *= 2
            notice_once(
                f"note: PPO has passed its steps, and its schedules now run to {self._total:,}. "
                "Give the loop's total as PPO(steps=...)."
            )
        return self.steps / (rollout_size * math.ceil(self._total / rollout_size))


def scheduled(learner: Any, progress: float, adaptive_factor: float) -> Scheduled:
    kind = parse_argument("lr_schedule", learner.lr_schedule)
    lr = value_at("lr", learner.lr, progress) * learner.warm_up
    if not callable(learner.lr):
        lr *= adaptive_factor if kind == "adaptive" else decay(kind, progress)
    elif kind in ("cosine", "adaptive"):
        raise InputError(f"lr is a function, and so can't also have the schedule {kind}.")
    others = [value_at(name, getattr(learner, name), progress) for name in Scheduled._fields[1:]]
    return Scheduled(float(lr), *others)


def value_at(name: str, schedule: Schedule, progress: float) -> float:
    if not callable(schedule):
        return schedule
    value = schedule(progress)
    number = value.item() if hasattr(value, "item") else value
    return parse_value(f"{name}({progress:.3g})", number, real(0))


def peak(name: str, schedule: Schedule) -> float:
    return max(value_at(name, schedule, k / PEAK_SAMPLES) for k in range(PEAK_SAMPLES))


def decay(lr_schedule: str, progress: float) -> float:
    """The share of the learning rate that is left."""
    if lr_schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if lr_schedule == "linear" else 1.0


def adapted(factor: float, kl: float, goal: float) -> float:
    """The adaptive rate's next factor. It stands still while the KL is within twice its goal."""
    if kl > 2 * goal:
        return max(factor / ADAPTIVE_STEP, LEAST_FACTOR)
    return min(factor * ADAPTIVE_STEP, MOST_FACTOR) if kl < goal / 2 else factor
