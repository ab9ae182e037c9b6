"""An `ActorCritic`'s weights in the layout that the kernels take.

They are copied in and out. As views of one buffer they would come apart on `deepcopy` or `.to()`.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ppo.accel.numba.kernels.table import KINDS, LINEAR, PICK, PICKS, SILU
from ppo.config.constants import FEATURE_CLIP
from ppo.engines.muon import is_matrix
from ppo.nn.actor_critic import ActorCritic

# The sources of a layer that no other feeds: all features, or those that the actor sees.
FEATURES, ACTOR_FEATURES = -1, -2


class Layer(NamedTuple):
    linear: nn.Linear
    source: int  # the index of the layer that feeds it
    kind: int = LINEAR
    norm: nn.LayerNorm | None = None

    @property
    def parameters(self) -> list[torch.Tensor]:
        norm = [self.norm.weight, self.norm.bias] if self.norm else []
        return [self.linear.weight, self.linear.bias, *norm]


def layers_of(policy: ActorCritic) -> list[Layer]:
    layers: list[Layer] = []
    tops: list[int] = []
    for trunk in policy.trunks:
        source = ACTOR_FEATURES if policy.provenance.critic_only and not tops else FEATURES
        for linear, norm in itertools.zip_longest(trunk.layers, trunk.norms or ()):
            layers.append(Layer(linear, source, KINDS[trunk.activation], norm))
            source = len(layers) - 1
        tops.append(source)
    return [*layers, Layer(policy.actor, tops[0]), Layer(policy.critic, tops[-1])]


def actor_columns(policy: ActorCritic) -> list[int]:
    """The features that the actor sees, or none if that is all of them."""
    if not (unseen := policy.provenance.critic_only):
        return []
    return np.flatnonzero(~policy.observation_layout.features_of(unseen)).tolist()


def _table(policy: ActorCritic, layers: list[Layer]) -> np.ndarray:
    features = policy.observation_layout.num_features
    picks = actor_columns(policy)
    rows = [[0, features, len(picks), 0, features, PICK, False, *picks]] if picks else []
    blocks = {FEATURES: 0, ACTOR_FEATURES: features}
    offset, writes = 0, features + len(picks)
    for index, layer in enumerate(layers):
        outputs, inputs = layer.linear.weight.shape
        is_normed, blocks[index] = layer.norm is not None, writes
        rows.append([offset, inputs, outputs, blocks[layer.source], writes, layer.kind, is_normed])
        offset += sum(parameter.numel() for parameter in layer.parameters)
        writes += 3 * outputs + 1 if is_normed or layer.kind == SILU else outputs
    return np.array([row + [0] * (PICKS + len(picks) - len(row)) for row in rows], np.int64)


class FlatNetwork:
    def __init__(self, policy: ActorCritic) -> None:
        self.policy, layers = policy, layers_of(policy)
        self.parameters = [p for layer in layers for p in layer.parameters] + [policy.head.log_std]
        self._shapes = [tuple(parameter.shape)[::-1] for parameter in self.parameters]
        self.size = sum(map(math.prod, self._shapes))
        self.layers = _table(policy, layers)
        actions = policy.action_layout
        self.columns = np.array([actions.choices, actions.offset, actions.scale], np.float32)

    def views(self, flat: np.ndarray) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        """Each parameter, with its part of `flat` in the parameter's own shape."""
        offset = 0
        for parameter, shape in zip(self.parameters, self._shapes, strict=True):
            size = math.prod(shape)
            yield parameter, flat[offset : offset + size].reshape(shape).T
            offset += size

    def matrices(self) -> list[tuple[int, ...]]:
        """The (offset, rows, columns) of each weight matrix."""
        offsets = itertools.accumulate(map(math.prod, self._shapes), initial=0)
        parts = zip(self.parameters, offsets, self._shapes, strict=False)
        return [(offset, *shape) for parameter, offset, shape in parts if is_matrix(parameter)]

    def read(self) -> np.ndarray:
        flat = np.empty(self.size, np.float32)
        for parameter, view in self.views(flat):
            view[...] = parameter.numpy(force=True)
        return flat

    def write(self, flat: np.ndarray) -> None:
        for parameter, view in self.views(flat):
            parameter.numpy(force=True)[...] = view

    def norms(self) -> np.ndarray:
        """(shift, scale, limit) of each feature, and then of the value."""
        inputs = self.policy.inputs
        pairs = inputs.vector, self.policy.value_normalizer
        norms = np.concatenate([[n.shift.numpy(), n.scale.numpy()] for n in pairs], axis=1)
        limits = np.full(norms.shape[1], FEATURE_CLIP, np.float32)
        if inputs.raw_paths:
            limits[:-1][inputs.layout.features_of(inputs.raw_paths)] = np.inf
        return np.vstack([norms, limits])
