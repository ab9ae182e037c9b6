"""From raw observations to standardized ones."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.settings import parse_argument
from ppo.errors import InputError
from ppo.interfaces import Observation
from ppo.nn.batches import ArrayLike, for_statistics, module_list, to_numpy
from ppo.nn.normalizers import Moments, RunningStatistics, Update
from ppo.spaces.observations import Leaf, ObservationLayout, channels_last
from ppo.utils.nested import KeyPath, Nested, nest

# Image statistics come from this many pixels of a rollout: all of them would not fit as floats.
SAMPLED_PIXELS = 250_000


class ObservationNormalizer(nn.Module):
    """Standardizes a batch of observations, and keeps its structure and shapes.

    Each number of a Box is standardized on its own, and an image by channel; both are clipped to
    ±10. The elements of a Sequence or Graph share their statistics, in which padding has no part.
    Discrete and binary parts keep their values, as does all that `raw` names: True, or keys.
    Name there any ids that an embedding is to look up. `for_encoder` gives images as an `Encoder`
    takes them quickest: not contiguous, and if raw, divided by their upper bound.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        *,
        raw: bool | Sequence[str] = (),
        for_encoder: bool = False,
    ) -> None:
        super().__init__()
        self.layout = layout = ObservationLayout(observation_space)
        layout.require_whole()
        self.raw_paths = layout.named_paths("raw", parse_argument("raw_observations", raw))
        self.vector = RunningStatistics(layout.num_features)
        self.images = module_list(map(ImageStatistics, whole_images(layout)))
        boxes = [x for x in layout.leaves if x.set_axes and isinstance(x.space, spaces.Box)]
        self.elements = module_list(ElementStatistics(x) for x in boxes if not x.is_index)
        self._for_encoder, self._ids = for_encoder, frozenset[KeyPath]()

    def forward(self, states: Observation) -> Observation:
        layout, vector = self.layout, self.vector
        like = vector.shift
        leaves = checked_leaves(layout, states, like.device)
        if layout.is_vector and not self.raw_paths:
            return vector(leaves[0].to(like.dtype))
        own, parts = {one.leaf.path: one for one in self._of_leaves()}, []
        for leaf, columns, x in zip(layout.leaves, layout.columns, leaves, strict=True):
            if leaf.is_index:
                parts.append(x.bool() if leaf.state_dtype is np.bool_ else x.long())
            elif leaf.is_image and not leaf.set_axes:
                parts.append(self._image(own[leaf.path], x))
            elif leaf.path in self.raw_paths or not (leaf.num_features or leaf.path in own):
                parts.append(x if leaf.is_image else x.to(like.dtype))
            elif leaf.set_axes:
                parts.append(own[leaf.path](x.to(like.dtype)))
            else:
                flat = x.reshape(x.shape[0], leaf.size).to(like.dtype)
                parts.append(vector(flat, columns).reshape(x.shape))
        return nest(layout.space, parts, batch=True)

    def update(self, states: Observation) -> None:
        """Take in a batch of raw observations."""
        layout = self.layout
        arrays = list(map(for_statistics, checked_leaves(layout, states, None)))
        if flaw := complaint(layout, arrays):
            raise InputError(f"the states hold {flaw}; nothing was updated.")
        if (scaled := self._scaled_features()).any():
            take_in = partial(self.vector.take_in, wanted=scaled)
            Update(self.vector, take_in, Moments.of(self._features(arrays))).submit()
        by_path = {leaf.path: array for leaf, array in zip(layout.leaves, arrays, strict=True)}
        for one in self._of_leaves():
            if one.leaf.path not in self.raw_paths:
                Update(one, one.take_in, one.measure(by_path)).submit()

    def _of_leaves(self) -> list[Any]:
        return [*self.images, *self.elements]

    def _image(self, statistics: "ImageStatistics", frames: Tensor) -> Tensor:
        is_raw = statistics.leaf.path in self.raw_paths
        if is_raw and not self._for_encoder:
            return frames
        scaled = _restore_shape(statistics.scaled(frames, clip=not is_raw), statistics.leaf.shape)
        return scaled if self._for_encoder else scaled.contiguous()

    def _scaled_features(self) -> np.ndarray:
        """Not a one-hot or binary one, since scaling would blow up those that are rarely set."""
        boxes = {leaf.path for leaf in self.layout.leaves if isinstance(leaf.space, spaces.Box)}
        return self.layout.features_of(boxes - self.raw_paths)

    def _features(self, arrays: list[Nested]) -> ArrayLike:
        if not self.layout.leaves[0].num_features:  # it gives only the number of rows
            arrays = [max(arrays, key=len), *arrays[1:]]
        if not isinstance(arrays[0], Tensor):
            return self.layout.features(arrays)
        offsets = one_hot_offsets(self.layout).to(arrays[0].device)
        return flat_features(self.layout, arrays, offsets, torch.float32)

    def pass_ids(self, paths: Collection[KeyPath]) -> None:
        """Leave these leaves raw too, unless weights are loaded that learned them standardized."""
        if ids := frozenset(paths) - self.raw_paths:
            self._ids, self.raw_paths = self._ids | ids, self.raw_paths | ids
            self.register_load_state_dict_post_hook(ObservationNormalizer._follow_statistics)

    def _follow_statistics(self, _: object) -> None:
        """Ids were standardized if and only if the loaded statistics move them."""
        is_moved = to_numpy((self.vector.shift != 0) | (self.vector.scale != 1))
        moved = {path for path in self._ids if is_moved[self.layout.features_of([path])].any()}
        moved |= {one.leaf.path for one in self._of_leaves() if one.count > 0}
        self.raw_paths = (self.raw_paths | self._ids) - (moved & self._ids)


class ImageStatistics(RunningStatistics):
    """By channel. Until it has any, it only divides by the upper bound."""

    def __init__(self, leaf: Leaf) -> None:
        shape = image_shape(leaf)
        super().__init__(shape[0])
        self.leaf, self.shape = leaf, shape
        self.scale.fill_(brightest(leaf))

    def scaled(self, frames: Tensor, clip: bool) -> Tensor:
        """A new (rows, C, H, W). It is reordered while still bytes, and then worked on in place.

        That goes by whole rows of pixels, since a few channels alone wouldn't vectorize.
        """
        pixels = for_convolutions(frames, self.leaf).movedim(1, -1)
        x = pixels.flatten(2).to(self.shift.dtype, copy=True)
        x = x.sub_(self._along_row(self.shift)).div_(self._along_row(self.scale))
        return (x.clamp_(-self.clip, self.clip) if clip else x).view(pixels.shape).movedim(-1, 1)

    def _along_row(self, values: Tensor) -> Tensor:
        row = values.repeat(self.shape[2])
        return row.as_strided(row.shape, (1,))  # so a compiler stores it, and works out no indices

    def measure(self, batch: Mapping[KeyPath, ArrayLike]) -> Moments:
        rows = batch[self.leaf.path]
        sample = torch.as_tensor(rows[_sampled(self.leaf, len(rows))])
        pixels = _channels_first(sample, self.leaf.shape).movedim(1, -1)
        return Moments.of(for_statistics(pixels.reshape(-1, self.shape[0])))


class ElementStatistics(RunningStatistics):
    """Of one Box in the elements of a set, whichever place an element has."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(math.prod(leaf.shape[leaf.set_axes :]))
        self.leaf = leaf

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x[..., None].flatten(1 + self.leaf.set_axes)).reshape(x.shape)

    def measure(self, batch: Mapping[KeyPath, ArrayLike]) -> Moments:
        there = batch[self.leaf.path][batch[self.leaf.flags] != 0]
        return Moments.of(there.reshape(len(there), len(self.mean)))


def whole_images(layout: ObservationLayout) -> list[Leaf]:
    """Those that are in no set."""
    return [leaf for leaf in layout.leaves if leaf.is_image and not leaf.set_axes]


def rows_to_measure(
    layout: ObservationLayout, states: Observation, rows: np.ndarray
) -> Observation:
    """For `update`. Of an image it copies only those that are sampled, so leaves differ in rows."""
    images, leaves = {leaf.path for leaf in whole_images(layout)}, layout.split(states)
    own = [rows[_sampled(x, len(rows))] if x.path in images else rows for x in layout.leaves]
    return nest(layout.space, [x[k] for x, k in zip(leaves, own, strict=True)], batch=True)


def _sampled(image: Leaf, rows: int) -> np.ndarray:
    count = min(rows, max(1, SAMPLED_PIXELS // image.size))
    return np.linspace(0, rows - 1, count).astype(int)


def checked_leaves(
    layout: ObservationLayout, states: Observation, device: torch.device | None
) -> list[Tensor]:
    """The leaves of a batch as tensors on that device or their own, their shapes checked."""
    tensors = []
    for leaf, values in zip(layout.leaves, layout.split(states), strict=True):
        tensor = torch.as_tensor(values, device=device)
        free = leaf.set_axes
        if tensor.ndim <= free or tensor.shape[1 + free :] != leaf.shape[free:]:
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
    return fine[..., None].flatten(len(batch)).all(-1)


def flat_features(
    layout: ObservationLayout, leaves: list[Tensor], offsets: Tensor, dtype: torch.dtype
) -> Tensor:
    """(rows, features) of all that is no image and in no set, with categories one-hot."""
    rows = leaves[0].shape[0]  # never `len`, which would fix the batch size of an exported policy
    parts = []
    for leaf, values in zip(layout.leaves, leaves, strict=True):
        if leaf.is_categorical and leaf.num_features:
            columns = values.reshape(rows, leaf.size).long() + offsets[: leaf.size]
            one_hot = torch.zeros(rows, leaf.num_features, dtype=dtype, device=values.device)
            parts.append(one_hot.scatter_(1, columns, 1.0))
            offsets = offsets[leaf.size :]
        elif leaf.num_features:
            parts.append(values.reshape(rows, leaf.size).to(dtype))
    if not parts:
        return leaves[0].new_zeros(rows, 0, dtype=dtype)
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def one_hot_offsets(layout: ObservationLayout) -> Tensor:
    """For each categorical number, the feature of its leaf that stands for a value of 0."""
    parts = [np.zeros(0, np.int64)]
    for leaf in layout.leaves:
        if leaf.is_categorical and leaf.num_features:
            counts = leaf.counts.ravel().astype(np.int64)
            parts.append(counts.cumsum() - counts - leaf.start.ravel().astype(np.int64))
    return torch.as_tensor(np.concatenate(parts))  # unlike from_numpy, it heeds the default device


def image_shape(leaf: Leaf) -> tuple[int, ...]:
    """(C, H, W)."""
    return _channels_first(torch.empty(1, *leaf.shape, device="meta"), leaf.shape).shape[1:]


def brightest(leaf: Leaf) -> float:
    high = float(np.abs(leaf.space.high).max())
    return high if 0 < high < 1e6 else 1.0


def for_convolutions(frames: Tensor, leaf: Leaf) -> Tensor:
    """(rows, C, H, W), and channels-last in memory, on which convolutions are quickest."""
    pixels = _channels_first(frames, leaf.shape).movedim(1, -1).contiguous()
    # One channel passes for either order. The view gives it the strides that convolutions go by.
    return pixels.view(-1).view(pixels.shape).movedim(-1, 1)


def _restore_shape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The inverse of `_channels_first`."""
    if not channels_last(shape):
        return x.reshape(-1, *shape)
    return x.reshape(-1, *shape[:-3], shape[-1], *shape[-3:-1]).movedim(-3, -1)


def _channels_first(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(rows, C, H, W), with a stack of frames folded into the channels."""
    x = x.movedim(-1, -3) if channels_last(shape) else x
    return x.reshape(x.shape[0], math.prod(x.shape[1:-2]), *x.shape[-2:])
