"""A simulator's spaces as Gymnasium's, and its tensors checked against them."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppo.errors import InputError
from ppo.interfaces import Action, Observation, UserCode
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import nest


def gymnasium_space(space: UserCode) -> spaces.Space:
    """mjlab has classes of its own, whose bounds are plain numbers."""
    if isinstance(space, spaces.Space):
        return space
    if type(space).__name__ == "Dict":
        return spaces.Dict([(key, gymnasium_space(part)) for key, part in space.spaces.items()])
    if type(space).__name__ == "Box":
        low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=low.dtype.type)
    return space


def shaped(value: object, shape: tuple[int, ...], name: str) -> Tensor:
    """Axes of length one may differ; nothing broadcasts."""
    if not isinstance(value, Tensor):
        raise InputError(f"a {type(value).__name__} as {name}, where a torch tensor is due")
    if value.shape == shape:
        return value
    if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
        raise InputError(f"{name} of shape {tuple(value.shape)}, where {shape} is due")
    return value.reshape(shape)


def observation_leaves(layout: ObservationLayout, obs: Observation, copies: int) -> list[Tensor]:
    leaves = []
    for leaf, values in zip(layout.leaves, layout.split(obs), strict=True):
        leaves.append(shaped(values, (copies, *leaf.shape), leaf.name))
        if leaf.is_image and leaf.dtype == np.uint8 and values.is_floating_point():
            raise InputError(f"{leaf.name} as {values.dtype}, where its space has uint8")
    return leaves


def torch_dtype(dtype: object) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)  # type: ignore[call-overload]


class ActionBounds:
    """`ActionLayout`'s `bound` and `to_batch`, on a device."""

    def __init__(self, layout: ActionLayout, device: torch.device) -> None:
        self._layout = layout
        bounds = np.stack([layout.low, layout.high])  # in float64, as a space's own may be
        self._low, self._high = torch.as_tensor(bounds, device=device)
        self._is_number = torch.as_tensor(layout.choices == 0, device=device)

    def allows(self, flat: Tensor) -> Tensor:
        """Which entries are finite numbers, or choices that exist."""
        is_choice = flat == flat.round().double().clamp(self._low, self._high)
        return torch.where(self._is_number, flat.isfinite(), is_choice)

    def to_batch(self, flat: Tensor) -> Action:
        """New tensors, in the space. A NaN is found after the rollout, and no physics gets it."""
        layout, flat = self._layout, flat.nan_to_num().double().clamp(self._low, self._high)
        leaves = []
        for leaf, columns in zip(layout.leaves, layout.slices, strict=True):
            values = flat[:, columns].reshape(len(flat), *leaf.shape)
            values = values if leaf.dtype.kind == "f" else values.round()
            leaves.append(values.to(torch_dtype(leaf.dtype)).contiguous())
        return nest(layout.space, leaves)


def to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Each as an array, all in one transfer. They travel as bytes, so their types may differ."""
    parts = [tensor.detach().reshape(-1).contiguous().view(torch.uint8) for tensor in tensors]
    ends = np.cumsum([len(part) for part in parts])
    pieces = np.split(torch.cat(parts).numpy(force=True), ends[:-1])
    return [
        piece.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)
        for piece, tensor in zip(pieces, tensors, strict=True)
    ]
