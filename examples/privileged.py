"""A critic that sees what the actor can't (Pinto et al., 2017).

The craft senses only the bearing of its home. That is enough to act on, but the return depends
mostly on the distance, so a critic that lacks it leaves the advantages full of noise. The simulator
knows the distance, and `critic_only` gives it to the critic alone.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import ppo

Observation = dict[str, np.ndarray]


class Homing(gym.Env):
    """Fly home from up to 100 away. Each step costs the distance that is left, for 20 steps."""

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            bearing=spaces.Box(-1, 1, (2,)), distance=spaces.Box(0, np.inf, (1,))
        )
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.way, self.steps = self.np_random.uniform(-100, 100, 2), 0
        self.first_distance = np.hypot(*self.way)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self.way -= action
        self.steps += 1
        distance = np.hypot(*self.way)
        info = {"gained": self.first_distance - distance}
        return self._observe(), -distance, False, self.steps >= 20, info

    def _observe(self) -> Observation:
        distance = np.hypot(*self.way)
        return {
            "bearing": np.array(self.way / distance, np.float32),
            "distance": np.array([distance], np.float32),
        }


TASK: dict[str, Any] = {
    "env": Homing,
    "steps": 15_360,
    "rollout_length": 64,
    "gamma": 0.9,
    "separate_critic": True,
    "auto_defaults": False,  # so that the change is the only one
}
CHANGE: dict[str, Any] = {"critic_only": ["distance"]}

if __name__ == "__main__":
    run = ppo.train(**TASK, **CHANGE)
    print("With home to the east, it flies", run.policy.predict({"bearing": [1.0, 0.0]}))
