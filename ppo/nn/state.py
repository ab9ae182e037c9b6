"""All of a module that a checkpoint keeps, as arrays and plain data.

Beside the `state_dict`, that is which weights are frozen, which modules are in eval mode, and the
plain attributes of a user's modules, such as a temperature.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from ppo.errors import InputError
from ppo.interfaces import State
from ppo.redaction import is_secret, redacted
from ppo.utils.nested import Nested
from ppo.utils.plain import pack

TENSOR = "torch.Tensor"
# Those of every module, and those that a checkpoint keeps in other ways.
NOT_THE_USERS = {*vars(nn.Module()), "trained_steps", "provenance", "predict", "reset"}
UNSAVABLE = object()


def freeze(value: object) -> Nested:
    """A copy that later changes leave alone. Raises TypeError for an object."""
    if isinstance(value, torch.Tensor):
        # numpy lacks some of torch's dtypes. A wider one holds their values exactly.
        wide = value.float() if value.dtype == torch.bfloat16 else value
        return {TENSOR: wide.numpy(force=True).copy(), "dtype": str(value.dtype)}
    if isinstance(value, Mapping):
        return {freeze(key): freeze(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(freeze, value))
    pack(value, "", {})
    return value.copy() if isinstance(value, np.ndarray) else value


def thaw(value: Nested) -> Nested:
    if isinstance(value, dict) and TENSOR in value:
        return torch.tensor(value[TENSOR], dtype=getattr(torch, value["dtype"].split(".")[-1]))
    if isinstance(value, dict):
        return {key: thaw(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(thaw, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def switches_of(policy: nn.Module) -> dict[str, bool]:
    weights = {f"{name}.requires_grad": p.requires_grad for name, p in policy.named_parameters()}
    return weights | {f"{name}.training": m.training for name, m in policy.named_modules()}


def set_switches(policy: nn.Module, switches: Mapping[str, bool]) -> None:
    """Those that aren't named stay as they are."""
    for name, parameter in policy.named_parameters():
        parameter.requires_grad_(switches.get(f"{name}.requires_grad", parameter.requires_grad))
    for name, module in policy.named_modules():
        module.training = switches.get(f"{name}.training", module.training)


class Attributes:
    """Tells which of them have changed since the policy was made, so that a file can keep those."""

    def __init__(self, policy: nn.Module) -> None:
        self._first = {path: _frozen(value) for path, value in _attributes(policy).items()}

    def changed(self, policy: nn.Module) -> State:
        now = {path: _frozen(value) for path, value in _attributes(policy).items()}
        return {
            path: redacted(value)
            for path, value in now.items()
            if value is not UNSAVABLE and not _is_same(value, self._first.get(path, UNSAVABLE))
        }

    @contextlib.contextmanager
    def refusing_objects(self, policy: nn.Module) -> Iterator[None]:
        """For callbacks: what they put in place of an attribute must fit in a checkpoint."""
        before = _attributes(policy)
        yield
        for path, value in _attributes(policy).items():
            is_replaced = path in self._first and value is not before.get(path)
            if is_replaced and not isinstance(value, Tensor) and _frozen(value) is UNSAVABLE:
                raise InputError(
                    f"a callback set run.policy.{path} to a {type(value).__name__}, which can't be "
                    "saved, so the loaded policy would act otherwise.\nSet numbers, text, tensors, "
                    "arrays or modules, and let the policy's own code do the rest."
                )


def set_attributes(policy: nn.Module, attributes: State) -> None:
    """A file may be a stranger's, so it sets only what `changed` could have given."""
    present, modules = _attributes(policy), dict(_users_modules(policy))
    for path, saved in attributes.items():
        value, old = thaw(saved), present.get(path)
        if isinstance(value, Tensor) and isinstance(old, Tensor):
            value = value.to(old.device)
        prefix = max((p for p in modules if path.startswith(p)), key=len, default=None)
        names = path.removeprefix(prefix or "").split(".")
        if prefix is not None and (path in present or _is_new(modules[prefix], names)):
            _set(modules[prefix], names, value)


def _is_new(module: nn.Module, names: list[str]) -> bool:
    return len(names) == 1 and not hasattr(module, names[0])


def _set(owner: object, names: list[str], value: object) -> None:
    """Records are copied, since one may be frozen, or shared as a default argument."""
    if len(names) > 1:
        _set(record := copy.copy(getattr(owner, names[0])), names[1:], value)
        value = record
    object.__setattr__(owner, names[0], value)


def _users_modules(policy: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in policy.named_modules():
        if not type(module).__module__.startswith("ppo."):
            yield f"{name}." if name else "", module


def _attributes(policy: nn.Module) -> State:
    found: State = {}
    for prefix, module in _users_modules(policy):
        is_torchs = type(module).__module__.startswith("torch.")
        for name, value in vars(module).items():
            if name not in NOT_THE_USERS and not (is_torchs and name.startswith("_")):
                found |= _fields(prefix + name, value)
    return found


def _fields(path: str, value: object) -> State:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        inner = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    elif isinstance(value, SimpleNamespace):
        inner = vars(value)
    else:
        return {} if is_secret(path, value) else {path: value}
    return {k: v for name, one in inner.items() for k, v in _fields(f"{path}.{name}", one).items()}


def _frozen(value: object) -> object:
    if isinstance(value, Tensor) and value.requires_grad:  # a weight, or a result kept for a loss
        return UNSAVABLE
    try:
        return freeze(value)
    except (TypeError, RuntimeError):
        return UNSAVABLE


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return type(first) is type(second) and np.array_equal(np.asarray(first), np.asarray(second))
