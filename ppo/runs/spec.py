"""Decide a new run's settings, from the defaults, its preset, a file and flags."""

import importlib.util
import secrets
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ppo.config.presets import method_defaults, preset_for
from ppo.config.resolve import NOISE_FLOORS, Task, learned_for, resolve, sizes_for
from ppo.config.settings import (
    ARCHITECTURE,
    DEFAULTS,
    NETWORK,
    PLANNER,
    POOL_SETTINGS,
    SETTINGS,
    WORLD_SETTINGS,
    Config,
    flag,
    parse_settings,
)
from ppo.config.stored import over, require_secrets
from ppo.errors import InputError, missing_package, notice
from ppo.interfaces import PathLike, Settings, State
from ppo.runs.devices import device_for
from ppo.storage.checkpoint_file import read_checkpoint
from ppo.storage.locations import find_checkpoint
from ppo.storage.trust import named_code
from ppo.utils.files import expand_path
from ppo.utils.importing import PLACEHOLDER
from ppo.utils.process_group import ProcessGroup
from ppo.vector.making.maker import Maker
from ppo.vector.parallel import parallelEnv

# Settings that mean nothing without one of some others.
NEEDS = {
    "policy_kwargs": ["policy"],
    "learner_kwargs": ["learner"],
    "teacher_coef": ["teacher"],
    "patience": ["eval_every", "self_play"],
    "eval_every": ["eval_episodes"],
    "eval_env": ["eval_episodes"],
    "eval_env_kwargs": ["eval_episodes"],
    **{name: ["self_play"] for name in POOL_SETTINGS},
}
UNSET = None, 0  # and not whatever is false, as a module of no layers is
# Those that may be Python objects, beside the environment and the encoder, which check their own.
OBJECTS = (
    *("policy", "learner", "callback", "eval_env", "lr", "clip", "entropy_coef", "teacher_coef"),
    *("policy_kwargs", "learner_kwargs", "encoder_kwargs", "eval_env_kwargs"),
)
# A change in these makes the episodes in progress meaningless.
RESHAPES_EPISODES = "num_envs", "env_kwargs", "wrapper", "max_episode_steps"
ITS_ENVIRONMENT = "env", "env_kwargs", "max_episode_steps", "ignore_unsupported_keys"


class Request(NamedTuple):
    """What the caller of `train` asked for. Only `given` has settings of the run."""

    given: Settings
    out: PathLike | None = None
    resume: PathLike | bool = False
    use_preset: bool = True
    pause_at: int | None = None
    quiet: bool = False


@dataclass
class RunSpec:
    """What a run starts from."""

    chosen: Settings
    # The checkpoint that the run resumes from, or that --init-from names.
    resumed: State | None = None
    initial: State | None = None
    changes: list[str] = field(default_factory=list)
    changed: frozenset[str] = frozenset()  # the settings behind `changes`

    def __post_init__(self) -> None:
        self.config = Config(**self.chosen)  # enough to make the environments

    def settle(self, envs: parallelEnv, ranks: ProcessGroup) -> None:
        """Decide what had to wait for the environments."""
        if envs.n != self.config.num_envs:
            self._take_count(envs.n)
        info, copies = envs.stepper.env_info, envs.num_envs if envs.is_whole else 0
        kind = envs.stepper.on_tensors, info.privileged_keys, copies, envs.stepper.can_cut
        self._task = Task(info.observations, info.actions, *kind)
        config = resolve(self.chosen, self._task)
        self.config = replace(config, device=device_for(config, envs, ranks))

    def settle_noise(self, own_std: float) -> Config:
        """The default floors under the noise had to wait for a user's policy to be made."""
        config = resolve(self.chosen, self._task._replace(own_std=own_std))
        self.config = replace(self.config, **{name: config[name] for name in NOISE_FLOORS})
        return self.config

    def _take_count(self, copies: int) -> None:
        """Of environments that came with their own number of copies."""
        asked = self.config.num_envs
        if "num_envs" in (self.changed if self.resumed else self.chosen):
            mismatch = (
                f"num_envs is {asked}, but env has {copies} cop{'ies' if copies > 1 else 'y'}"
            )
            if not self.config.method:  # or it may be the preset's number
                raise InputError(
                    f"{mismatch}.\nLeave it out, or pass a function that makes one copy, or one "
                    "that takes `num_envs`."
                )
            notice(f"note: {mismatch}, which the run goes by.")
        if self.resumed:
            steps = self.resumed["training"]["steps"]
            self.changes.append(f"at step {steps}: num_envs {asked} -> {copies}")
            self.changed |= {"num_envs"}
        self.choose(num_envs=copies)

    @property
    def keeps_episodes(self) -> bool:
        return self.changed.isdisjoint(RESHAPES_EPISODES)

    def all_changes(self) -> list[str]:
        return (self.resumed["training"]["changes"] if self.resumed else []) + self.changes

    def choose(self, **settings: Any) -> Config:
        self.chosen = self.chosen | settings
        self.config = Config(**self.chosen)
        return self.config


def new_run_spec(given: Settings, use_preset: bool) -> RunSpec:
    initial = None
    if given.get("init_from"):
        path = find_checkpoint(given["init_from"])
        initial = read_checkpoint(path)
        given = _inherit(given, initial) | {"init_from": str(path.resolve())}
    for name in ("pretrain", "offline", "teacher"):
        if isinstance(given.get(name), str) and given[name]:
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
    constant = {"lr_schedule": "constant"} if callable(given.get("lr")) else {}
    settings: Settings = _from_signature(given) | preset | constant | given
    if method and settings.get("device") == "auto":
        settings["device"] = "cpu"  # learned models are small
    if settings.get("seed") is None:
        settings["seed"] = secrets.randbelow(2**31)
    check_settings(Config(**settings))
    return RunSpec(settings, initial=initial)


def check_settings(config: Config) -> None:
    """Refuse a setting that would do nothing, or that stands for an object which is gone."""
    require_secrets(config)
    for name, needs in NEEDS.items():
        if config[name] != DEFAULTS[name] and all(config[one] in UNSET for one in needs):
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
    if config.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise missing_package("--tensorboard", "tensorboard")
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


def _from_signature(given: Settings) -> Settings:
    """The arguments of a function that takes a count, and the steps that a study's trials share."""
    if (maker := Maker.of(given.get("env"), given.get("env_kwargs"))) is None or not maker.count:
        return {}
    defaults = maker.defaults()
    sizes = sizes_for((defaults | given).get("num_envs", 1), given.get("rollout_length"))
    return defaults | ({"steps": sizes["steps"]} if sizes else {})


def _refuse_unused(given: Settings, method: str | None) -> None:
    for name in WORLD_SETTINGS:
        if given.get(name, getattr(DEFAULTS, name)) == getattr(DEFAULTS, name):
            continue
        if SETTINGS[name]["group"] == PLANNER and method != "plan":
            raise InputError(f"{flag(name)} is for the command `plan`.")
        if not method:
            raise InputError(f"{flag(name)} needs a learned model: --model-based or --offline.")


def _inherit(given: Settings, initial: State) -> Settings:
    """--init-from brings the network's shape and horizon, and its environment if none is named."""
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
    shape |= parse_settings({k: trained[k] for k in ("max_elements", "max_edges") if k in trained})
    if given.get("env") is None and trained and not named_code(trained | {"policy": None}):
        shape |= parse_settings({k: trained[k] for k in ITS_ENVIRONMENT if k in trained})
    given = {name: value for name, value in given.items() if value is not None or name not in shape}
    return over(shape | learned_for(trained), given)
