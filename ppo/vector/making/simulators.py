"""What kind of environment an object is: one copy, or a whole of many, on arrays or on tensors."""

import sys
from numbers import Integral
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from ppo.errors import user_code
from ppo.interfaces import EnvSource
from ppo.utils.nested import walk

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


def is_made(source: EnvSource) -> bool:
    """Whether it is an environment itself, and not a way to make one."""
    return hasattr(source, "step") and not isinstance(source, type)


def missing_part(env: object) -> str | None:
    """The first of a simulator's parts that it lacks."""
    return next((name for name in PARTS if attribute(env, name) is None), None)


def is_whole(env: object, was_counted: bool = False) -> bool:
    """Whether an object steps many copies. `was_counted` says that it was asked for so many."""
    if isinstance(env, VectorEnv) or is_vec_env(env) or _is_game_on_tensors(env):
        return True
    if missing_part(env) or not _has_count(env):
        return False
    if was_counted or not isinstance(env, gym.Env):
        return True
    # Isaac Lab's are of Gymnasium's single class, and a single copy of ManiSkill's has all parts.
    return attribute(env, "is_vector_env", False) or attribute(env, "num_envs") > 1


def is_vec_env(env: object) -> bool:
    """Whether it has the interface of Stable-Baselines3's `VecEnv`."""
    is_gymnasiums = isinstance(env, VectorEnv | gym.Env)
    return not is_gymnasiums and hasattr(env, "step_wait") and hasattr(env, "num_envs")


def is_on_tensors(whole: EnvSource, was_counted: bool = False) -> bool:
    """Whether a whole is a simulator on tensors. To tell may take a reset and a step."""
    if _is_game_on_tensors(whole):
        return True
    if is_vec_env(whole) or missing_part(whole):
        return False
    if not isinstance(whole, VectorEnv):
        return _holds_torch(getattr(whole, "unwrapped", whole)) or _gives_tensors(whole)
    is_on_gpu = str(attribute(whole, "device")).startswith("cuda")
    if not (was_counted or is_on_gpu or _holds_torch(whole.unwrapped)) or not _gives_tensors(whole):
        return False
    is_maniskill = attribute(whole, "ignore_terminations") is not None  # which takes arrays too
    return was_counted or is_on_gpu or is_maniskill or not _takes_arrays(whole)


def has_tensors(values: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has made a tensor has imported it
    return bool(torch and any(isinstance(leaf, torch.Tensor) for _, leaf in walk(values)))


def _is_game_on_tensors(env: object) -> bool:
    """As Isaac Lab's `DirectMARLEnv`, whose spaces are by agent."""
    if isinstance(env, VectorEnv) or is_vec_env(env):  # which may have a game's attributes
        return False
    return _has_count(env) and attribute(env, "possible_agents") is not None


def _has_count(env: object) -> bool:
    return isinstance(attribute(env, "num_envs"), Integral)


def _gives_tensors(env: EnvSource) -> bool:
    with user_code("the vector environment's reset()"):
        result = env.reset(seed=None)
    return has_tensors(result[0] if isinstance(result, tuple) else result)


def _holds_torch(env: object) -> bool:
    """Spares most a trial reset. A vector environment that is missed gets a note later."""
    kinds = [type(value) for value in getattr(env, "__dict__", {}).values()]
    return hasattr(env, "device") or any(kind.__module__ == "torch" for kind in kinds)


def _takes_arrays(env: VectorEnv) -> bool:
    """One that takes NumPy's actions too is a vector environment like any other: try a step."""
    try:
        env.step(batch_space(env.single_action_space, env.num_envs).sample())
    except Exception:
        return False
    return True
