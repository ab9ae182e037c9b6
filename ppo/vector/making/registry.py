"""Find what a user means by the name of an environment or a wrapper."""

import ast
import importlib
import importlib.util
import inspect
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from ppo.errors import InputError, missing_package, suggest
from ppo.interfaces import EnvSource, UserCode
from ppo.utils.importing import PLACEHOLDER, game_name, import_object, import_place, split_name

# Packages that register their ids when imported: (prefixes of the ids, what to install).
SUITES = {
    "ale_py": (("ALE/",), "gymnasium[atari]"),
    "minigrid": (("MiniGrid-", "BabyAI-"), "minigrid"),
}

GAME_NAME = re.compile(r"[a-z_]+(_v\d+)?")  # Gymnasium's ids have a hyphen before the version
GAME_PACKAGES = "pettingzoo", "mpe2"
GAME_EXTRAS = "atari", "butterfly", "classic", "sisl"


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
        return _registered(name) or _find_game(name) or _find_spec(name)
    if game_name(name):
        _require_package(name)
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
    raise InputError(
        f"there is no environment {name!r}.{suggest(name, gym.registry)}"
        f"\nName your own as path/file.py:Class or module:Id.{_install_hint(name)}"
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


def check_arguments(maker: UserCode, kwargs: Mapping[str, object], what: str) -> None:
    """Raise a plain error if the arguments don't fit the signature of an environment's maker."""
    signature = inspect.signature(maker)
    try:
        signature.bind(**kwargs)
    except TypeError as mismatch:
        unknown = [name for name in kwargs if name not in signature.parameters]
        nearest = suggest(unknown[0], signature.parameters) if unknown else ""
        raise InputError(
            f"the {what}'s arguments don't fit: {mismatch}.{nearest}\n"
            f"It takes {', '.join(signature.parameters) or 'none'}; set them with --env-kwargs."
        ) from None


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


def _find_game(name: str) -> Callable[..., object] | None:
    """For `tictactoe_v3`, `classic/tictactoe-v3` or `pettingzoo.classic.tictactoe_v3`."""
    wanted = name if GAME_NAME.fullmatch(name) else game_name(name)
    if not wanted or (wanted == name and not importlib.util.find_spec("pettingzoo")):
        return None
    _require_package(name)
    import pettingzoo

    if importlib.util.find_spec("mpe2"):
        importlib.import_module("mpe2")  # which registers its tasks
    specs = pettingzoo.aec_registry | pettingzoo.parallel_registry  # the latter, where it has both
    games = {game_name(key) or key.replace("-v", "_v"): spec for key, spec in specs.items()}
    if wanted in games:
        return partial(_make_game, games[wanted])
    # A name with no version may as well be a slip for one of Gymnasium's.
    alike = [game for game in games if "_v" in wanted or game.startswith(f"{wanted}_v")]
    if nearest := suggest(wanted, alike):
        raise InputError(f"there is no environment {name!r}.{nearest}")
    return None


def _install_hint(name: str) -> str:
    """For an unknown name that looks like one of PettingZoo's."""
    missing = [package for package in GAME_PACKAGES if not importlib.util.find_spec(package)]
    if not (missing and GAME_NAME.fullmatch(name) and "_v" in name):
        return ""
    return f"\nIf it is one of PettingZoo's: pip install {' '.join(missing)}"


def _make_game(spec: UserCode, /, **kwargs: object) -> object:
    try:
        return spec.make(**kwargs)
    except ModuleNotFoundError as error:  # each family has its packages in an extra
        if spec.namespace not in GAME_EXTRAS:
            raise
        raise missing_package(spec.id, f"pettingzoo[{spec.namespace}]") from error


def _require_package(name: str) -> None:
    package = "mpe2" if name.startswith("mpe") else "pettingzoo"
    if not importlib.util.find_spec(package):
        raise missing_package(name, package)
