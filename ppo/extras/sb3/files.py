"""What a model's zip and a `VecNormalize` file say."""

import base64
import contextlib
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppo.config.constants import FEATURE_CLIP
from ppo.errors import InputError, describe, notice
from ppo.extras.sb3.pickles import Inert, as_array, as_dict, as_space, read_pickle
from ppo.interfaces import State
from ppo.nn.normalizers import Moments
from ppo.utils.nested import KeyPath

ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "SiLU": "silu"}
POLICIES, MASKABLE = "stable_baselines3.common.policies", "sb3_contrib.common.maskable.policies"
EXTRACTORS = "stable_baselines3.common.torch_layers"


class Model(NamedTuple):
    path: Path
    observation_space: spaces.Space  # as the network saw it, so with images' channels first
    action_space: spaces.Space
    weights: dict[str, Tensor]
    activation: str
    scales_images: bool
    was_normalized: bool  # whether it trained inside a VecNormalize
    is_maskable: bool
    steps: int


class Statistics(NamedTuple):
    """Of a `VecNormalize`. Its epsilon is part of each variance."""

    observations: dict[KeyPath, Moments]
    clip: float = FEATURE_CLIP  # of the standardized observations
    return_variance: float = 1.0


def refusal(path: Path, reason: str) -> InputError:
    return InputError(f"{path} can't be converted: {reason}.")


def read_model(path: Path) -> Model:
    with _reading(path, "a model of Stable-Baselines3"), zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))
        options = data.get("policy_kwargs") or {}
        _refuse_unknown_code(path, data, options)
        weights = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
        observations, actions = (
            as_space(read_pickle(base64.b64decode(data[name][":serialized:"])))
            for name in ("observation_space", "action_space")
        )
        return Model(
            path,
            observations,
            actions,
            {str(name): value.float() for name, value in weights.items()},
            _activation(path, options),
            bool(options.get("normalize_images", True)),
            data.get("_last_original_obs") is not None,
            data["policy_class"]["__module__"] == MASKABLE,
            int(data.get("num_timesteps", 0)),
        )


def read_statistics(path: Path) -> Statistics:
    with _reading(path, "a saved VecNormalize"):
        fields = read_pickle(path.read_bytes()).state
        epsilon, clip = (float(as_array(fields[name])) for name in ("epsilon", "clip_obs"))
        parts: dict[KeyPath, Inert] = {}
        if fields["norm_obs"]:
            found = fields["obs_rms"]
            is_keyed = isinstance(found, dict) or found.entries
            parts = {(k,): v for k, v in as_dict(found).items()} if is_keyed else {(): found}
        moments = {key: _moments(part.state, epsilon) for key, part in parts.items()}
        if not fields["norm_reward"]:
            return Statistics(moments, clip)
        return Statistics(moments, clip, float(_moments(fields["ret_rms"].state, epsilon).var[0]))


def find_statistics(model: Path) -> Path:
    """Beside the zip, as `CheckpointCallback` and the Hub have it, or a folder down, as RL Zoo."""
    twin = re.sub(r"(_\d+_steps)$", r"_vecnormalize\1", model.stem) + ".pkl"
    places = [model.parent.glob("*.pkl"), model.parent.glob("*/vecnormalize.pkl")]
    found = [file for place in places for file in place if "normalize" in file.name.lower()]
    found = [file for file in found if not re.search(r"_\d+_steps$", file.stem)]
    found = [model.with_name(twin)] if model.with_name(twin).is_file() else found
    if len(found) != 1:
        seen = f"{len(found)} files near it could hold" if found else "no file near it holds"
        raise InputError(
            f"{model} was trained inside a VecNormalize, and {seen} the statistics.\nSave them as "
            f"{model.with_name(twin)}, or name them: ppo.from_sb3(zip, env, normalizer=file). "
            "If it left the observations alone, normalizer=False will do."
        )
    notice(f"note: the statistics of {model.name} are taken from {found[0]}.")
    return found[0]


def _moments(fields: State, epsilon: float) -> Moments:
    mean, var = (as_array(fields[name]).astype(np.float64).ravel() for name in ("mean", "var"))
    return Moments(max(1, round(float(as_array(fields["count"])))), mean, var + epsilon)


def _refuse_unknown_code(path: Path, data: State, options: State) -> None:
    """A pickled entry has readable fields beside it, which name its classes."""
    module = data["policy_class"].get("__module__")
    if module not in (POLICIES, MASKABLE):
        raise refusal(path, f"its policy is from {module}, and not PPO's, MaskablePPO's or A2C's")
    if data.get("use_sde"):
        raise refusal(path, "it has use_sde, whose noise depends on the state")
    extractor = _class_name(options.get("features_extractor_class", f"{EXTRACTORS}."))
    if not extractor.startswith(f"{EXTRACTORS}."):
        raise refusal(path, f"its features_extractor_class, {extractor}, is code of its own")


def _activation(path: Path, options: State) -> str:
    name = _class_name(options.get("activation_fn", "torch.nn.Tanh"))
    if not name.startswith("torch.nn.") or name.rpartition(".")[2] not in ACTIVATIONS:
        raise refusal(path, f"its activation_fn is {name}, and not one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name.rpartition(".")[2]]


def _class_name(text: object) -> str:
    return str(text).removeprefix("<class '").removesuffix("'>")


@contextlib.contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}.") from None
    except Exception as error:  # a file of another kind fails in any way
        cause = describe(error).splitlines()[0].rstrip(".")
        raise InputError(f"{path} can't be read as {what}: {cause:.200}.") from None
