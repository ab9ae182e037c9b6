"""Tell a simulator on tensors, or a function that makes one, from any other environment."""

import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from ppo.errors import InputError, user_code
from ppo.interfaces import EnvSource, Settings, UserCode
from ppo.redaction import remember_secrets
from ppo.utils.importing import split_name
from ppo.utils.nested import walk
from ppo.vector.making.registry import check_arguments, find_env

PARTS = "num_envs", "single_observation_space", "single_action_space", "reset", "step"


def holder_of(env: object, name: str) -> object | None:
    """The outermost layer with an attribute. Gymnasium's wrappers don't pass them on."""
    while not hasattr(env, name):
        if not isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
            inner = getattr(env, "unwrapped", env)  # ManiSkill's is no subclass of a wrapper
            return inner if hasattr(inner, name) else None
        env = env.env
    return env


def attribute(env: object, name: str, default: object = None) -> Any:
    holder = holder_of(env, name)
    return default if holder is None else getattr(holder, name)


def is_simulator(env: EnvSource) -> bool:
    """Whether an object steps its copies as tensors, and can't do so through NumPy."""
    if isinstance(env, type) or _lacks(env):
        return False
    if isinstance(env, VectorEnv):
        is_on_gpu = str(attribute(env, "device")).startswith("cuda")
        if not (is_on_gpu or _holds_torch(env.unwrapped)) or _gives_arrays(env):
            return False
        is_maniskill = attribute(env, "ignore_terminations") is not None  # which takes arrays too
        return is_on_gpu or is_maniskill or not _takes_arrays(env)
    if isinstance(env, gym.Env):  # as Isaac Lab's are, and as is a single copy of ManiSkill's
        return attribute(env, "is_vector_env", False) or attribute(env, "num_envs") > 1
    return True


def has_tensors(values: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has made a tensor has imported it
    return bool(torch and any(isinstance(leaf, torch.Tensor) for _, leaf in walk(values)))


class Maker:
    """A function or class that takes `num_envs`, with the user's arguments for it."""

    def __init__(self, function: UserCode, kwargs: Mapping[str, object]) -> None:
        remember_secrets(kwargs)
        self._function, self._kwargs = function, dict(kwargs)
        self._parameters = inspect.signature(function).parameters

    @classmethod
    def of(cls, source: EnvSource, kwargs: Mapping[str, object] | None) -> "Maker | None":
        if isinstance(source, str | os.PathLike) and split_name(os.fspath(source))[0]:
            source = find_env(source)
        is_one_copy = isinstance(source, type) and issubclass(source, gym.Env)
        if not callable(source) or (is_one_copy and not hasattr(source, "is_vector_env")):
            return None
        try:
            maker = cls(source, kwargs or {})
        except (TypeError, ValueError):  # compiled code may have no signature
            return None
        return maker if maker.takes("num_envs") else None

    def takes(self, name: str) -> bool:
        """Whether it has such a parameter, and the user's arguments leave that open."""
        return name in self._parameters and name not in self._kwargs

    def needs(self, name: str) -> bool:
        return self.takes(name) and self._parameters[name].default is inspect.Parameter.empty

    def default(self, name: str) -> object:
        if self.takes(name) and not self.needs(name):
            return self._parameters[name].default
        return self._kwargs.get(name)

    def make(self, num_envs: int, **offered: object) -> EnvSource:
        """The simulator, or None from a function that turns out to make single copies."""
        kwargs: Settings = {k: v for k, v in offered.items() if v is not None and self.takes(k)}
        kwargs |= self._kwargs | {"num_envs": num_envs}
        check_arguments(self._function, kwargs, "simulator")
        with user_code("making the simulator"):
            made = self._function(**kwargs)
            if not self.needs("num_envs") and (_lacks(made) or _gives_arrays(made)):
                getattr(made, "close", lambda: None)()
                return None
        if name := _lacks(made):
            raise InputError(f"got {made!r:.60} as the simulator, which has no {name}.")
        if (copies := attribute(made, "num_envs")) != num_envs:
            raise InputError(f"num_envs is {num_envs}, but the simulator made {copies} copies.")
        return made


def _lacks(env: object) -> str | None:
    return next((name for name in PARTS if attribute(env, name) is None), None)


def _gives_arrays(env: object) -> bool:
    with user_code("the vector environment's reset()"):
        return isinstance(env, VectorEnv) and not has_tensors(env.reset(seed=None)[0])


def _holds_torch(env: object) -> bool:
    """Spares other vector environments a trial reset. One that is missed gets a note later."""
    kinds = [type(value) for value in vars(env).values()]
    return hasattr(env, "device") or any(kind.__module__ == "torch" for kind in kinds)


def _takes_arrays(env: VectorEnv) -> bool:
    """One that takes NumPy's actions too is a vector environment like any other: try a step."""
    try:
        env.step(batch_space(env.single_action_space, env.num_envs).sample())
    except Exception:
        return False
    return True
