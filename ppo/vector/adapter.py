"""What the environments share that give Gymnasium's interface to one that has another."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from ppo.interfaces import State, UserCode


class Adapter(gym.Env):
    agents: State | None = None  # where there are many: their `Roster`, as plain data
    left_out: Sequence[str] = ()  # of their observations

    def __init__(self, env: UserCode) -> None:
        self.env = env
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.env, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.env, name)

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        if force or hasattr(self.env, name):
            setattr(self.env, name, value)
        return hasattr(self.env, name)


def has_many_agents(env: object) -> bool:
    """PettingZoo's spaces are methods, which take an agent. This needs no import of it."""
    return callable(getattr(env, "action_space", None))
