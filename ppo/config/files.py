"""Settings as the plain data that files, checkpoints and trackers hold."""

from collections.abc import Mapping

from ppo.config.literals import for_files, recorded
from ppo.config.parsing import Linear
from ppo.config.resolve import left_to_the_task
from ppo.config.settings import (
    ARCHITECTURE,
    DEFAULTS,
    LEARNING,
    MODEL,
    NETWORK,
    PLANNER,
    SELF_PLAY,
    SETTINGS,
    Config,
    is_recorded,
    settings_in,
)
from ppo.interfaces import Settings
from ppo.spaces.actions import ActionLayout
from ppo.utils.importing import PLACEHOLDER, name_of

SCHEDULES = "lr", "clip", "entropy_coef", "teacher_coef"
PLANNER_TAKES = "rollout_length", "device"  # of the settings for learning and for the network
FOR_CONTINUOUS_ACTIONS = "initial_std", "min_std", "free_std", "distribution"


def record(config: Config) -> Settings:
    """With names in place of Python objects. `for_files` takes the secrets out."""
    settings = dict(config)
    for name in ("env", "eval_env", "policy", "learner", "encoder", "reward"):
        settings[name] = settings[name] if settings[name] is None else name_of(settings[name])
    if not isinstance(teacher := config.teacher, str | None):
        settings["teacher"] = str(getattr(teacher, "dir", None) or name_of(teacher))
    for name in SCHEDULES:
        if callable(value := settings[name]):
            settings[name] = str(value) if isinstance(value, Linear) else f"{PLACEHOLDER}function>"
    settings["wrapper"] = [name_of(wrapper) for wrapper in config.wrapper]
    settings["callback"] = [name_of(one) for one in config.callback if is_recorded(one)]
    for name, value in settings.items():
        if isinstance(value, dict):
            settings[name] = recorded(value)
        elif isinstance(value, tuple):
            settings[name] = list(value)
    return settings


def record_chosen(chosen: Settings) -> Settings:
    """For a file that is written before the environments are made."""
    undecided = left_to_the_task(chosen)
    return {k: v for k, v in record(Config(**chosen)).items() if k not in undecided}


def shown(settings: Settings, actions: ActionLayout | None = None) -> Settings:
    """Those of a record that bear on its run, without secrets. TOML has "none" for its null."""
    plain, idle = record(DEFAULTS), idle_settings(settings, actions)
    names = [name for name in SETTINGS if name in settings]
    names = [name for name in names if name not in idle or settings[name] != plain[name]]
    return for_files({name: "none" if settings[name] is None else settings[name] for name in names})


def idle_settings(settings: Mapping[str, object], actions: ActionLayout | None) -> set[str]:
    """The settings whose defaults say nothing about this run."""
    planner, offline = settings.get("planner"), settings.get("offline")
    has_model = planner or offline or settings.get("model_based")
    rules = [
        (True, ["auto_defaults"]),
        (not has_model, settings_in(MODEL)),
        (not planner, settings_in(PLANNER)),
        (not settings.get("teacher"), ["teacher", "teacher_coef"]),
        (planner, {*settings_in(LEARNING), *settings_in(NETWORK)} - {*PLANNER_TAKES}),
        (planner or offline, ["model_updates"]),
        (not settings.get("self_play"), settings_in(SELF_PLAY)),
        (settings.get("policy"), [*ARCHITECTURE, "initial_std", "bfloat16"]),
        (not settings.get("recurrent"), ["memory_last"]),
        (settings.get("init_from"), ["initial_std"]),
        (actions and not actions.num_gaussian, FOR_CONTINUOUS_ACTIONS),
    ]
    return {name for holds, names in rules if holds for name in names}
