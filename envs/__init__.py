"""Example environments to copy from. `parallelEnv` is here too, for notebooks that expect it."""

from envs.reach import Reach
from ppo import parallelEnv

__all__ = ["Reach", "parallelEnv"]
