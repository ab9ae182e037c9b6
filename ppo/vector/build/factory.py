"""Everything needed to make one environment, in a form that can travel to a worker."""

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ppo.errors import InputError, missing_package, suggest
from ppo.interfaces import EnvSource, UserCode
from ppo.utils.importing import PLACEHOLDER, absolute_name, accepts, split_name
from ppo.vector.adapter import Adapter, has_many_agents
from ppo.vector.build.arguments import own_data
from ppo.vector.build.atari import is_atari, make_atari, with_ranges
from ppo.vector.build.old_gym import OldGymEnv, is_modern
from ppo.vector.build.registry import find_env, find_wrapper
from ppo.vector.build.simulators import is_simulator


@dataclass(frozen=True)
class EnvFactory:
    source: EnvSource  # or a list, with one for each copy
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[UserCode] = ()
    max_episode_steps: int | None = None
    shared: frozenset[str] = frozenset()  # the arguments that no copy gets its own of
    with_state: bool = False  # whether many agents' observations get the environment's `state()`

    def for_copy(self, i: int) -> "EnvFactory":
        return replace(self, source=self.source[i]) if is_list(self.source) else self

    def portable(self) -> "EnvFactory":
        """The same factory, checked, and independent of this process's registry."""
        found = (
            list(map(_portable, self.source)) if is_list(self.source) else _portable(self.source)
        )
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
        shared = {name: self.kwargs[name] for name in self.shared}
        return own_data({k: v for k, v in self.kwargs.items() if k not in shared}) | shared

    def build(self) -> gym.Env:
        source = find_env(self.source)
        try:
            env = self._from_spec(source) if isinstance(source, EnvSpec) else self._call(source)
        except TypeError as error:
            _explain_arguments(error, source, self.kwargs)
            raise
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            extra = re.search(r"gymnasium\[[\w-]+\]", str(error))
            if extra is None:
                raise
            raise missing_package(getattr(source, "id", "the environment"), extra[0]) from None
        if has_many_agents(env):
            from ppo.vector.agents.game import Game, wrapped

            env = wrapped(env, map(find_wrapper, self.wrappers))
            return Game(env, self.max_episode_steps, self.with_state)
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

    def _call(self, creator: Callable[..., object]) -> gym.Env:
        if has_many_agents(env := creator(**self.arguments())):
            return cast(gym.Env, env)  # which it becomes once it has its wrappers
        env = _modernize(env)
        if self.max_episode_steps:
            env = gym.wrappers.TimeLimit(env, self.max_episode_steps)
        return env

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

    def holds(self, env: gym.Env) -> bool:
        """Whether the source is a function that keeps `env`, and so would give it to every copy."""
        function = None if is_list(self.source) else find_env(self.source)
        if not inspect.isfunction(function):
            return False
        with contextlib.suppress(ValueError):  # a closure's variable may be unset
            variables = inspect.getclosurevars(function)
            held = [*variables.nonlocals.values(), *variables.globals.values()]
            held += function.__defaults__ or ()
            return any(layer is value for layer in layers(env) for value in held)
        return False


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
    found = find_env(source)
    # A worker imports a file itself, since the classes in it may not pickle by reference.
    return absolute_name(source) if isinstance(source, str) and split_name(source)[0] else found


def _creator(source: EnvSource) -> UserCode:
    creator = source.entry_point if isinstance(source, EnvSpec) else source
    return load_env_creator(creator) if isinstance(creator, str) else creator


def _modernize(env: UserCode) -> gym.Env:
    if not isinstance(env, gym.Env | gym.vector.VectorEnv) and is_simulator(env):
        raise InputError(
            "the factory made a simulator of many copies, where one copy is due.\n"
            "Give it a parameter `num_envs`, and set that with --num-envs alone."
        )
    if isinstance(env, gym.vector.VectorEnv):
        raise InputError(
            "the factory made a vector environment, where one copy is due.\n"
            "In Python, pass the vector environment itself: ppo.train(make_envs())."
        )
    for name in ("reset", "step", "observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise InputError(f"got {env!r:.60} as the environment, which has no {name}.")
    return env if is_modern(env) else OldGymEnv(env)


def _explain_arguments(error: TypeError, source: EnvSource, kwargs: Mapping[str, object]) -> None:
    """Raise a plain error if the environment's arguments don't fit its signature."""
    given = {**getattr(source, "kwargs", {}), **kwargs}
    signature = inspect.signature(_creator(source))
    unknown = [key for key in kwargs if f"argument {key!r}" in str(error)]
    try:
        signature.bind(**given)
    except TypeError as mismatch:
        nearest = suggest(unknown[0], signature.parameters) if unknown else ""
        raise InputError(
            f"the environment's arguments don't fit: {mismatch}.{nearest}\n"
            f"It takes {', '.join(signature.parameters) or 'none'}; set them with --env-kwargs."
        ) from None
