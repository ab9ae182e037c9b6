"""A curriculum that moves the start away as the agent succeeds, with held-out evaluation.

From far off, random moves never find the dock. Training starts beside it, and goes up a level when
most episodes succeed. The score is always from a distance at which no episode was trained.
On so small a task, a fixed mix of the levels does as well: what counts is having easy ones.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import ppo

LEVELS = 2.0, 3.0, 5.0, 8.0, 12.0, 16.0, 20.0


class Dock(gym.Env):
    """Come within 1 of the dock in 40 steps, from `distance` away. Only that pays."""

    def __init__(self, distance: float = LEVELS[-1]) -> None:
        self.distance = distance
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))  # the way to the dock
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        angle, self.steps = self.np_random.uniform(0, 2 * np.pi), 0
        self.way = self.distance * np.array([np.cos(angle), np.sin(angle)])
        return self.way.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.way -= action
        self.steps += 1
        is_docked = bool(np.hypot(*self.way) < 1)
        return self.way.astype(np.float32), float(is_docked), is_docked, self.steps >= 40, {}


class Curriculum(ppo.Callback):
    level = 0

    def on_start(self, run: ppo.Run) -> None:
        run.envs.set_attr("distance", LEVELS[self.level])

    def on_rollout(self, run: ppo.Run, rollout: ppo.Rollout) -> None:
        run.log("distance", LEVELS[self.level])
        if rollout.episode_returns and np.mean(rollout.episode_returns) > 0.8:
            self.level = min(self.level + 1, len(LEVELS) - 1)
            run.envs.set_attr("distance", LEVELS[self.level])

    def state_dict(self) -> dict[str, int]:
        return {"level": self.level}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.level = state["level"]


TASK: dict[str, Any] = {
    "env": Dock,
    "steps": 30_720,
    "rollout_length": 128,
    "gamma": 0.95,
    "auto_defaults": False,  # so that the change is the only one
    "eval_every": 5_120,
    "eval_env_kwargs": {"distance": 24.0},
}
CHANGE: dict[str, Any] = {"callback": Curriculum}

if __name__ == "__main__":
    ppo.train(**TASK, **CHANGE)
