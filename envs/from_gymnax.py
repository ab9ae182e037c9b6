"""`ppo.envs.gymnax:Gymnax`, for commands that name it by this file."""

from ppo.envs.gymnax import Gymnax

__all__ = ["Gymnax"]
