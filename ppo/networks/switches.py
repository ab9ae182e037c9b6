"""What a `state_dict` leaves out: which weights are frozen, and which modules in eval mode."""

from collections.abc import Mapping

from torch import nn


def switches_of(policy: nn.Module) -> dict[str, bool]:
    weights = {f"{name}.requires_grad": p.requires_grad for name, p in policy.named_parameters()}
    return weights | {f"{name}.training": m.training for name, m in policy.named_modules()}


def set_switches(policy: nn.Module, switches: Mapping[str, bool]) -> None:
    """Those that aren't named stay as they are."""
    for name, parameter in policy.named_parameters():
        parameter.requires_grad_(switches.get(f"{name}.requires_grad", parameter.requires_grad))
    for name, module in policy.named_modules():
        module.training = switches.get(f"{name}.training", module.training)
