"""Batches of nested observations and actions, as tensors."""

from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from ppo.interfaces import Action, Observation
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import Leaf, ObservationLayout
from ppo.utils.nested import KeyPath, Nested, nest

ArrayLike: TypeAlias = Tensor | np.ndarray
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def to_numpy(values: object) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def library_of(values: object) -> ModuleType:
    """torch or numpy, for arithmetic that is written alike in both."""
    return torch if isinstance(values, Tensor) else np


def placed_like(model: object, values: object) -> Nested:
    """`values` as an array, or as a tensor on the device of `model` if that is one."""
    if isinstance(model, Tensor):
        return torch.as_tensor(values, device=model.device).detach()
    return to_numpy(values)


def for_statistics(values: object) -> Nested:
    """An array, which is quicker on a CPU, unless that would take a transfer from a device."""
    return values.detach() if isinstance(values, Tensor) and not values.is_cpu else _on_host(values)


def _on_host(values: object) -> np.ndarray:
    is_bfloat16 = isinstance(values, Tensor) and values.dtype == torch.bfloat16  # NumPy has none
    return to_numpy(cast(Tensor, values).float() if is_bfloat16 else values)


def device_of(policy: object) -> torch.device:
    parameter = next(policy.parameters(), None) if isinstance(policy, nn.Module) else None
    return torch.device("cpu") if parameter is None else parameter.device


def on_device(values: object, device: torch.device) -> Nested:
    """An array or tensor as a tensor there. None stays None."""
    return None if values is None else torch.as_tensor(values, device=device)


def module_list(modules: Iterable[ModuleT]) -> Sequence[ModuleT]:
    """An `nn.ModuleList` whose items keep their type."""
    return cast(Sequence[ModuleT], nn.ModuleList(modules))


def assign(tensor: Tensor, values: ArrayLike | float) -> None:
    """Overwrite a weight or buffer. On the CPU, numpy does it several times quicker than torch."""
    if tensor.is_cpu and tensor.dtype != torch.bfloat16:
        tensor.numpy(force=True)[...] = values
    else:
        tensor.data.copy_(torch.as_tensor(values))


def states_tensor(layout: ObservationLayout, arrays: Sequence[np.ndarray]) -> Observation:
    """Raw observations for a network: long for categories, uint8 for its images, else float32."""
    pairs = zip(layout.leaves, arrays, strict=True)
    tensors = [torch.from_numpy(np.ascontiguousarray(a, leaf.state_dtype)) for leaf, a in pairs]
    return nest(layout.space, tensors, batch=True)


def blank(leaf: Leaf, *batch: int) -> Tensor:
    """For what nobody is going to look at. `batch` is the rows, and may go on to a set's axes."""
    one: np.ndarray = leaf.blank(leaf.shape[len(batch) - 1 :]).astype(leaf.state_dtype)
    return torch.as_tensor(one).expand(*batch, *one.shape)


def completed(layout: ObservationLayout, given: Mapping[KeyPath, Tensor], rows: int) -> Observation:
    """A batch as a rollout would have it, from some of its leaves. The others are blank."""
    parts = []
    for leaf in layout.leaves:
        x = blank(leaf, *(given[leaf.flags].shape if leaf.flags in given else [rows]))
        parts.append(given[leaf.path].to(x.dtype) if leaf.path in given else x)
    return nest(layout.space, parts, batch=True)


def actions_tensor(layout: ActionLayout, flat: Tensor) -> Action:
    """Flat actions in the structure of their space: long if categorical, else float."""
    leaves = []
    for index, (leaf, columns) in enumerate(zip(layout.leaves, layout.slices, strict=True)):
        values = flat[:, columns].reshape(flat.shape[0], *leaf.shape)
        leaves.append(values.long() if layout.is_categorical[index] else values)
    return nest(layout.space, leaves, batch=True)


def flat_actions(layout: ActionLayout, actions: Action, rows: int) -> Tensor:
    """The inverse of `actions_tensor`."""
    parts = [torch.as_tensor(part).reshape(rows, -1).float() for part in layout.split(actions)]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
