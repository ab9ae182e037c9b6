"""From raw observations to normalized ones."""

import math
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.constants import FEATURE_CLIP
from ppo.errors import InputError
from ppo.interfaces import Observation
from ppo.networks.batches import module_list, to_numpy
from ppo.networks.normalizers import NO_ROWS, Moments, Normalizer
from ppo.spaces.observations import Leaf, ObservationLayout, channels_last
from ppo.utils.nested import nest

# Image statistics come from this many frames of a rollout: all of them would not fit as floats.
SAMPLED_PIXELS = 250_000


class Normalized(NamedTuple):
    """A batch of observations, as encoders take it."""

    vector: Tensor  # (rows, features), with categories one-hot
    images: list[Tensor]  # each (rows, C, H, W)
    raw: list[Tensor]  # every leaf as it came


class Inputs(nn.Module):
    """Normalizes observations: each number on its own, and images by channel."""

    def __init__(self, layout: ObservationLayout) -> None:
        super().__init__()
        self.layout = layout
        self.vector = Normalizer(layout.num_features)
        self.images = module_list(ImageInput(leaf) for leaf in layout.leaves if leaf.is_image)
        # Scaling a one-hot or binary feature would blow up the rare ones.
        leaves = [leaf for leaf in layout.leaves if not leaf.is_image]
        is_box = np.array([isinstance(leaf.space, spaces.Box) for leaf in leaves], bool)
        self._scaled = is_box.repeat([leaf.width for leaf in leaves])

    def _leaves(self, states: Observation) -> list[Tensor]:
        """The leaves of a batch as tensors on this module's device, their shapes checked."""
        tensors = []
        for leaf, values in zip(self.layout.leaves, self.layout.split(states), strict=True):
            tensor = torch.as_tensor(values, device=self.vector.shift.device)
            if tensor.ndim == 0 or tensor.shape[1:] != leaf.shape:
                raise InputError(
                    f"got {leaf.name} of shape {tuple(tensor.shape)}, where a batch of "
                    f"{leaf.shape} is due. For one observation, use predict()."
                )
            tensors.append(tensor)
        return tensors

    def forward(self, states: Observation) -> Normalized:
        leaves = self._leaves(states)
        # Never `len`, which would fix the batch size of an exported policy.
        rows, dtype = leaves[0].shape[0], self.vector.shift.dtype
        parts, frames = [], []
        for leaf, values in zip(self.layout.leaves, leaves, strict=True):
            if leaf.is_image:
                frames.append(values)
            else:
                parts.append(_features(leaf, values.reshape(rows, leaf.size), dtype))
        images = [normalize(batch) for normalize, batch in zip(self.images, frames, strict=True)]
        if not parts:
            return Normalized(images[0].new_zeros(rows, 0), images, leaves)
        vector = self.vector(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])
        return Normalized(vector, images, leaves)

    def measure(self, states: Observation) -> list[Moments]:
        """The moments of the features, and then of each image."""
        arrays = [to_numpy(values) for values in self.layout.split(states)]
        frames = [a for leaf, a in zip(self.layout.leaves, arrays, strict=True) if leaf.is_image]
        vector = Moments.of(self.layout.features(arrays)) if self._scaled.any() else NO_ROWS
        return [vector, *map(ImageInput.measure, self.images, frames)]

    def update(self, moments: list[Moments]) -> None:
        self.vector.update(moments[0], self._scaled)
        for image, new in zip(self.images, moments[1:], strict=True):
            image.update(new)


class ImageInput(Normalizer):
    def __init__(self, leaf: Leaf) -> None:
        shape = _channels_first(torch.empty(1, *leaf.shape, device="meta"), leaf.shape).shape[1:]
        super().__init__(shape[0])
        self.leaf, self.shape = leaf, shape
        high = float(np.abs(leaf.space.high).max())
        self.scale.fill_(high if 0 < high < 1e6 else 1.0)  # until there are statistics

    def forward(self, x: Tensor) -> Tensor:
        # Convolutions are quickest channels-last. Reorder while still bytes, then work in place.
        x = _channels_first(x, self.leaf.shape).contiguous(memory_format=torch.channels_last)
        x = x.to(self.shift.dtype, copy=True).sub_(self._along_row(self.shift))
        return x.div_(self._along_row(self.scale)).clamp_(-FEATURE_CLIP, FEATURE_CLIP)

    def _along_row(self, values: Tensor) -> Tensor:
        """(C, 1, W), laid out as a row of pixels is. A few channels alone wouldn't vectorize."""
        return values.repeat(self.shape[2], 1).T[:, None]

    def measure(self, rows: np.ndarray) -> Moments:
        count = min(len(rows), max(1, SAMPLED_PIXELS // self.leaf.size))
        sample = torch.from_numpy(rows[np.linspace(0, len(rows) - 1, count).astype(int)])
        pixels = _channels_first(sample, self.leaf.shape).movedim(1, -1)
        return Moments.of(pixels.reshape(-1, self.shape[0]).numpy())


def structured(layout: ObservationLayout, obs: Normalized) -> Observation:
    """Normalized observations in the structure and shapes of their space. Categories start at 0."""
    images, parts, column = iter(obs.images), [], 0
    for leaf, raw in zip(layout.leaves, obs.raw, strict=True):
        if leaf.is_image:
            parts.append(_restore_shape(next(images), leaf.shape).contiguous())
            continue
        if leaf.is_categorical:
            parts.append(raw.long() - torch.as_tensor(leaf.start, device=raw.device))
        else:
            parts.append(obs.vector[:, column : column + leaf.width].reshape(raw.shape))
        column += leaf.width
    return nest(layout.space, parts, batch=True)


def _restore_shape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The inverse of `_channels_first`."""
    if not channels_last(shape):
        return x.reshape(-1, *shape)
    return x.reshape(-1, *shape[:-3], shape[-1], *shape[-3:-1]).movedim(-3, -1)


def _channels_first(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(rows, C, H, W), with a stack of frames folded into the channels."""
    x = x.movedim(-1, -3) if channels_last(shape) else x
    return x.reshape(x.shape[0], math.prod(x.shape[1:-2]), *x.shape[-2:])


def _features(leaf: Leaf, values: Tensor, dtype: torch.dtype) -> Tensor:
    if not leaf.is_categorical:
        return values.to(dtype)
    counts = leaf.counts.ravel()
    offsets = torch.as_tensor(counts.cumsum() - counts - leaf.start.ravel(), device=values.device)
    one_hot = torch.zeros(values.shape[0], leaf.width, dtype=dtype, device=values.device)
    return one_hot.scatter_(1, values.long() + offsets, 1.0)
