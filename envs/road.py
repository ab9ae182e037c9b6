"""A task with a cost beside its reward, for examples/constraint.py."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MAX_STEPS, STRETCH = 50, 10


class Road(gym.Env):
    """Drive a road that is wet in stretches. Each step pays the speed, from 0 to 1.

    It also has a `cost` in its info: the speed squared where the road is wet, and else nothing.
    The speed follows the throttle with a lag, so an action's cost comes partly in later steps.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 1, (2,), np.float32)  # speed, and whether it is wet
        self.action_space = spaces.Box(0, 1, (1,), np.float32)  # throttle

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.speed, self.total_cost, self.steps = 0.0, 0.0, 0
        self.start = int(self.np_random.integers(2 * STRETCH))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.speed += 0.5 * (float(action[0]) - self.speed)
        cost = self._is_wet() * self.speed**2
        self.total_cost += cost
        self.steps += 1
        info = {"cost": cost, "mean_cost": self.total_cost / self.steps}
        return self._observe(), self.speed, False, self.steps >= MAX_STEPS, info

    def _is_wet(self) -> bool:
        return (self.start + self.steps) // STRETCH % 2 == 1

    def _observe(self) -> np.ndarray:
        return np.array([self.speed, self._is_wet()], np.float32)
