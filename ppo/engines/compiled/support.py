"""Whether the kernels compute exactly what a network would.

Each module must be recognized. Whatever isn't, however harmless, is left to the torch engine.
"""

import functools
import os

import torch
from torch import nn
from torch.nn.modules import module as torch_hooks

from ppo.engines.compiled.flat import ACTOR_FEATURES, FEATURES, layers_of
from ppo.engines.compiled.kernels.table import NORM_EPSILON
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.actor_view import ActorView
from ppo.networks.bounded import BoundedHead
from ppo.networks.distributions import ActionHead
from ppo.networks.encoders import DefaultEncoder
from ppo.networks.inputs import Inputs
from ppo.networks.normalizers import Normalizer, ValueNormalizer
from ppo.networks.trunk import Trunk
from ppo.utils.overrides import overridden

# The modules that each kind of module holds, by name.
PARTS: dict[type, dict[str, type]] = {
    ActorCritic: {
        "inputs": Inputs,
        "actor_view": ActorView,
        "trunks": nn.ModuleList,
        "actor": nn.Linear,
        "critic": nn.Linear,
        "head": ActionHead,
        "value_normalizer": ValueNormalizer,
    },
    Inputs: {"vector": Normalizer, "images": nn.ModuleList},
    Trunk: {"encoder": DefaultEncoder, "layers": nn.ModuleList, "norms": nn.ModuleList},
    DefaultEncoder: {"convs": nn.ModuleList},
}
ITEMS = {"trunks": Trunk, "layers": nn.Linear, "norms": nn.LayerNorm}
# The methods that the kernels stand in for.
METHODS = (
    *("__call__", "forward", "act", "value_loss", "loss"),
    *("choose", "score", "sample_numbers", "add_scores"),
)
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def unsupported_reason(policy: object) -> str | None:
    """Why the compiled engine can't run this policy, or None if it can."""
    if not isinstance(policy, ActorCritic):
        return "it is a custom policy"
    if policy.memory_size:
        return "it has memory"
    if policy.observation_layout.has_image:
        return "it takes images"
    if policy.provenance.architecture["encoder"]:
        return "it has a custom encoder"
    if isinstance(policy.head, BoundedHead):
        return f"its distribution is {policy.head.name}"
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):  # kernels can't run as Python
        return "NUMBA_DISABLE_JIT is set"
    # Torch has no public way to ask for hooks.
    if any(getattr(torch_hooks, f"_global{name}") for name in HOOKS):
        return "all modules have hooks"
    return (
        _unknown_module(policy, ActorCritic, "policy")
        or _unusual_trunks(policy)
        or _unusual_weights(policy)
    )


def _unknown_module(module: nn.Module, kind: type, path: str) -> str | None:
    if name := overridden(module, _methods(kind)):
        return f"{path}.{name} is overridden"
    if any(vars(module)[name] for name in HOOKS):
        return f"{path} has hooks"
    for name, child in module.named_children():
        due = PARTS.get(kind, {}).get(name)
        due = ITEMS.get(path.rpartition(".")[2]) if kind is nn.ModuleList else due
        if type(child) is not due:
            return f"{path}.{name} is a {type(child).__name__} of your own"
        if reason := _unknown_module(child, type(child), f"{path}.{name}"):
            return reason
    return None


@functools.cache
def _methods(kind: type) -> list[str]:
    return [name for name in METHODS if hasattr(kind, name)]


def _unusual_trunks(policy: ActorCritic) -> str | None:
    for trunk in policy.trunks:
        if trunk.activation != policy.provenance.architecture.get("activation", "tanh"):
            return "its activation was changed after it was made"
        usual = [((layer.out_features,), NORM_EPSILON) for layer in trunk.layers]
        if trunk.norms and [(norm.normalized_shape, norm.eps) for norm in trunk.norms] != usual:
            return "its LayerNorms are not the usual ones"
    return None


def _unusual_weights(policy: ActorCritic) -> str | None:
    layers, view = layers_of(policy), policy.actor_view
    weights = [p for layer in layers for p in layer.parameters] + [policy.head.log_std]
    widths = {index: layer.linear.out_features for index, layer in enumerate(layers)}
    widths[FEATURES] = policy.observation_layout.num_features
    widths[ACTOR_FEATURES] = len(view.columns) if view else 0
    if (
        set(map(id, weights)) != set(map(id, policy.parameters()))
        or len(set(map(id, weights))) < len(weights)
        or any(x.linear.weight.shape != (widths[k], widths[x.source]) for k, x in enumerate(layers))
        or policy.actor.out_features != policy.action_layout.num_outputs
        or policy.critic.out_features != 1
    ):
        return "its layers have other weights than usual"
    if any(not p.is_cpu or p.dtype != torch.float32 for p in weights):
        return "it is not in float32 on the CPU"
    if any(not p.requires_grad or p._backward_hooks for p in weights):  # noqa: SLF001
        return "some of its weights are frozen or hooked"
    return None
