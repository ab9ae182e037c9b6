"""From raw observations to normalized ones."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.constants import FEATURE_CLIP
from ppo.errors import InputError
from ppo.interfaces import Observation
from ppo.networks.batches import ArrayLike, for_statistics, module_list, to_numpy
from ppo.networks.normalizers import NO_ROWS, Moments, Normalizer
from ppo.spaces.observations import Leaf, ObservationLayout, channels_last
from ppo.utils.nested import KeyPath, Nested

# Image statistics come from this many frames of a rollout: all of them would not fit as floats.
SAMPLED_PIXELS = 250_000


class Normalized(NamedTuple):
    """A batch of observations, as encoders take it."""

    vector: Tensor  # (rows, features), with categories one-hot
    images: list[Tensor]  # each (rows, C, H, W)
    raw: list[Tensor]  # every leaf as it came


class Inputs(nn.Module):
    """Normalizes observations: each number on its own, and images by channel.

    The leaves at `raw_paths` are neither standardized nor clipped.
    """

    is_raw: Tensor | None  # for each feature, if any is
    offsets: Tensor

    def __init__(self, layout: ObservationLayout, raw_paths: Collection[KeyPath] = ()) -> None:
        super().__init__()
        self.layout, self.raw_paths = layout, raw_paths
        self.vector = Normalizer(layout.num_features)
        self.images = module_list(
            ImageInput(leaf, leaf.path in raw_paths) for leaf in layout.leaves if leaf.is_image
        )
        leaves = [leaf for leaf in layout.leaves if not leaf.is_image]
        widths = [leaf.width for leaf in leaves]
        is_raw = np.array([leaf.path in raw_paths for leaf in leaves], bool).repeat(widths)
        flags = torch.as_tensor(is_raw) if is_raw.any() else None
        self.register_buffer("is_raw", flags, persistent=False)
        self.register_buffer("offsets", one_hot_offsets(layout), persistent=False)
        # Scaling a one-hot or binary feature would blow up the rare ones.
        is_box = np.array([isinstance(leaf.space, spaces.Box) for leaf in leaves], bool)
        self._scaled = is_box.repeat(widths) & ~is_raw

    def forward(self, states: Observation) -> Normalized:
        shift = self.vector.shift
        leaves = checked_leaves(self.layout, states, shift.device)
        features, frames = vector_and_frames(self.layout, leaves, self.offsets, shift.dtype)
        images = [normalize(batch) for normalize, batch in zip(self.images, frames, strict=True)]
        vector = self.vector(features) if self.layout.num_features else features
        if (is_raw := self.is_raw) is not None:
            vector = torch.where(is_raw, features, vector)
        return Normalized(vector, images, leaves)

    def measure(self, states: Observation) -> list[Moments]:
        """The moments of the features, and then of each image."""
        arrays = [for_statistics(values) for values in self.layout.split(states)]
        frames = [a for leaf, a in zip(self.layout.leaves, arrays, strict=True) if leaf.is_image]
        vector = Moments.of(self._features(arrays)) if self._scaled.any() else NO_ROWS
        return [vector, *map(ImageInput.measure, self.images, frames)]

    def update(self, moments: list[Moments]) -> None:
        self.vector.update(moments[0], self._scaled)
        for image, new in zip(self.images, moments[1:], strict=True):
            image.update(new)

    def _features(self, leaves: list[Nested]) -> ArrayLike:
        if isinstance(leaves[0], Tensor):
            offsets = self.offsets.to(leaves[0].device)
            return vector_and_frames(self.layout, leaves, offsets, torch.float32)[0]
        return self.layout.features(leaves)


class ImageInput(Normalizer):
    """A raw image is only divided by its upper bound, as convolutions need."""

    def __init__(self, leaf: Leaf, is_raw: bool) -> None:
        shape = image_shape(leaf)
        super().__init__(shape[0])
        self.leaf, self.shape, self.is_raw = leaf, shape, is_raw
        self.scale.fill_(brightest(leaf))  # until there are statistics

    def forward(self, x: Tensor) -> Tensor:
        # Reorder while still bytes, then work in place. One channel passes for either order, and
        # only a copy gives it the strides by which convolutions choose theirs.
        x = for_convolutions(x, self.leaf)
        x = x.to(self.shift.dtype, copy=True, memory_format=torch.channels_last)
        x = x.sub_(self._along_row(self.shift)).div_(self._along_row(self.scale))
        return x if self.is_raw else x.clamp_(-FEATURE_CLIP, FEATURE_CLIP)

    def _along_row(self, values: Tensor) -> Tensor:
        """(C, 1, W), laid out as a row of pixels is. A few channels alone wouldn't vectorize."""
        return values.repeat(self.shape[2], 1).T[:, None]

    def measure(self, rows: ArrayLike) -> Moments:
        if self.is_raw:
            return NO_ROWS
        count = min(len(rows), max(1, SAMPLED_PIXELS // self.leaf.size))
        sample = torch.as_tensor(rows[np.linspace(0, len(rows) - 1, count).astype(int)])
        pixels = _channels_first(sample, self.leaf.shape).movedim(1, -1)
        return Moments.of(for_statistics(pixels.reshape(-1, self.shape[0])))


def checked_leaves(
    layout: ObservationLayout, states: Observation, device: torch.device | None
) -> list[Tensor]:
    """The leaves of a batch as tensors on that device or their own, their shapes checked."""
    tensors = []
    for leaf, values in zip(layout.leaves, layout.split(states), strict=True):
        tensor = torch.as_tensor(values, device=device)
        if tensor.ndim == 0 or tensor.shape[1:] != leaf.shape:
            raise InputError(
                f"got {leaf.name} of shape {tuple(tensor.shape)}, where a batch of "
                f"{leaf.shape} is due. For one observation, use predict()."
            )
        tensors.append(tensor)
    return tensors


def complaint(layout: ObservationLayout, leaves: Sequence[Nested]) -> str | None:
    """What makes a batch unusable. One on a device is fetched only if something does."""
    arrays = list(map(for_statistics, leaves))
    if all(isinstance(array, Tensor) for array in arrays):
        fine = [usable_rows(*pair).all() for pair in zip(layout.leaves, arrays, strict=True)]
        if torch.stack(fine).all():
            return None
    return layout.complaint(list(map(to_numpy, arrays)))


def usable_rows(leaf: Leaf, values: Tensor) -> Tensor:
    """Whether a network can take each observation of a batch, which may have any leading axes."""
    batch = values.shape[: values.ndim - len(leaf.shape)]
    if leaf.is_categorical:
        start, counts = (
            torch.as_tensor(a, device=values.device) for a in (leaf.start, leaf.counts)
        )
        fine = (values >= start) & (values < start + counts)
    elif values.is_floating_point():
        fine = values.isfinite()
    else:
        return values.new_ones(batch, dtype=torch.bool)
    return fine.reshape(*batch, leaf.size).all(-1)


def vector_and_frames(
    layout: ObservationLayout, leaves: list[Tensor], offsets: Tensor, dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    """(rows, features) of all that is no image, and the images as they are."""
    rows = leaves[0].shape[0]  # never `len`, which would fix the batch size of an exported policy
    parts, frames = [], []
    for leaf, values in zip(layout.leaves, leaves, strict=True):
        if leaf.is_image:
            frames.append(values)
        elif leaf.is_categorical:
            columns = values.reshape(rows, leaf.size).long() + offsets[: leaf.size]
            one_hot = torch.zeros(rows, leaf.width, dtype=dtype, device=values.device)
            parts.append(one_hot.scatter_(1, columns, 1.0))
            offsets = offsets[leaf.size :]
        else:
            parts.append(values.reshape(rows, leaf.size).to(dtype))
    if not parts:
        return frames[0].new_zeros(rows, 0, dtype=dtype), frames
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0], frames


def in_own_shapes(
    layout: ObservationLayout, obs: Normalized, raw_paths: Collection[KeyPath]
) -> list[Tensor]:
    """Each normalized leaf in its own shape. Categories and raw images are as they came."""
    images, parts, column = iter(obs.images), [], 0
    for leaf, raw in zip(layout.leaves, obs.raw, strict=True):
        if leaf.is_image:
            image = _restore_shape(next(images), leaf.shape)
            parts.append(raw if leaf.path in raw_paths else image.contiguous())
            continue
        if leaf.is_categorical:
            parts.append(raw.long())
        else:
            parts.append(obs.vector[:, column : column + leaf.width].reshape(raw.shape))
        column += leaf.width
    return parts


def image_shape(leaf: Leaf) -> tuple[int, ...]:
    """(C, H, W)."""
    return _channels_first(torch.empty(1, *leaf.shape, device="meta"), leaf.shape).shape[1:]


def brightest(leaf: Leaf) -> float:
    high = float(np.abs(leaf.space.high).max())
    return high if 0 < high < 1e6 else 1.0


def for_convolutions(frames: Tensor, leaf: Leaf) -> Tensor:
    """(rows, C, H, W), and channels-last in memory, on which convolutions are quickest."""
    return _channels_first(frames, leaf.shape).contiguous(memory_format=torch.channels_last)


def _restore_shape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The inverse of `_channels_first`."""
    if not channels_last(shape):
        return x.reshape(-1, *shape)
    return x.reshape(-1, *shape[:-3], shape[-1], *shape[-3:-1]).movedim(-3, -1)


def _channels_first(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(rows, C, H, W), with a stack of frames folded into the channels."""
    x = x.movedim(-1, -3) if channels_last(shape) else x
    return x.reshape(x.shape[0], math.prod(x.shape[1:-2]), *x.shape[-2:])


def one_hot_offsets(layout: ObservationLayout) -> Tensor:
    """For each categorical number, the feature of its leaf that stands for a value of 0."""
    parts = [np.zeros(0, np.int64)]
    for leaf in layout.leaves:
        if leaf.is_categorical:
            counts = leaf.counts.ravel().astype(np.int64)
            parts.append(counts.cumsum() - counts - leaf.start.ravel().astype(np.int64))
    return torch.as_tensor(np.concatenate(parts))  # unlike from_numpy, it heeds the default device
