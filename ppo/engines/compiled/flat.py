"""An `ActorCritic`'s weights in the layout that the kernels take.

They are copied in and out. As views of one buffer they would come apart on `deepcopy` or `.to()`.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ppo.networks.actor_critic import ActorCritic
from ppo.networks.encoders import DefaultEncoder


def unsupported_reason(policy: Any) -> str | None:
    """Why the compiled engine can't run this policy, or None if it can."""
    methods = "act", "forward", "value_loss"
    if not isinstance(policy, ActorCritic) or any(
        getattr(getattr(policy, name), "__func__", None) is not getattr(ActorCritic, name)
        for name in methods
    ):
        return "it is a custom policy"
    if policy.memory_size:
        return "it has memory"
    if policy.observation_layout.has_image:
        return "it takes images"
    trunks: Any = policy.trunks
    if any(type(trunk.encoder) is not DefaultEncoder for trunk in trunks):
        return "it has a custom encoder"
    modules = list(policy.modules())
    parameters = [p for m in modules for p in m._parameters.values() if p is not None]
    if any(not p.is_cpu or p.dtype != torch.float32 for p in parameters):
        return "it is not in float32 on the CPU"
    linears = [linear for linear, _ in _linears(policy)]
    if (
        any(type(linear) is not nn.Linear for linear in linears)
        or len(parameters) != 2 * len(linears) + 1
        or any(m._forward_hooks or m._forward_pre_hooks for m in modules)
        or not all(p.requires_grad for p in parameters)
    ):
        return "its layers have been replaced, hooked or frozen"
    return None


def _linears(policy: Any) -> list[tuple[nn.Linear, int]]:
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
        self.parameters: list[Any] = []
        table: list[list[int]] = []
        offset, writes = 0, policy.observation_layout.num_features
        for linear, source in _linears(policy):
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

    def views(self, flat: np.ndarray) -> Iterator[tuple[nn.Parameter, np.ndarray]]:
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
