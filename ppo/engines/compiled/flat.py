"""An `ActorCritic`'s weights in the layout that the kernels take.

They are copied in and out. As views of one buffer they would come apart on `deepcopy` or `.to()`.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from ppo.networks.actor_critic import ActorCritic


def linear_layers(policy: ActorCritic) -> list[tuple[nn.Linear, int]]:
    """Each layer, and the index of the layer that feeds it: -1 for the features."""
    linears: list[tuple[nn.Linear, int]] = []
    tops = []
    for trunk in policy.trunks:
        source = -1
        for layer in trunk.layers:
            linears.append((layer, source))
            source = len(linears) - 1
        tops.append(source)
    return [*linears, (policy.actor, tops[0]), (policy.critic, tops[-1])]


class FlatNetwork:
    def __init__(self, policy: ActorCritic) -> None:
        self.policy = policy
        self.parameters: list[torch.Tensor] = []
        table: list[list[int]] = []
        offset, writes = 0, policy.observation_layout.num_features
        for linear, source in linear_layers(policy):
            reads = table[source][-1] if source >= 0 else 0
            table.append([offset, linear.in_features, linear.out_features, reads, writes])
            offset += (linear.in_features + 1) * linear.out_features
            writes += linear.out_features
            self.parameters += [linear.weight, linear.bias]
        self.parameters.append(policy.head.log_std)
        self._shapes = [tuple(parameter.shape)[::-1] for parameter in self.parameters]
        self.size = offset + policy.head.log_std.numel()
        self.layers = np.array(table, np.int64)
        actions = policy.action_layout
        self.columns = np.array([actions.choices, actions.offset, actions.scale], np.float32)

    def views(self, flat: np.ndarray) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        """Each parameter, with its part of `flat` in the parameter's own shape."""
        offset = 0
        for parameter, shape in zip(self.parameters, self._shapes, strict=True):
            size = math.prod(shape)
            yield parameter, flat[offset : offset + size].reshape(shape).T
            offset += size

    def read(self) -> np.ndarray:
        flat = np.empty(self.size, np.float32)
        for parameter, view in self.views(flat):
            view[...] = parameter.numpy(force=True)
        return flat

    def write(self, flat: np.ndarray) -> None:
        for parameter, view in self.views(flat):
            parameter.numpy(force=True)[...] = view

    def norms(self) -> np.ndarray:
        """(shift, scale) of each feature, and then of the value."""
        pairs = self.policy.inputs.vector, self.policy.value_normalizer
        return np.concatenate([[n.shift.numpy(), n.scale.numpy()] for n in pairs], axis=1)
