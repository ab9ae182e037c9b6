"""From raw observations to the features that a trunk takes."""

import copy
import inspect
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.errors import InputError, user_code
from ppo.networks.batches import to_numpy
from ppo.networks.normalizers import CLIP, NO_ROWS, Moments, Normalizer
from ppo.spaces.observations import Leaf, ObservationLayout, channels_last
from ppo.utils.importing import PLACEHOLDER, import_object
from ppo.utils.nested import nest

# Image statistics come from this many frames of a rollout: all of them would not fit as floats.
SAMPLED_PIXELS = 250_000


class Inputs(nn.Module):
    """Normalizes observations: each number on its own, and images by channel."""

    def __init__(self, layout: ObservationLayout) -> None:
        super().__init__()
        self.layout = layout
        self.vector = Normalizer(layout.num_features)
        self.images = nn.ModuleList(ImageInput(leaf) for leaf in layout.leaves if leaf.is_image)
        # Scaling a one-hot or binary feature would blow up the rare ones.
        leaves = [leaf for leaf in layout.leaves if not leaf.is_image]
        is_box = np.array([isinstance(leaf.space, spaces.Box) for leaf in leaves], bool)
        self._scaled = is_box.repeat([leaf.width for leaf in leaves])

    def leaves(self, states: Any) -> list[Tensor]:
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

    def forward(self, leaves: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """(rows, features) with categories one-hot, and each image as (rows, C, H, W)."""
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
            return images[0].new_zeros(rows, 0), images
        return self.vector(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]), images

    def measure(self, states: Any) -> list[Moments]:
        """The moments of the features, and then of each image."""
        arrays = [to_numpy(values) for values in self.layout.split(states)]
        frames = [a for leaf, a in zip(self.layout.leaves, arrays, strict=True) if leaf.is_image]
        vector = Moments.of(self.layout.features(arrays)) if self._scaled.any() else NO_ROWS
        return [vector, *map(ImageInput.measure, self.images, frames)]  # type: ignore[arg-type]

    def update(self, moments: list[Moments]) -> None:
        self.vector.update(moments[0], self._scaled)
        for image, new in zip(self.images, moments[1:], strict=True):
            image.update(new)  # type: ignore[operator]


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
        return x.div_(self._along_row(self.scale)).clamp_(-CLIP, CLIP)

    def _along_row(self, values: Tensor) -> Tensor:
        """(C, 1, W), laid out as a row of pixels is. A few channels alone wouldn't vectorize."""
        return values.repeat(self.shape[2], 1).T[:, None]

    def measure(self, rows: np.ndarray) -> Moments:
        count = min(len(rows), max(1, SAMPLED_PIXELS // self.leaf.size))
        sample = torch.from_numpy(rows[np.linspace(0, len(rows) - 1, count).astype(int)])
        pixels = _channels_first(sample, self.leaf.shape).movedim(1, -1)
        return Moments.of(pixels.reshape(-1, self.shape[0]).numpy())

    def restore_shape(self, x: Tensor) -> Tensor:
        """The inverse of `_channels_first`."""
        shape = self.leaf.shape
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


def conv_net(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """Convolutions that fit an image, and their number of features.

    From 64 pixels a side, the stack of Mnih et al. (2015); below, two small layers. Further
    halvings keep the last map within 128 cells.
    """
    large = min(height, width) >= 64
    plan = (
        [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)] if large else [(16, 3, 2, 1), (32, 3, 2, 1)]
    )
    layers: list[nn.Module] = []
    while plan or height * width > 128:
        out, kernel, stride, padding = plan.pop(0) if plan else (channels, 3, 2, 1)
        layers += [nn.Conv2d(channels, out, kernel, stride, padding), nn.ReLU(inplace=True)]
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
        channels = out
    size = 512 if large else 128
    layers += [nn.Flatten(), nn.Linear(channels * height * width, size), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers), size


class DefaultEncoder(nn.Module):
    """The features as they are, beside what a convolutional network makes of each image."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        nets = [conv_net(*image.shape) for image in inputs.images]  # type: ignore[misc]
        self.convs = nn.ModuleList(net for net, _ in nets)
        self.size = inputs.layout.num_features + sum(size for _, size in nets)

    def forward(self, inputs: Inputs, leaves: list[Tensor], vector: Tensor, images: Any) -> Tensor:
        if not images:
            return vector
        encoded = [conv(image) for conv, image in zip(self.convs, images, strict=True)]
        return torch.cat([vector, *encoded], dim=1)


class UserEncoder(nn.Module):
    """The user's module. It gets normalized observations in the structure of their space."""

    def __init__(self, inputs: Inputs, encoder: Any) -> None:
        super().__init__()
        with user_code("the encoder"):
            # Dropout or batch statistics would keep the update from reproducing the log-probs.
            self.module = _build(encoder, inputs.layout.space).eval()
            zeros = [
                torch.as_tensor(np.broadcast_to(getattr(leaf, "start", 0), (2, *leaf.shape)).copy())
                for leaf in inputs.layout.leaves
            ]
            with torch.no_grad():
                features = self(inputs, zeros, *inputs(zeros))
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise InputError(f"the encoder gave {found} for 2 rows, where (2, features) is due.")
        self.size = features.shape[1]

    def forward(self, inputs: Inputs, leaves: list[Tensor], vector: Tensor, images: Any) -> Tensor:
        frames = (i.restore_shape(x) for i, x in zip(inputs.images, images, strict=True))  # type: ignore[operator]
        parts, column = [], 0
        for leaf, raw in zip(inputs.layout.leaves, leaves, strict=True):
            if leaf.is_image:
                parts.append(next(frames).contiguous())
                continue
            if leaf.is_categorical:
                parts.append(raw.long() - torch.as_tensor(leaf.start, device=raw.device))
            else:
                parts.append(vector[:, column : column + leaf.width].reshape(raw.shape))
            column += leaf.width
        return self.module(nest(inputs.layout.space, parts, batch=True))


def _build(encoder: Any, space: spaces.Space) -> nn.Module:
    if isinstance(encoder, str):
        if encoder.startswith(PLACEHOLDER):
            raise InputError(
                f"this policy's encoder was an object in a Python program, {encoder}, and can't "
                "be imported.\nPass it again as `encoder`."
            )
        encoder = import_object(encoder)
    if isinstance(encoder, nn.Module):
        return copy.deepcopy(encoder)
    takes_space = any(
        p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        for p in inspect.signature(encoder).parameters.values()
    )
    module = encoder(space) if takes_space else encoder()
    if not isinstance(module, nn.Module):
        raise InputError(f"the encoder must be a torch.nn.Module, not {type(module).__name__}.")
    return module
