"""A policy's `state_dict` in a checkpoint."""

import contextlib
from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor, nn

from ppo.errors import InputError
from ppo.interfaces import State, UserCode
from ppo.nn.actor_critic import ActorCritic
from ppo.nn.batches import to_numpy
from ppo.nn.provenance import provenance_of
from ppo.nn.state import freeze, set_attributes, thaw

# The fields of `Provenance` that a checkpoint keeps as `notes`.
NOTES = "mask_is_observed", "ignores_masks", "wrappers", "copies_per_process", "agents"


def describe_weights(tensors: Mapping[str, Tensor]) -> State:
    return {name: to_numpy(value).copy() for name, value in tensors.items()}


def describe_state(policy: nn.Module, tensors: State | None) -> State:
    """`weights`, and only where there are any, `policy_state`, `attributes` and `attached`."""
    provenance = provenance_of(policy)
    state = provenance.attached | dict(tensors or policy.state_dict())
    weights = {
        k: v for k, v in state.items() if isinstance(v, Tensor) and v.dtype != torch.bfloat16
    }
    content = {"weights": describe_weights(weights)}
    if len(weights) < len(state):
        content["policy_state"] = frozen(
            {k: v for k, v in state.items() if k not in weights}, policy
        )
    if provenance.attributes and (changed := provenance.attributes.changed(policy)):
        content["attributes"] = changed
    if provenance.own_parts and (attached := set(map(_part, state)) - provenance.own_parts):
        return content | {"attached": sorted(attached)}
    return content


def frozen(state: object, owner: object) -> State:
    try:
        return freeze(state)
    except TypeError as error:
        raise InputError(
            f"{type(owner).__name__}.state_dict() may hold tensors, arrays and plain data: {error}."
        ) from None


def load_weights(policy: UserCode, content: State, given: Container[str] = ()) -> None:
    """Those of a module that was attached, and isn't there yet, wait in the policy's provenance.

    An attribute whose name is in `given` keeps its value.
    """
    saved = {name: torch.tensor(array) for name, array in content["weights"].items()}
    saved |= thaw(content.get("policy_state", {}))
    ours, provenance = policy.state_dict(), policy.provenance
    absent = attached_parts(policy, content) - set(map(_part, ours))
    provenance.attached = {key: saved.pop(key) for key in list(saved) if _part(key) in absent}
    if provenance.own_parts:  # a module that is attached for the first time keeps its weights
        known = provenance.own_parts | set(map(_part, saved))
        saved |= {key: value for key, value in ours.items() if _part(key) not in known}
    check_shapes(ours, saved)
    policy.load_state_dict(saved)
    attributes = content.get("attributes", {})
    set_attributes(policy, {k: v for k, v in attributes.items() if _part(k) not in given})
    policy.trained_steps = int(content["trained_steps"])
    provenance.needs_mask = bool(content["needs_mask"])
    notes = content["notes"]
    vars(provenance).update({name: notes[name] for name in NOTES if name in notes})


def attached_parts(policy: nn.Module, content: State) -> set[str]:
    was_stock = type(policy) is ActorCritic and content.get("policy", "unknown") is None
    return set(map(_part, content["weights"]) if was_stock else content.get("attached", ()))


@contextlib.contextmanager
def loading_on_attachment(policy: nn.Module) -> Iterator[None]:
    """A callback that attaches its module late still gets the saved weights, before it uses it."""
    waiting = provenance_of(policy).attached

    def load(parent: nn.Module, name: str, module: nn.Module) -> None:
        if parent is policy and (keys := [key for key in waiting if _part(key) == name]):
            module.load_state_dict({key.partition(".")[2]: waiting.pop(key) for key in keys})

    with nn.modules.module.register_module_module_registration_hook(load):
        yield


def check_shapes(ours: State, saved: State) -> None:
    here, there = ({k: tuple(getattr(v, "shape", ())) for k, v in s.items()} for s in (ours, saved))
    for name in sorted(here.keys() | there.keys()):
        if here.get(name) != there.get(name):
            raise InputError(
                f"the saved weights don't fit the network: {name} is "
                f"{there.get(name, 'missing')} in the file and {here.get(name, 'missing')} here."
            )


def _part(key: str) -> str:
    return key.partition(".")[0]
