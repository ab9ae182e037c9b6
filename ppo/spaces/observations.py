"""How observations are stored, checked and turned into a network's inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError
from ppo.interfaces import Observation
from ppo.spaces import tree
from ppo.utils import nested

MAX_CHANNELS = 16


def is_image(space: spaces.Space) -> bool:
    """Whether a leaf is (H, W), (C, H, W), (H, W, C) or (stack, H, W, C), and large enough."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3, 4):
        return False
    if len(space.shape) == 2:  # a small float matrix is more likely a table
        return min(space.shape) >= (8 if space.dtype == np.uint8 else 16)
    channels, *sides = space.shape[-3:]
    if channels_last(space.shape):
        *sides, channels = space.shape[-3:]
    return channels <= MAX_CHANNELS and min(sides) >= 8


def channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-1] <= shape[-3]


class Leaf:
    """One array of an observation."""

    def __init__(self, path: nested.KeyPath, space: Any) -> None:
        self.path, self.space = path, space
        self.name = nested.label("observation", path)
        self.shape: tuple[int, ...] = space.shape
        self.dtype: np.dtype = space.dtype
        self.size = math.prod(self.shape)
        self.is_image = is_image(space)
        self.is_categorical = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if self.is_categorical:
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self.counts = np.asarray(counts, np.int64)
            self.start = np.asarray(space.start, np.int64)
        self.width = sum(self.counts.ravel().tolist()) if self.is_categorical else self.size

    def convert(self, value: object, batch: tuple[int, ...] = ()) -> np.ndarray:
        """`value` as an array that this leaf's dtype can hold."""
        array = tree.as_numbers(value, batch + self.shape, self.name)
        if self.dtype.kind != "f" and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                kept = np.asarray(array.astype(self.dtype) == array)
            if not kept.all():
                offender = tree.first_offender(array, kept, self.name)
                raise InputError(f"{offender}, which its space's {self.dtype} can't hold")
        return array

    def usable(self, values: np.ndarray) -> np.ndarray:
        """Which entries a network can take. `values` may have any leading axes."""
        if self.is_categorical:
            return np.asarray((values >= self.start) & (values < self.start + self.counts))
        return np.asarray(tree.is_finite(values) if values.dtype.kind == "f" else True)

    def complaint(self, values: np.ndarray) -> str | None:
        usable = self.usable(values)
        if usable.all():
            return None
        offender = tree.first_offender(values, usable, self.name)
        return f"{offender}, outside {self.space}" if self.is_categorical else offender

    def write_features(self, values: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` (rows, width): one-hot for categories, else the numbers themselves."""
        if not self.is_categorical:
            out[:] = values.reshape(out.shape)
            return
        counts = self.counts.ravel()
        # A value out of range must not index out of bounds here; `complaint` reports it.
        chosen = (values - self.start).reshape(len(out), -1).astype(np.int64) % counts
        out[:] = 0
        out[np.arange(len(out))[:, None], counts.cumsum() - counts + chosen] = 1


class ObservationLayout:
    """An observation space as a list of leaves. Those that aren't images form one feature row."""

    def __init__(self, space: spaces.Space) -> None:
        self.left_out: list[str] = []
        self.space = tree.plain_space(space, "observation", self.left_out)
        self.leaves = [Leaf(path, part) for path, part in nested.walk(self.space)]
        self.has_image = any(leaf.is_image for leaf in self.leaves)
        self.is_nested = isinstance(self.space, spaces.Dict | spaces.Tuple)
        self.num_features = sum(leaf.width for leaf in self.leaves if not leaf.is_image)

    def split(self, observation: Observation) -> list[Observation]:
        return [nested.pick(observation, "observation", leaf.path) for leaf in self.leaves]

    def convert(self, observation: Observation, batch: tuple[int, ...] = ()) -> list[np.ndarray]:
        """The checked leaves of one observation, or of a batch."""
        if not self.is_nested:
            return [self.leaves[0].convert(observation, batch)]
        parts = zip(self.leaves, self.split(observation), strict=True)
        return [leaf.convert(value, batch) for leaf, value in parts]

    def nest(self, arrays: Sequence[np.ndarray]) -> Observation:
        # Indexing with () gives a scalar for a Discrete leaf, as environments do.
        if not self.is_nested:
            return arrays[0][()] if self.leaves[0].is_categorical else arrays[0]
        pairs = zip(self.leaves, arrays, strict=True)
        return nested.nest(self.space, [a[()] if leaf.is_categorical else a for leaf, a in pairs])

    def complaint(self, arrays: Sequence[np.ndarray]) -> str | None:
        """What makes these leaves unusable, if anything does."""
        return next(filter(None, map(Leaf.complaint, self.leaves, arrays)), None)

    def features(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """(rows, num_features) float32, from a batch of each leaf."""
        out = np.empty((len(arrays[0]), self.num_features), np.float32)
        column = 0
        for leaf, values in zip(self.leaves, arrays, strict=True):
            if not leaf.is_image:
                leaf.write_features(values, out[:, column : column + leaf.width])
                column += leaf.width
        return out
