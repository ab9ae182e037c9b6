"""An `ActorCritic` that computes what a model of Stable-Baselines3 does."""

import re
from collections.abc import Iterable
from typing import NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.constants import FEATURE_CLIP
from ppo.extras.sb3.encoder import Extractor, Part
from ppo.extras.sb3.files import Model, Statistics, refusal
from ppo.interfaces import Settings
from ppo.nn.actor_critic import ActorCritic
from ppo.nn.batches import assign
from ppo.nn.normalizers import Moments, RunningStatistics
from ppo.nn.trunk import Trunk
from ppo.spaces.observations import Leaf, ObservationLayout
from ppo.utils.nested import KeyPath, walk
from ppo.vector.masks import mask_leaf

KNOWN_WEIGHTS = re.compile(
    r"log_std|(action_net|value_net|mlp_extractor\.(shared|policy|value)_net\.\d+"
    r"|(pi_|vf_)?features_extractor\.(extractors\..+\.)?(cnn\.[024]|linear\.0))\.(weight|bias)"
)
SIDES = {"pi": "policy", "vf": "value"}
NO_CLIP = 1e30  # in place of infinity, which is not JSON


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


def is_picture(space: spaces.Space) -> bool:
    """What that library calls an image: it puts its channels first, and divides it by 255."""
    is_bytes = isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8
    return is_bytes and bool((space.low == 0).all() and (space.high == 255).all())  # type: ignore[attr-defined]


def build(model: Model, observation_space: spaces.Space, statistics: Statistics) -> ActorCritic:
    """`observation_space` is the environment's: its keys and images' axes may be in any order."""
    layout = ObservationLayout(observation_space)
    _check(model, layout, statistics)
    policy = ActorCritic(layout.space, model.action_space, **_shape(model, layout, statistics))
    columns = _columns(model, layout)
    with torch.no_grad():
        heads = [_action_head(model, policy), _layer(model, "value_net")]
        for side, ours, head in zip(SIDES, (policy.actor, policy.critic), heads, strict=True):
            trunk = cast(Trunk, policy.trunks[0 if side == "pi" else -1])
            first, *rest = *_hidden(model, side), head
            _fill([*trunk.layers, ours], [Layer(first.weight[:, columns], first.bias), *rest])
            own = [m for m in trunk.encoder.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
            _fill(own, [one for leaf in layout.leaves for one in _cnn(model, side, leaf.path)])
    _set_statistics(policy, statistics)
    policy.trained_steps = model.steps
    policy.provenance.needs_mask = model.is_maskable
    if not model.is_maskable:  # a mask in the observation was an input like any other there
        policy.provenance.ignores_masks = mask_leaf(layout, policy.action_layout) is not None
    return policy


def _check(model: Model, layout: ObservationLayout, statistics: Statistics) -> None:
    if unknown := [name for name in model.weights if not KNOWN_WEIGHTS.fullmatch(name)]:
        raise refusal(model.path, f"it has weights that no stock policy has, such as {unknown[0]}")
    if isinstance(model.action_space, spaces.Box) and model.action_space.dtype.kind != "f":
        raise refusal(model.path, f"its actions are a Box of {model.action_space.dtype}")
    leaves = {leaf.path: leaf for leaf in layout.leaves}
    for path, moments in statistics.observations.items():
        if path not in leaves or leaves[path].size != len(moments.mean):
            raise refusal(model.path, "the VecNormalize was made for other observations")
        if leaves[path].is_image or is_picture(leaves[path].space):
            raise refusal(model.path, f"VecNormalize scales each pixel of {leaves[path].name}")


def _shape(model: Model, layout: ObservationLayout, statistics: Statistics) -> Settings:
    """The keywords of `ActorCritic`. Where the two sides share only a part, each gets a copy."""
    actor, critic = ([len(layer.bias) for layer in _hidden(model, side)] for side in SIDES)
    shape: Settings = {"hidden": actor, "activation": "tanh", "layer_norm": False, "seed": 0}
    shape |= {"separate_critic": False, "critic_hidden": None}
    if actor or critic:
        shape["activation"] = model.activation
    if not _is_one_trunk(model, layout):
        shape |= {"separate_critic": True} if actor == critic else {"critic_hidden": critic}
    boxes = [leaf.path for leaf in layout.leaves if isinstance(leaf.space, spaces.Box)]
    raw = [path for path in boxes if path not in statistics.observations]
    parts = [_part(model, leaf) for leaf in layout.leaves]
    if statistics.observations and statistics.clip == FEATURE_CLIP:
        shape["raw_observations"] = [path[0] for path in raw]
    else:
        shape["raw_observations"] = True
        for leaf, part in zip(layout.leaves, parts, strict=True):
            if leaf.path in statistics.observations:
                part["clip"] = min(statistics.clip, NO_CLIP)
    if layout.has_image or any(any(part.values()) for part in parts):
        shape |= {"encoder": Extractor, "encoder_kwargs": {"parts": parts}}
    return shape


def _is_one_trunk(model: Model, layout: ObservationLayout) -> bool:
    actor, critic = (
        [
            *(x for leaf in layout.leaves for x in _cnn(model, side, leaf.path)),
            *_hidden(model, side),
        ]
        for side in SIDES
    )
    return len(actor) == len(critic) and all(
        torch.equal(a.weight, b.weight) and torch.equal(a.bias, b.bias)
        for a, b in zip(actor, critic, strict=True)
    )


def _part(model: Model, leaf: Leaf) -> Settings:
    seen, layers = dict(walk(model.observation_space))[leaf.path], _cnn(model, "pi", leaf.path)
    return {
        "features": len(layers[-1].bias) if layers else 0,
        "transposed": seen.shape != leaf.shape,
        "scaled": model.scales_images and is_picture(seen),
    }


def _columns(model: Model, layout: ObservationLayout) -> list[int]:
    """Where each of our features is among the model's, whose keys may be in another order."""
    widths = {leaf.path: _part(model, leaf)["features"] or leaf.width for leaf in layout.leaves}
    ranges, first = {}, 0
    for path, _ in walk(model.observation_space):
        ranges[path], first = range(first, first + widths[path]), first + widths[path]
    return [column for leaf in layout.leaves for column in ranges[leaf.path]]


def _action_head(model: Model, policy: ActorCritic) -> Layer:
    """Also sets the noise. Numbers are in the environment's units there, and from -1 to 1 here."""
    weight, bias = _layer(model, "action_net")
    # A bit has a pair of logits here and in MaskablePPO, and one in PPO.
    if isinstance(model.action_space, spaces.MultiBinary) and not model.is_maskable:
        return Layer(*(torch.stack([0 * x, x], dim=1).flatten(0, 1) for x in (weight, bias)))
    if not isinstance(model.action_space, spaces.Box):
        return Layer(weight, bias)
    center, scale = policy.head.center, policy.head.scale
    policy.head.log_std.copy_(model.weights["log_std"] - scale.log())
    return Layer(weight / scale[:, None], (bias - center) / scale)


def _set_statistics(policy: ActorCritic, statistics: Statistics) -> None:
    layout = policy.observation_layout
    for leaf, columns in zip(layout.leaves, layout.columns, strict=True):
        if statistics.clip == FEATURE_CLIP and leaf.path in statistics.observations:
            _set_moments(policy.inputs.vector, statistics.observations[leaf.path], columns.start)
    for part in policy.modules():
        if isinstance(part, Part) and part.normalizer:
            _set_moments(part.normalizer, statistics.observations[part.leaf.path], 0)
    # As if from one return: the first rollout's scale takes over, and the values stay as they are.
    policy.value_normalizer.count.fill_(1)
    policy.value_normalizer.var.fill_(statistics.return_variance)
    policy.value_normalizer.scale.fill_(statistics.return_variance**0.5)


def _set_moments(normalizer: RunningStatistics, moments: Moments, column: int) -> None:
    rows, mean, var = moments
    buffers = normalizer.mean, normalizer.var, normalizer.shift, normalizer.scale
    for buffer, values in zip(buffers, (mean, var, mean, np.sqrt(var)), strict=True):
        assign(buffer[column : column + len(mean)], values)
    normalizer.count.fill_(rows)


def _hidden(model: Model, side: str) -> list[Layer]:
    """Before version 1.8, shared layers could come first."""
    nets = "mlp_extractor.shared_net", f"mlp_extractor.{SIDES[side]}_net"
    return [layer for net in nets for layer in _sequence(model, net)]


def _cnn(model: Model, side: str, path: KeyPath) -> list[Layer]:
    inner = "".join(f".extractors.{key}" for key in path)
    for extractor in (f"{side}_features_extractor{inner}", f"features_extractor{inner}"):
        if convolutions := _sequence(model, f"{extractor}.cnn"):
            return convolutions + _sequence(model, f"{extractor}.linear")
    return []


def _sequence(model: Model, name: str) -> list[Layer]:
    found = (re.fullmatch(rf"{re.escape(name)}\.(\d+)\.weight", key) for key in model.weights)
    return [_layer(model, f"{name}.{k}") for k in sorted(int(m[1]) for m in found if m)]


def _layer(model: Model, name: str) -> Layer:
    return Layer(model.weights[f"{name}.weight"], model.weights[f"{name}.bias"])


def _fill(modules: Iterable[nn.Module], layers: Iterable[Layer]) -> None:
    for module, layer in zip(modules, layers, strict=True):
        module.load_state_dict(layer._asdict())
