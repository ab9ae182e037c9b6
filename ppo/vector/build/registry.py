"""Find what a user means by the name of an environment or a wrapper."""

import ast
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from ppo.errors import InputError, missing_package, suggest
from ppo.interfaces import EnvSource, UserCode
from ppo.utils.importing import PLACEHOLDER, import_object, import_place, split_name
from ppo.utils.names import game_name
from ppo.vector.build.game_ids import find_game, install_hint, require_package

# Packages that register their ids when imported: (prefixes of the ids, what to install).
SUITES = {
    "ale_py": (("ALE/",), "gymnasium[atari]"),
    "minigrid": (("MiniGrid-", "BabyAI-"), "minigrid"),
}


def find_env(name: EnvSource) -> EnvSpec | Callable[..., object]:
    """The registered spec, or the class or function, that `name` stands for."""
    if isinstance(name, os.PathLike):
        name = os.fspath(name)
    if isinstance(name, str):
        name = _find_named_env(name)
    if isinstance(name, EnvSpec) or callable(name):
        return name
    if hasattr(name, "step"):
        known = getattr(getattr(name, "spec", None), "id", None)
        example = f'lambda: gym.make("{known}")' if known else "lambda: MyEnv(size=5)"
        raise InputError(
            f"got a {type(name).__name__} object, but each copy needs its own environment.\n"
            f"Pass the class, its id or a function that makes one, such as {example}."
        )
    raise InputError(f"an environment is an id, a class or a function, not {name!r:.60}.")


def _find_named_env(name: str) -> object:
    _refuse_placeholder(name, "env")
    place, attribute = split_name(name)
    if not place and name.endswith(".py"):
        raise InputError(f"name the class in the file too, as in {name}:MyEnv.")
    if not place:
        return _registered(name) or find_game(name) or _find_spec(name)
    if game_name(name):
        require_package(name)
    module = import_place(place)
    if hasattr(module, attribute):
        return getattr(module, attribute)
    spec = _registered(attribute)
    if spec is None:
        nearest = suggest(attribute, [*vars(module), *gym.registry])
        raise InputError(f"{place} has no class, function or registered id {attribute!r}.{nearest}")
    return spec


def _find_spec(name: str) -> EnvSpec:
    # The suite that the name points to goes first, since importing the others takes time.
    for module in sorted(SUITES, key=lambda module: not name.startswith(SUITES[module][0])):
        prefixes, requirement = SUITES[module]
        if importlib.util.find_spec(module):
            importlib.import_module(module)
        elif name.startswith(prefixes):
            raise missing_package(name, requirement)
        if spec := _registered(name):
            return spec
    newest_first = {key.rpartition("-v")[0].lower(): key for key in gym.registry}
    renamed = newest_first.get(name.rpartition("-v")[0].lower())
    raise InputError(
        f"there is no environment {name!r}.{suggest(name, [renamed] if renamed else gym.registry)}"
        f"\nName your own as path/file.py:Class or module:Id.{install_hint(name)}"
    )


def _registered(name: str) -> EnvSpec | None:
    try:
        namespace, stem, version = parse_env_id(name)
    except gym.error.Error:
        return None
    if version is None and name not in gym.registry:
        name = get_env_id(namespace, stem, find_highest_version(namespace, stem))
    return gym.registry.get(name)


def find_wrapper(name: UserCode) -> Callable[[gym.Env], gym.Env]:
    """`Class`, `module.Class`, `module:Class` or `file.py:Class`, with arguments in brackets."""
    if callable(name):
        return name
    _refuse_placeholder(name, "wrapper")
    place, call = split_name(name)
    attribute, bracket, arguments = call.partition("(")
    if not place:
        place, _, attribute = attribute.rpartition(".")
    wrapper = import_object(f"{place or 'gymnasium.wrappers'}:{attribute.strip()}")
    args, kwargs = _literal_arguments(bracket + arguments or "()", name)
    return lambda env: wrapper(env, *args, **kwargs)


def _literal_arguments(brackets: str, name: str) -> tuple[list[object], dict[str, object]]:
    try:
        call: Any = ast.parse(f"f{brackets}", mode="eval").body
        args = [ast.literal_eval(value) for value in call.args]
        return args, {word.arg: ast.literal_eval(word.value) for word in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise InputError(
            f"the arguments in {name!r} must be plain values, as in FrameStackObservation(4)."
        ) from None


def _refuse_placeholder(name: str, keyword: str) -> None:
    if name.startswith(PLACEHOLDER):
        raise InputError(
            f"this run's {keyword} was an object in a Python program, {name}, and can't be "
            f"imported.\nPass it again as `{keyword}`."
        )
