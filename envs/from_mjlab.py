"""`ppo.envs.mjlab:make`, for commands that name it by this file."""

from ppo.envs.mjlab import make

__all__ = ["make"]
