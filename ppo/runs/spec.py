"""Decide a new run's settings, from the defaults, its preset, a file and flags."""

import importlib.util
import secrets
from dataclasses import dataclass, field, replace

from gymnasium.vector import VectorEnv

from ppo.config.files import method_defaults, preset_for
from ppo.config.settings import (
    ARCHITECTURE,
    DEFAULTS,
    NETWORK,
    PLANNER,
    SETTINGS,
    WORLD_SETTINGS,
    Config,
    flag,
    parse_settings,
)
from ppo.errors import InputError, missing_package, notice
from ppo.interfaces import Settings, State
from ppo.runs.auto_defaults import defaults_for, pending_settings
from ppo.runs.devices import device_for
from ppo.runs.simulators import simulator_defaults
from ppo.storage.archive import read_checkpoint
from ppo.storage.locations import find_checkpoint
from ppo.storage.trust import named_code
from ppo.utils.files import expand_path
from ppo.utils.importing import PLACEHOLDER
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

# Settings that mean nothing without one of some others.
NEEDS = {
    "policy_kwargs": ["policy"],
    "learner_kwargs": ["learner"],
    "patience": ["eval_every", "self_play"],
    "eval_every": ["eval_episodes"],
    "eval_env": ["eval_episodes"],
    "eval_env_kwargs": ["eval_episodes"],
}
# Those that may be Python objects, beside the environment and the encoder, which check their own.
OBJECTS = (
    *("policy", "learner", "callback", "eval_env", "lr", "clip", "entropy_coef"),
    *("policy_kwargs", "learner_kwargs", "encoder_kwargs", "eval_env_kwargs"),
)


@dataclass
class RunSpec:
    config: Config
    # The checkpoint that the run resumes from, or that --init-from names.
    resumed: State | None = None
    initial: State | None = None
    changes: list[str] = field(default_factory=list)
    keeps_episodes: bool = True
    changed: frozenset[str] = frozenset()  # the settings behind `changes`
    pending: frozenset[str] = frozenset()  # the settings that are left to the spaces

    def settle(self, envs: parallelEnv, ranks: ProcessGroup) -> None:
        """Decide what had to wait for the environments."""
        config = replace(self.config, **defaults_for(envs, self.pending))
        self.config = replace(config, device=device_for(config, envs, ranks))


def new_run_spec(given: Settings, use_preset: bool) -> RunSpec:
    initial = None
    if given.get("init_from"):
        path = find_checkpoint(given["init_from"])
        initial = read_checkpoint(path)
        given = _inherit(given, initial) | {"init_from": str(path.resolve())}
    for name in ("pretrain", "offline"):
        if given.get(name):
            given = given | {name: str(expand_path(given[name]).resolve())}
    if given.get("steps") == 0 and not given.get("pretrain"):
        raise InputError("steps must be at least 1, unless there is --pretrain.")
    env, method = given.get("env"), Config(**given).method
    _refuse_unused(given, method)
    if env is None and method != "offline":
        raise InputError("name an environment, as in --env CartPole-v1 or --env file.py:MyEnv.")
    preset = method_defaults(method) if method else preset_for(env) if use_preset else {}
    if given.get("policy"):  # a preset's network is the stock one
        preset = {name: v for name, v in preset.items() if SETTINGS[name]["group"] != NETWORK}
    derived = simulator_defaults(given)
    settings: Settings = (
        derived
        | preset
        | ({"lr_schedule": "constant"} if callable(given.get("lr")) else {})
        | given
    )
    copies = derived.get("num_envs")
    if isinstance(env, parallelEnv | VectorEnv | tuple):
        copies = len(env) if isinstance(env, tuple) else env.num_envs
    if copies and given.get("num_envs", copies) != copies:
        raise InputError(f"num_envs is {given['num_envs']}, but env has {copies} copies.")
    settings |= {"num_envs": copies} if copies else {}
    if method and settings.get("device") == "auto":
        settings["device"] = "cpu"  # learned models are small
    if settings.get("seed") is None:
        settings["seed"] = secrets.randbelow(2**31)
    check_settings(config := Config(**settings))
    return RunSpec(config, initial=initial, pending=pending_settings(settings))


def check_settings(config: Config) -> None:
    """Refuse a setting that would do nothing, or that stands for an object which is gone."""
    for name, needs in NEEDS.items():
        if getattr(config, name) and not any(getattr(config, other) for other in needs):
            raise InputError(f"{flag(name)} needs {' or '.join(map(flag, needs))}.")
    for name in OBJECTS:
        if PLACEHOLDER in repr(value := getattr(config, name)):
            shown = ", ".join(map(str, value)) if name == "callback" else value
            raise InputError(
                f"this run's {name} was an object in a Python program, {shown}, and is not saved.\n"
                f"Pass it again as `{name}`."
            )
    if config.track and importlib.util.find_spec(config.track) is None:
        raise missing_package(f"--track {config.track}", config.track)
    if callable(config.lr) and config.lr_schedule != "constant":
        raise InputError(
            f"lr is a function, and so can't also have the schedule {config.lr_schedule}."
        )


def require_named_again(saved: Settings, given: Settings, code: dict[str, str]) -> None:
    for name in code:
        if name not in given or (given[name] is None and saved[name]):
            raise InputError(
                f"the checkpoint's {name} is code, {code[name]!r}, which is imported only if you "
                f"name it: pass {flag(name)} again."
            )


def _refuse_unused(given: Settings, method: str | None) -> None:
    for name in WORLD_SETTINGS:
        if given.get(name, getattr(DEFAULTS, name)) == getattr(DEFAULTS, name):
            continue
        if SETTINGS[name]["group"] == PLANNER and method != "plan":
            raise InputError(f"{flag(name)} is for the command `plan`.")
        if not method:
            raise InputError(f"{flag(name)} needs a learned model: --model-based or --offline.")


def _inherit(given: Settings, initial: State) -> Settings:
    """--init-from brings the network's shape, and the environment's id if none is named."""
    if "architecture" not in initial:
        raise InputError("--init-from needs a trained network, and a planner has none.")
    trained, maker = initial["config"] or {}, initial.get("policy")
    shape = {name: getattr(DEFAULTS, name) for name in ARCHITECTURE}
    if maker and (maker["kwargs"] is not None or not initial["architecture"]):
        names = *ARCHITECTURE, "policy_kwargs"  # as its own run passed them to its class
        shape |= parse_settings({k: trained[k] for k in names if k in trained})
        shape["policy"] = maker["name"]
    elif not isinstance(given.get("policy", ""), str | type | None):
        shape = {}  # a module already made has its shape
    else:
        shape |= parse_settings(initial["architecture"])
        if maker and not given.get("policy"):
            notice(f"warning: {maker['name']} goes on as a plain ActorCritic, without --policy.")
    require_named_again(shape, given, named_code(shape))
    for name in shape.keys() & ARCHITECTURE:
        if not name.startswith("encoder") and given.get(name, shape[name]) != shape[name]:
            raise InputError(
                f"{flag(name)} is {given[name]}, but the policy of --init-from has {shape[name]}."
            )
    if given.get("env") is None and trained and not named_code(trained | {"policy": None}):
        shape |= parse_settings({k: trained[k] for k in ("env", "env_kwargs", "max_episode_steps")})
    return shape | {name: value for name, value in given.items() if value is not None}
