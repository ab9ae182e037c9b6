"""ALE's games: the usual preprocessing, and whether an environment lacks it."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from ppo.errors import InputError, missing_package

ATARI_FRAME_LIMIT = 108_000
ATARI_STEP_LIMIT = ATARI_FRAME_LIMIT // 4


def is_atari(spec: EnvSpec) -> bool:
    return spec.namespace == "ALE"


def with_ranges(spec: EnvSpec, arguments: dict[str, Any]) -> dict[str, Any]:
    """ALE takes a random `frameskip` only as a tuple, which JSON and TOML can't write."""
    if "ale_py" in str(spec.entry_point) and isinstance(arguments.get("frameskip"), list):
        return arguments | {"frameskip": tuple(arguments["frameskip"])}
    return arguments


def make_atari(spec: EnvSpec, arguments: Mapping[str, Any], limit: int | None) -> gym.Env:
    if not importlib.util.find_spec("cv2"):
        raise missing_package("Atari preprocessing", "opencv-python-headless")
    if arguments.get("sound_obs"):
        raise InputError(
            f"{spec.id} is preprocessed, which leaves no place for sound_obs.\n"
            "Pass a function that makes the environment with wrappers of your own."
        )
    # The wrapper reads the screen itself, so the game need not color every frame.
    kwargs = {"obs_type": "grayscale", **arguments}
    skip = kwargs.pop("frameskip", 4)
    # It also skips frames itself, to take the maximum of the last two, but only a fixed number.
    is_random = isinstance(skip, tuple)
    by_game, by_wrapper = (skip, 1) if is_random else (1, skip)
    env: Any = gym.make(spec, disable_env_checker=True, frameskip=by_game, **kwargs)
    # Its no-ops are the action 0, which some games and all continuous actions lack.
    has_noop = not kwargs.get("continuous") and env.unwrapped.get_action_meanings()[0] == "NOOP"
    env = gym.wrappers.AtariPreprocessing(env, noop_max=30 * has_noop, frame_skip=by_wrapper)
    env = gym.wrappers.FrameStackObservation(env, 4)
    fewest_frames = skip[0] if is_random else skip
    return gym.wrappers.TimeLimit(env, limit or ATARI_FRAME_LIMIT // fewest_frames)


def gives_raw_frames(env: gym.Env) -> bool:
    """Whether `env` is a game of ALE's whose observations are single screens, as they come."""
    game = env.unwrapped
    if not any(kind.__module__.startswith("ale_py.") for kind in type(game).__mro__):
        return False
    shape = game.observation_space.shape or ()
    return len(shape) > 1 and env.observation_space.shape == shape
