"""Lift what an earlier release has stored to today's form. Nothing else knows of older formats."""

import math
import re
from typing import Any

from ppo.config.parsing import truth
from ppo.config.settings import parse_value
from ppo.errors import notice_once
from ppo.interfaces import Settings, State
from ppo.redaction import redacted_message
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.serial import decode_space
from ppo.vector.masks import mask_leaf

# Only a run's own record has all of these, and since version 3 it has the last too.
OF_A_RECORD = {"seed", "init_from", "pretrain", "step_timeout", "max_restarts", "eval_episodes"}
SINCE_VERSION_3 = "ignore_unsupported_keys"
AS_IT_RAN: Settings = {
    "auto_defaults": False, "ignore_unsupported_keys": True, "novelty_until_reward": 0.0,
}  # fmt: skip
# What `ActorCritic` took by default, whatever its spaces.
FIRST_SHAPE: Settings = {
    "activation": "tanh", "layer_norm": False, "separate_critic": False, "critic_hidden": None,
}  # fmt: skip
FIRST_MEMORY: Settings = {"memory_last": True}
UNMEASURED: Settings = {"gamma": 0.995, "gae_lambda": 0.95}  # under `auto_horizon`
ADDED_TO_TRAINING: State = {
    "changes": [], "other_ranks": [], "info_keys": [], "reward_range": [-math.inf, math.inf],
    "best_score": -math.inf, "best_by_wins": None, "task_digest": None, "stale_evaluations": 0,
}  # fmt: skip
# `ObservationNormalizer` and `Encoder` each held an inner module. Its name is also in the keys of
# Adam's state, of the frozen weights, and of any `state_dict` that was made of such a part.
INNER_MODULE = re.compile(
    r"(?<![^.])_inputs\.(?=(vector|images\.\d+)\.(count|mean|var|shift|scale)$)"
    r"|(?<=\.)_encoder\.(?=convs\.\d+\.\d+\.(weight|bias))"
)
MOVED = {
    "ppo.interop.sb3.encoder:Extractor": "ppo.extras.sb3.encoder:Extractor",
    "ppo.networks.actor_critic:ActorCritic": "ppo:ActorCritic",
    "ppo.algorithm.ppo:PPO": "ppo:PPO",
}


def lifted_settings(settings: Settings) -> Settings:
    """Those of a settings file, or of a checkpoint."""
    settings = _with_todays_paths(settings)
    if settings.keys() >= OF_A_RECORD and SINCE_VERSION_3 not in settings:
        settings = AS_IT_RAN | settings
    if settings.keys() >= OF_A_RECORD | {"auto_horizon"}:  # which went as Muon came
        settings = {"muon": False} | settings
    settings = _without_final_noise(_without_auto_horizon(settings))
    if settings.keys() >= OF_A_RECORD and settings.get("policy") in (None, "none"):
        settings = _with_its_memory(settings)
    if settings.keys() >= OF_A_RECORD and settings["ignore_unsupported_keys"]:
        # Before there was this setting, a Sequence or Graph was left out.
        return {"max_elements": 0} | settings
    return settings


def lifted_checkpoint(content: State) -> State:
    if content.get("format_version", 3) < 3:
        _lift_to_version_3(content)
    if content.get("config"):
        content["config"] = lifted_settings(content["config"])
    if "architecture" in content:
        content["architecture"] = _with_its_memory(content["architecture"])
        content["defaults"] = FIRST_MEMORY | content["defaults"]
    if training := content.get("training"):
        for rank in (training["envs"], *training["other_ranks"]):
            rank.get("own", {}).get("settings", {}).pop("auto_horizon", None)
    return content


def _without_auto_horizon(settings: Settings) -> Settings:
    """What it was to measure is left open: for the run's checkpoint, or else for the defaults."""
    kept = {name: value for name, value in settings.items() if name != "auto_horizon"}
    if not parse_value("auto_horizon", settings.get("auto_horizon", False), truth):
        return kept
    if not settings.keys() >= OF_A_RECORD:
        notice_once("note: auto_horizon is no longer a setting, and gamma is not measured.")
    return {name: value for name, value in kept.items() if (name, value) not in UNMEASURED.items()}


def _without_final_noise(settings: Settings) -> Settings:
    if settings.get("final_noise", 1) != 1:
        notice_once("note: final_noise is no longer a setting, and the noise does not fade.")
    return {name: value for name, value in settings.items() if name != "final_noise"}


def _with_its_memory(shape: Settings) -> Settings:
    return FIRST_MEMORY | shape if shape and shape.get("recurrent") is True else shape


def _lift_to_version_3(content: State) -> None:
    content |= _without_inner_modules(content)
    if content.get("config"):
        content["config"] = lifted_settings(content["config"])
    if "weights" in content:
        content |= _with_todays_paths({key: content.get(key) for key in ("architecture", "policy")})
        content["notes"] = _lifted_notes(content)
        content["defaults"] = dict(FIRST_SHAPE)
        if content["architecture"]:
            content["architecture"] = content["defaults"] | content["architecture"]
    if training := content.get("training"):
        training |= ADDED_TO_TRAINING | training
        training["changes"] = list(map(_without_secrets, training["changes"]))
        learner = training["envs"].get("own", {}).get("settings", {})
        if learner.get("auto_horizon") is False:  # the measured horizon was only there
            content["config"] |= {name: learner[name] for name in UNMEASURED if name in learner}


def _without_inner_modules(value: Any) -> Any:
    if isinstance(value, dict):
        keys = (INNER_MODULE.sub("", key) if isinstance(key, str) else key for key in value)
        return dict(zip(keys, map(_without_inner_modules, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return type(value)(map(_without_inner_modules, value))
    return value


def _with_todays_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_todays_paths(inner) for key, inner in value.items()}
    return MOVED.get(value, value) if isinstance(value, str) else value


def _lifted_notes(content: State) -> State:
    """Version 0.1 wrote none, and didn't take an observation's `action_mask` for a mask."""
    notes = content.get("notes", {"released_masks_only": True})
    spaces = (decode_space(content[name]) for name in ("observation_space", "action_space"))
    has_leaf = mask_leaf(ObservationLayout(next(spaces)), ActionLayout(next(spaces))) is not None
    is_blind = notes.get("released_masks_only", False) and not content["needs_mask"]
    is_observed = notes.get("mask_is_optional", False)
    return notes | {"ignores_masks": is_blind and has_leaf, "mask_is_observed": is_observed}


def _without_secrets(change: str) -> str:
    """Both sides of a changed setting were spelled out. Any kind of value may have been a key."""
    is_secret = redacted_message(change) != change
    return re.sub(r"(: \w+) .*", r"\1 changed", change, count=1) if is_secret else change
