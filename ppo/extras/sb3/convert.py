"""`from_sb3`, and a zip in place of a checkpoint."""

from pathlib import Path
from typing import Literal

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError, describe, notice
from ppo.extras.sb3.files import (
    Model,
    Statistics,
    find_statistics,
    read_model,
    read_statistics,
    refusal,
)
from ppo.extras.sb3.network import build, is_picture
from ppo.interfaces import EnvSource, PathLike, State
from ppo.nn.actor_critic import ActorCritic
from ppo.nn.provenance import check_spaces
from ppo.spaces.tree import plain_space
from ppo.storage.checkpoint import describe_policy
from ppo.utils.files import expand_path
from ppo.utils.importing import name_of
from ppo.vector.making.simulators import is_made
from ppo.vector.parallel import parallelEnv


def from_sb3(
    zip_path: PathLike, env: EnvSource, normalizer: PathLike | Literal[False] | None = None
) -> ActorCritic:
    """The policy in a zip of Stable-Baselines3's PPO. It takes `env`'s observations as they are.

    `normalizer` is the file of its `VecNormalize`. If it trained with one and none is named, that
    is looked for near the zip; False does without. No code in either file is run.
    """
    if not isinstance(normalizer, str | Path | None) and normalizer is not False:
        raise InputError(f"normalizer is a file from VecNormalize.save(), not {normalizer!r:.60}.")
    path = expand_path(zip_path)
    model = read_model(path if path.is_file() or path.suffix == ".zip" else Path(f"{path}.zip"))
    observations, actions = _spaces_of(env)
    seen = model.observation_space
    check_spaces((_laid_out_as(observations, seen), model.action_space), (observations, actions))
    policy = _convert(model, observations, normalizer)
    if isinstance(env, str):  # so that its file can be evaluated with no environment named
        settings: State = {"env": name_of(env), "env_kwargs": {}, "max_episode_steps": None}
        policy.provenance.run_settings = settings
    return policy


def read_zip(path: Path) -> State:
    """A checkpoint's content, where no environment is at hand to say how its images lie."""
    model = read_model(path)
    return describe_policy(_convert(model, _as_usual(model.observation_space), None))


def _convert(
    model: Model, observations: spaces.Space, normalizer: PathLike | Literal[False] | None
) -> ActorCritic:
    if normalizer is None and model.was_normalized:
        normalizer = find_statistics(model.path)
    statistics = read_statistics(expand_path(normalizer)) if normalizer else Statistics({})
    try:
        policy = build(model, observations, statistics)
    except InputError:
        raise
    except (LookupError, RuntimeError, ValueError) as error:
        cause = " ".join(describe(error).split())
        raise refusal(model.path, f"its weights don't fit its spaces ({cause:.200})") from None
    policy.predictor.reseed(None)
    return policy


def _spaces_of(env: EnvSource) -> tuple[spaces.Space, spaces.Space]:
    if is_made(env):  # only a vector environment of Gymnasium's has single spaces
        prefix = "single_" * hasattr(env, "single_action_space")
        found = getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space")
    else:
        with parallelEnv(env, 1, workers=0) as envs:
            found = envs.observation_space, envs.action_space
    return plain_space(found[0], "observation"), plain_space(found[1], "action")


def _laid_out_as(wanted: spaces.Space, seen: spaces.Space) -> spaces.Space:
    """The model's space, with the environment's order of keys and of an image's axes."""
    if isinstance(seen, spaces.Dict) and isinstance(wanted, spaces.Dict):
        keys = wanted.keys() if set(wanted.keys()) == set(seen.keys()) else ()
        return spaces.Dict([(k, _laid_out_as(wanted[k], seen[k])) for k in keys]) if keys else seen
    return _channels_last(seen) if is_picture(seen) and seen.shape != wanted.shape else seen


def _as_usual(seen: spaces.Space) -> spaces.Space:
    """Gray and color images mostly have their channels last, and stacks of frames first."""
    if isinstance(seen, spaces.Dict):
        return spaces.Dict([(key, _as_usual(part)) for key, part in seen.items()])
    if not is_picture(seen):
        return seen
    usual = _channels_last(seen) if (seen.shape or (0,))[0] in (1, 3) else seen
    notice(f"note: its images are taken to be {usual.shape}. ppo.from_sb3 asks the environment.")
    return usual


def _channels_last(picture: spaces.Space) -> spaces.Box:
    channels, *sides = picture.shape or ()
    return spaces.Box(0, 255, (*sides, channels), np.uint8)
