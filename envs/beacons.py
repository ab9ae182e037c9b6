"""A task whose observation is a set, for examples/attention.py."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MAX_STEPS = 10


class Beacons(gym.Env):
    """Fly to the brightest of `count` beacons. Each step pays the distance that it gains.

    A row of the observation is the way to one beacon, and its brightness, in no order.
    """

    def __init__(self, count: int = 12) -> None:
        self.count = count
        self.observation_space = spaces.Box(-np.inf, np.inf, (count, 3), np.float32)
        self.action_space = spaces.Box(-0.1, 0.1, (2,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.beacons = self.np_random.uniform(-1, 1, (self.count, 3)).astype(np.float32)
        self.goal, self.steps = self.beacons[:, 2].argmax(), 0
        return self.beacons.copy(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        before = self._distance()
        self.beacons[:, :2] -= action
        self.steps += 1
        return self.beacons.copy(), before - self._distance(), False, self.steps >= MAX_STEPS, {}

    def _distance(self) -> float:
        return float(np.hypot(*self.beacons[self.goal, :2]))
