"""Everything needed to make one environment, in a form that can travel to a worker."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ppo.errors import InputError, describe, missing_package, notice
from ppo.interfaces import EnvSource, UserCode
from ppo.redaction import remember_secrets
from ppo.spaces.padded import Limits
from ppo.utils.importing import PLACEHOLDER, absolute_name, accepts, split_name
from ppo.utils.nested import Nested
from ppo.vector.adapter import Adapter, has_many_agents
from ppo.vector.making.atari import is_atari, make_atari, with_ranges
from ppo.vector.making.old_gym import OldGymEnv, is_modern
from ppo.vector.making.registry import check_arguments, find_env, find_wrapper
from ppo.vector.making.simulators import is_whole, missing_part

# An argument that is larger is taken for a data set, of which a copy each might not fit in memory.
MAX_ITEMS, MAX_BYTES = 10_000, 2**20


@dataclass(frozen=True)
class EnvFactory:
    source: EnvSource  # or a list, with one for each copy
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[UserCode] = ()
    max_episode_steps: int | None = None
    shared: frozenset[str] = frozenset()  # the arguments that no copy gets its own of
    with_state: bool = False  # whether many agents' observations get the environment's `state()`
    limits: Limits | None = None  # to which a Sequence or Graph is padded
    is_lent: bool = False  # whether `source` gives an object that is its owner's to close
    may_be_whole: bool = False  # whether it is yet to be seen that `source` makes single copies
    ready: list[gym.Env] = field(default_factory=list)  # copies that are built, for this process

    def for_copy(self, i: int) -> "EnvFactory":
        return replace(self, source=self.source[i]) if is_list(self.source) else self

    def portable(self) -> "EnvFactory":
        """The same factory, checked, and independent of this process's registry."""
        remember_secrets(self.kwargs)
        found = _portable(self.source)
        for wrapper in self.wrappers:
            find_wrapper(wrapper)
        if PLACEHOLDER in repr(self.kwargs):
            raise InputError(
                f"this run's env_kwargs held Python objects, which are not saved: {self.kwargs}.\n"
                "Pass them again as `env_kwargs`."
            )
        return replace(self, source=found)

    def arguments(self) -> dict[str, Any]:
        """`kwargs`, for one copy to keep and change."""
        remember_secrets(self.kwargs)  # here too, since a worker's errors may quote one
        shared = {name: self.kwargs[name] for name in self.shared}
        return own_data({k: v for k, v in self.kwargs.items() if k not in shared}) | shared

    def build(self) -> gym.Env:
        """One copy."""
        if self.ready:
            return self.ready.pop()
        if is_whole(env := self.make()):
            close(env)
            raise InputError(
                f"the function made a {type(env).__name__} of many copies, where one is due.\n"
                "That is stepped in this process: pass the function alone, with no --workers, "
                "--step-timeout or --max-restarts, and set its copies with --num-envs alone."
            )
        return self.finish(env, isinstance(find_env(self.source), EnvSpec))

    def make(self) -> UserCode:
        """Whatever the source makes."""
        source = find_env(self.source)
        try:
            if isinstance(source, EnvSpec):
                return self._from_spec(source)
            return source(**self.arguments())
        except TypeError:
            given = {**getattr(source, "kwargs", {}), **self.kwargs}
            check_arguments(_creator(source), given, "environment")
            raise
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            extra = re.search(r"gymnasium\[[\w-]+\]", str(error))
            if extra is None:
                raise
            raise missing_package(getattr(source, "id", "the environment"), extra[0]) from None

    def finish(self, env: UserCode, is_limited: bool = False) -> gym.Env:
        """A copy that `make` gave, with Gymnasium's interface, the time limit and the wrappers."""
        if has_many_agents(env):
            from ppo.vector.agents.game import Game, wrapped

            env = wrapped(env, map(find_wrapper, self.wrappers))
            env = Game(env, self.max_episode_steps, self.with_state, self.limits)
            return _LeftOpen(env) if self.is_lent else env
        env = _LeftOpen(_modernize(env)) if self.is_lent else _modernize(env)
        if self.max_episode_steps and not is_limited:
            env = gym.wrappers.TimeLimit(env, self.max_episode_steps)
        for wrapper in self.wrappers:
            env = find_wrapper(wrapper)(env)
        return env

    def _from_spec(self, spec: EnvSpec) -> gym.Env:
        kwargs = with_ranges(spec, self.arguments())
        if is_atari(spec) and kwargs.get("obs_type") != "ram":
            return make_atari(spec, kwargs, self.max_episode_steps)
        creator = _creator(spec)
        if isinstance(creator, type) and not is_modern(creator):
            spec = replace(spec, entry_point=lambda **kwargs: _modernize(creator(**kwargs)))
        # The checker would warn about the loose habits that are handled when stepping, and the
        # wrapper that enforces a first reset would only cost time.
        spec = replace(spec, order_enforce=False)
        return gym.make(spec, self.max_episode_steps, disable_env_checker=True, **kwargs)

    def render_modes(self) -> Sequence[str] | None:
        """The modes that the environment declares, or None if it takes no `render_mode`."""
        try:
            creator = _creator(find_env(self.for_copy(0).source))
        except (gym.error.DependencyNotInstalled, ImportError):
            return ()  # building it will say what to install
        if not accepts(creator, "render_mode"):
            return None
        metadata = getattr(creator, "metadata", None)
        return metadata.get("render_modes", ()) if isinstance(metadata, dict) else ()


class _LeftOpen(gym.Wrapper):
    def close(self) -> None:
        pass


def close(env: object) -> None:
    """A failure here, as of a simulator that has already died, is no reason to lose a result."""
    try:
        if hasattr(env, "close"):
            env.close()
    except Exception as error:
        notice(f"warning: closing an environment raised {describe(error)}")


def is_list(source: EnvSource) -> bool:
    """Whether `source` names an environment for each copy."""
    return isinstance(source, list | tuple)


def layers(env: gym.Env) -> list[gym.Env]:
    """An environment's wrappers from the outside in, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper | Adapter) else [env]


def attribute_names(env: gym.Env) -> set[str]:
    return {name for layer in layers(env) for name in dir(layer)}


def time_limit(env: gym.Env) -> int | None:
    # Gymnasium shows a wrapper's limit only through a spec, which a user's class lacks.
    wrappers = [layer for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    return min((wrapper._max_episode_steps for wrapper in wrappers), default=None)  # noqa: SLF001


def _portable(source: EnvSource) -> EnvSource:
    if is_list(source):
        return list(map(_portable, source))
    found = find_env(source)
    # A worker imports a file itself, since the classes in it may not pickle by reference.
    return absolute_name(source) if isinstance(source, str) and split_name(source)[0] else found


def _creator(source: EnvSource) -> UserCode:
    creator = source.entry_point if isinstance(source, EnvSpec) else source
    return load_env_creator(creator) if isinstance(creator, str) else creator


def _modernize(env: UserCode) -> gym.Env:
    for name in ("reset", "step", "observation_space", "action_space"):
        if getattr(env, name, None) is None:
            lack = missing_part(env) if hasattr(env, "num_envs") else name
            raise InputError(f"got {env!r:.60} as the environment, which has no {lack}.")
    return env if is_modern(env) else OldGymEnv(env)


def own_data(value: Nested, copies: dict[int, Nested] | None = None) -> Nested:
    """A copy of nested containers and arrays. Other objects, such as a connection, stay shared."""
    copies = {} if copies is None else copies  # by id, for a value that occurs twice or in itself
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is np.ndarray:
        return copies.setdefault(id(value), value if value.nbytes > MAX_BYTES else value.copy("K"))
    if not isinstance(value, dict | list | set | tuple) or len(value) > MAX_ITEMS:
        return value
    if isinstance(value, tuple):
        items = [own_data(item, copies) for item in value]
        return tuple(items) if type(value) is tuple else value
    if type(value).__module__ not in ("builtins", "collections"):  # it may be more than data
        return value
    own: Nested = copies.setdefault(id(value), copy.copy(value))
    if not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            own[key] = own_data(item, copies)
    return own


def collectors(kwargs: Mapping[str, object]) -> frozenset[str]:
    """The arguments that are empty containers: the caller passes those to have them filled."""
    return frozenset(
        name for name, value in kwargs.items() if isinstance(value, list | dict | set) and not value
    )
