"""Where a run's time goes."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np

from ppo.interfaces import Numbers

TRAINING = "environment", "resets", "acting", "learning"  # which add up to a run's `seconds`
PARTS = *TRAINING, "evaluation", "startup", "other"
COLUMNS = {part: f"seconds_{part}" for part in PARTS}


class Clock:
    """The seconds that have gone on each part. All that no part claims is "other"."""

    def __init__(self, began: float) -> None:
        self._began, self.seconds = began, dict.fromkeys(PARTS, 0.0)

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - began

    def end_startup(self) -> None:
        self.seconds["startup"] += self._unclaimed()

    def add_earlier(self, part: str, seconds: float) -> None:
        """From before the run was resumed."""
        self.seconds[part] += seconds
        self._began -= seconds

    def move(self, seconds: float, source: str, target: str) -> None:
        self.seconds[source] -= seconds
        self.seconds[target] += seconds

    def training(self) -> float:
        return sum(self.seconds[part] for part in TRAINING)

    def split(self) -> Numbers:
        return self.seconds | {"other": self.seconds["other"] + self._unclaimed()}

    def _unclaimed(self) -> float:
        return time.perf_counter() - self._began - sum(self.seconds.values())


def hidden_resets(step_seconds: list[float], has_reset: np.ndarray) -> float:
    """For a source that resets inside its step: how much longer such steps took than the others."""
    if has_reset.all() or not has_reset.any():
        return 0.0
    seconds = np.array(step_seconds)
    return max(0.0, float((seconds[has_reset] - seconds[~has_reset].mean()).sum()))
