"""`ppo.envs.playground:Playground`, for commands that name it by this file."""

from ppo.envs.playground import Playground

__all__ = ["Playground"]
