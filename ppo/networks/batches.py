"""Batches of nested observations and actions, as tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppo.spaces import tree
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import Leaf, ObservationLayout


class DictBatch(dict[Any, Any]):
    """A dict of batches. Indexing it with a tensor, an array or a slice picks rows of each."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Tensor | np.ndarray | slice):
            return map_leaves(lambda leaf: leaf[key], self)
        return super().__getitem__(key)


class TupleBatch(tuple[Any, ...]):
    """A tuple of batches. Indexing it with a tensor or an array picks rows of each."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Tensor | np.ndarray):
            return map_leaves(lambda leaf: leaf[key], self)
        return super().__getitem__(key)


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, dict):
        return DictBatch({key: map_leaves(function, part) for key, part in batch.items()})
    if isinstance(batch, tuple):
        return TupleBatch(map_leaves(function, part) for part in batch)
    return None if batch is None else function(batch)


def nest(space: spaces.Space, leaves: Sequence[Any]) -> Any:
    return tree.nest(space, leaves, DictBatch, TupleBatch)


def to_numpy(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def assign(tensor: Tensor, values: Any) -> None:
    """Overwrite a weight or buffer. On the CPU, numpy does it several times quicker than torch."""
    if tensor.is_cpu:
        tensor.numpy(force=True)[...] = values
    else:
        tensor.data.copy_(torch.as_tensor(values))


def states_tensor(layout: ObservationLayout, arrays: Sequence[np.ndarray]) -> Any:
    """Raw observations for a network: long for categories, uint8 for its images, else float32."""
    pairs = zip(layout.leaves, arrays, strict=True)
    tensors = [torch.from_numpy(np.ascontiguousarray(a, _state_dtype(leaf))) for leaf, a in pairs]
    return nest(layout.space, tensors)


def _state_dtype(leaf: Leaf) -> Any:
    if leaf.is_categorical:
        return np.int64
    return np.uint8 if leaf.is_image and leaf.dtype == np.uint8 else np.float32


def actions_tensor(layout: ActionLayout, flat: Tensor) -> Any:
    """Flat actions in the structure of their space: long if categorical, else float."""
    leaves = []
    for leaf, columns in zip(layout.leaves, layout.slices, strict=True):
        values = flat[:, columns].reshape(len(flat), *leaf.shape)
        leaves.append(values.long() if layout.choices[columns].all() else values)
    return nest(layout.space, leaves)


def flat_actions(layout: ActionLayout, actions: Any, rows: int) -> Tensor:
    """The inverse of `actions_tensor`."""
    parts = [torch.as_tensor(part).reshape(rows, -1).float() for part in layout.split(actions)]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
