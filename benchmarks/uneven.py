"""Case U's environment: Pendulum, whose steps sleep 1 ms, but 50 ms one time in twenty."""

import time
from typing import Any

import gymnasium as gym


class Uneven(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1", disable_env_checker=True))

    def step(self, action: Any) -> Any:
        time.sleep(0.05 if self.np_random.random() < 0.05 else 0.001)
        return super().step(action)
