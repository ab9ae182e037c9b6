"""Decide a run's settings: defaults, preset, file and flags, or those it resumes with."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from gymnasium.vector import VectorEnv

from ppo.config.files import method_defaults, preset_for, read_settings, record
from ppo.config.settings import (
    ARCHITECTURE,
    DEFAULTS,
    PLANNER,
    SETTINGS,
    WORLD_SETTINGS,
    Config,
    flag,
    parse_settings,
)
from ppo.errors import InputError
from ppo.interfaces import Settings, State
from ppo.storage.archive import read_archive
from ppo.storage.locations import CHECKPOINT, CONFIG, LAST, find_checkpoint
from ppo.storage.trust import named_code
from ppo.utils.importing import PLACEHOLDER, split_name
from ppo.vector.parallel import parallelEnv

# What a run is. Any other setting may change when it resumes.
MODEL_SHAPE = "model_based", "offline", "members", "model_hidden"
BEGINNING = "seed", "initial_std", "init_from", "pretrain"
FIXED = (*ARCHITECTURE, *MODEL_SHAPE, *BEGINNING, "env", "backend")
# What a run did whose checkpoint doesn't say, where that isn't the default.
UNRECORDED = {"noise_correlation": 0.0}
# A change in these makes the episodes in progress meaningless.
RESHAPES_EPISODES = "num_envs", "env_kwargs", "wrapper", "max_episode_steps"


class RefusedChangeError(InputError):
    """A run can't resume with the settings given."""


@dataclass
class RunSpec:
    config: Config
    # The checkpoint that the run resumes from, or that --init-from names.
    resumed: State | None = None
    initial: State | None = None
    changes: list[str] = field(default_factory=list)
    keeps_episodes: bool = True


def new_run_spec(given: Settings, use_preset: bool) -> RunSpec:
    initial = None
    if given.get("init_from"):
        path = find_checkpoint(given["init_from"])
        initial = read_archive(path, CHECKPOINT)
        given = _inherit(given, initial) | {"init_from": str(path.resolve())}
    for name in ("pretrain", "offline"):
        if given.get(name):
            given = given | {name: str(Path(given[name]).expanduser().resolve())}
    if given.get("steps") == 0 and not given.get("pretrain"):
        raise InputError("steps must be at least 1, unless there is --pretrain.")
    env, method = given.get("env"), Config(**given).method
    _refuse_unused(given, method)
    if env is None and method != "offline":
        raise InputError("name an environment, as in --env CartPole-v1 or --env file.py:MyEnv.")
    preset = method_defaults(method) if method else preset_for(env) if use_preset else {}
    settings = preset | given
    if isinstance(env, parallelEnv | VectorEnv):
        if given.get("num_envs", env.num_envs) != env.num_envs:
            raise InputError(f"num_envs is {given['num_envs']}, but env has {env.num_envs} copies.")
        settings["num_envs"] = env.num_envs
    if settings.get("seed") is None:
        settings["seed"] = secrets.randbelow(2**31)
    return RunSpec(Config(**settings), initial=initial)


def resumed_run_spec(folder: Path, given: Settings) -> RunSpec:
    """The folder's config.toml, which its owner may have edited, and then `given`."""
    written = read_settings(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    if not (folder / LAST).is_file():  # stopped before its first save
        return new_run_spec(written | given, use_preset=False)
    saved = read_archive(folder / LAST, CHECKPOINT)
    if "training" not in saved:
        raise InputError(f"{folder / LAST} holds a policy alone. Start from it with --init-from.")
    before = record(Config(**parse_settings(UNRECORDED | saved["config"])))
    settings = written | given
    _require_named_again(before, settings, named_code(before))
    config = Config(**parse_settings(before) | settings)
    after, steps = record(config), saved["training"]["steps"]
    changed = [name for name in before if repr(before[name]) != repr(after[name])]
    for name in changed:
        if name in FIXED and not _may_be_same(name, before[name], after[name]):
            raise RefusedChangeError(
                f"{flag(name)} can't change when a run resumes: it is {before[name]}, not "
                f"{after[name]}.\nLeave it out, or start a new run with --init-from {folder}."
            )
    if bool(before["planner"]) != bool(after["planner"]):
        raise RefusedChangeError("a run can't change between planning and PPO when it resumes.")
    if "steps" in changed and config.steps < steps:
        raise RefusedChangeError(f"--steps is the total, and this run has already taken {steps:,}.")
    changes = [f"at step {steps}: {name} {before[name]} -> {after[name]}" for name in changed]
    keeps_episodes = not any(name in RESHAPES_EPISODES for name in changed)
    return RunSpec(config, resumed=saved, changes=changes, keeps_episodes=keeps_episodes)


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
    shape = {name: getattr(DEFAULTS, name) for name in ARCHITECTURE}
    shape |= parse_settings(initial["architecture"])
    _require_named_again(shape, given, named_code(shape))
    for name in ARCHITECTURE:
        if not name.startswith("encoder") and given.get(name, shape[name]) != shape[name]:
            raise InputError(
                f"{flag(name)} is {given[name]}, but the policy of --init-from has {shape[name]}."
            )
    trained = initial["config"] or {}
    if given.get("env") is None and trained and not named_code(trained):
        shape |= parse_settings({k: trained[k] for k in ("env", "env_kwargs", "max_episode_steps")})
    return shape | {name: value for name, value in given.items() if value is not None}


def _require_named_again(saved: Settings, given: Settings, code: dict[str, str]) -> None:
    for name in code:
        if name not in given or (given[name] is None and saved[name]):
            raise InputError(
                f"the checkpoint's {name} is code, {code[name]!r}, which is imported only if you "
                f"name it: pass {flag(name)} again."
            )


def _may_be_same(name: str, before: str | None, after: str | None) -> bool:
    """Code may have moved to another file, or be an object that has no name to compare."""
    if name not in ("env", "encoder") or before is None or after is None:
        return False
    if before.startswith(PLACEHOLDER) or after.startswith(PLACEHOLDER):
        return True
    return split_name(before)[1] == split_name(after)[1]
