"""Gym's interface before 0.26: `seed()`, a bare observation from `reset()`, four step values."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from ppo.errors import InputError
from ppo.interfaces import Action, Info, Observation, UserCode
from ppo.spaces.tree import plain_space
from ppo.utils.importing import accepts
from ppo.vector.adapter import Adapter

Step = tuple[Observation, Any, Any, Any, Any]  # the reward, the flags and the info are unchecked


def is_modern(env: UserCode) -> bool:
    """Whether an environment, or its class, can take Gymnasium's wrappers as it is."""
    kind = env if isinstance(env, type) else type(env)
    return issubclass(kind, gym.Env) and all(accepts(env.reset, k) for k in ("seed", "options"))


def own_space(space: UserCode, name: str) -> gym.Space:
    """An `observation_space` or `action_space` in Gymnasium's classes."""
    if isinstance(space, gym.Space):
        return space
    return plain_space(space, name, [] if name == "observation_space" else None)


def five_values(result: object) -> Step:
    """What `step()` returned, in today's form."""
    if not isinstance(result, (tuple, list)) or len(result) not in (4, 5):
        raise InputError(
            f"{result!r:.60} from step(), not (observation, reward, terminated, truncated, info)"
        )
    if len(result) == 5:
        return tuple(result)
    obs, reward, done, info = result
    cut = bool(done and info and info.get("TimeLimit.truncated"))
    return obs, reward, done and not cut, cut, info


def two_values(result: Observation, space: gym.Space) -> tuple[Observation, Info]:
    """What `reset()` returned, in today's form. `space` tells an info from half an observation."""
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None):
        is_bare = result[1] and _has_form(result, space) and not _has_form(result[0], space)
        if not is_bare:
            return result
    return result, {}


def _has_form(value: object, space: gym.Space) -> bool:
    """Whether `value` is nested as `space` is."""
    parts = getattr(space, "spaces", None)  # not by class, since it may be old Gym's
    if isinstance(parts, Mapping):
        return isinstance(value, Mapping) and all(
            key in value and _has_form(value[key], part) for key, part in parts.items()
        )
    if isinstance(parts, tuple | list):
        if not isinstance(value, tuple | list) or len(value) != len(parts):
            return False
        return all(map(_has_form, value, parts))
    is_sequence = hasattr(space, "feature_space")  # whose batch of elements may be a dict
    return is_sequence or not isinstance(value, Mapping)


class OldGymEnv(Adapter):
    """Gives any object with `reset` and `step` Gymnasium's interface."""

    def __init__(self, env: UserCode) -> None:
        super().__init__(env)
        for name in ("observation_space", "action_space"):
            setattr(self, name, own_space(getattr(env, name), name))

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observation, Info]:
        given = {"seed": seed, "options": options}
        passed = {k: v for k, v in given.items() if v is not None and accepts(self.env.reset, k)}
        if seed is not None and "seed" not in passed:
            if hasattr(self.env, "seed"):
                self.env.seed(seed)
            elif isinstance(self.env, gym.Env):
                gym.Env.reset(self.env, seed=seed)
        return two_values(self.env.reset(**passed), self.observation_space)

    def step(self, action: Action) -> Step:
        return five_values(self.env.step(action))

    def render(self) -> Any:
        if accepts(self.env.render, "mode"):
            return self.env.render(mode="rgb_array")
        return self.env.render()
