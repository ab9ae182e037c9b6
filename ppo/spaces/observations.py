"""How observations are stored, checked and turned into a network's inputs."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError, notice, suggest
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
        widths = [0 if leaf.is_image else leaf.width for leaf in self.leaves]
        ends = [0, *itertools.accumulate(widths)]
        self.columns = list(itertools.starmap(slice, itertools.pairwise(ends)))  # of each leaf
        self.num_features = ends[-1]
        # The usual case, in which an observation is its own row of features.
        self.is_vector = isinstance(self.space, spaces.Box) and len(self.space.shape) == 1

    def require_whole(self, may_leave_out: bool = False) -> None:
        if self.left_out and may_leave_out:
            notice(f"note: the policy is not given {', '.join(self.left_out)}.")
        elif self.left_out:
            raise InputError(
                f"the policy can't be given {', '.join(self.left_out)}, which has no fixed size.\n"
                "Convert it to a Box or Discrete space in a wrapper. To learn without it, pass "
                "--ignore-unsupported-keys, which is also a keyword of parallelEnv."
            )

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
        for leaf, columns, values in zip(self.leaves, self.columns, arrays, strict=True):
            if not leaf.is_image:
                leaf.write_features(values, out[:, columns])
        return out

    def features_of(self, paths: Collection[nested.KeyPath]) -> np.ndarray:
        """A flag for each feature: whether it comes from one of these leaves."""
        widths = [columns.stop - columns.start for columns in self.columns]
        return np.repeat([leaf.path in paths for leaf in self.leaves], widths)

    def named_paths(self, setting: str, keys: bool | Sequence[str]) -> frozenset[nested.KeyPath]:
        """The leaves at or beneath these keys, such as `arm.angle`. True names them all."""
        if isinstance(keys, bool):
            return frozenset(leaf.path for leaf in self.leaves if keys)
        beneath: dict[str, list[nested.KeyPath]] = {}
        for leaf in self.leaves:
            for depth in range(1, len(leaf.path) + 1):
                beneath.setdefault(".".join(map(str, leaf.path[:depth])), []).append(leaf.path)
        for key in keys:
            if not beneath:
                raise InputError(
                    f"{setting} names the key {key!r}, but the observation is a {self.space}, "
                    "which has no keys.\nLeave the key out, or make the observation a Dict."
                )
            if key not in beneath:
                deeper = [name for name in beneath if name.endswith(f".{key}")]
                hint = f" Did you mean {deeper[0]}?" if deeper else suggest(key, beneath)
                raise InputError(
                    f"{setting} names {key!r}, which is no key of the observation.{hint}\n"
                    f"Its keys are {', '.join(beneath)}."
                )
        return frozenset(path for key in keys for path in beneath[key])

    def for_actor(self, critic_only: Collection[nested.KeyPath]) -> "ObservationLayout":
        """What is left without these leaves. Each of the others keeps its path."""
        if not critic_only:
            return self
        if (space := _without(self.space, critic_only, ())) is None:
            raise InputError("critic_only names every key of the observation: leave the actor one.")
        return ObservationLayout(space)


def _without(
    space: spaces.Space, dropped: Collection[nested.KeyPath], path: nested.KeyPath
) -> spaces.Space | None:
    if isinstance(space, spaces.Dict):
        entries = [(key, _without(part, dropped, (*path, key))) for key, part in space.items()]
        kept = [(key, part) for key, part in entries if part is not None]
        return spaces.Dict(kept) if kept else None
    if isinstance(space, spaces.Tuple):
        items = [_without(part, dropped, (*path, i)) for i, part in enumerate(space.spaces)]
        left = [item for item in items if item is not None]
        if 0 < len(left) < len(items):
            raise InputError(
                f"critic_only can't take an item out of {nested.label('observation', path)}, "
                "which is a Tuple.\nMake it a Dict, in a wrapper if need be."
            )
        return spaces.Tuple(left) if left else None
    return None if path in dropped else space
