"""Pendulum with a key for its velocity, which a student or a policy with memory can do without."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class KeyedPendulum(gym.ObservationWrapper):
    def __init__(self, velocity: bool = True, render_mode: str | None = None) -> None:
        super().__init__(gym.make("Pendulum-v1", render_mode=render_mode))
        parts = {"angle": spaces.Box(-1, 1, (2,)), "velocity": spaces.Box(-8, 8, (1,))}
        self._keys = list(parts)[: 1 + velocity]
        self.observation_space = spaces.Dict({key: parts[key] for key in self._keys})

    def observation(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._keys, np.split(observation, [2]), strict=False))
