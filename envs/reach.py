"""A small environment to copy from: python train.py --env envs/reach.py:Reach"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PIXELS = 256


class Reach(gym.Env):
    """Steer a point to a goal in the square from -1 to 1.

    Each step costs the distance that is left, so the best policy goes straight there.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    # These arguments can be set with --env-kwargs '{"radius": 0.05}'.
    def __init__(self, radius: float = 0.1, max_steps: int = 50, render_mode: str | None = None):
        self.radius, self.max_steps, self.render_mode = radius, max_steps, render_mode
        self.observation_space = spaces.Box(-2, 2, (2,), np.float32)  # the way to the goal
        self.action_space = spaces.Box(-0.1, 0.1, (2,), np.float32)  # a move

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        # With all randomness from self.np_random, a run can be repeated and resumed exactly.
        self.point, self.goal = self.np_random.uniform(-1, 1, (2, 2))
        self.steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.point = np.clip(self.point + action, -1, 1)
        self.steps += 1
        distance = float(np.linalg.norm(self.goal - self.point))
        # Terminated means that nothing more can be earned; truncated, that we stopped watching.
        terminated = distance < self.radius
        truncated = self.steps >= self.max_steps
        # Numbers in an episode's last info become metrics.
        return self._observe(), -distance, terminated, truncated, {"is_success": terminated}

    def render(self) -> Any:
        frame = np.full((PIXELS, PIXELS, 3), 255, np.uint8)
        y, x = np.mgrid[1 : -1 : PIXELS * 1j, -1 : 1 : PIXELS * 1j]
        frame[np.hypot(x - self.goal[0], y - self.goal[1]) < self.radius] = 120, 200, 120
        frame[np.hypot(x - self.point[0], y - self.point[1]) < 0.04] = 30, 80, 200
        return frame

    def _observe(self) -> np.ndarray:
        return (self.goal - self.point).astype(np.float32)
