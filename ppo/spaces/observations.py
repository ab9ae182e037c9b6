"""How observations are stored, checked and turned into a network's inputs."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError, notice, suggest
from ppo.interfaces import Observation
from ppo.spaces import tree
from ppo.spaces.missions import Missions
from ppo.spaces.padded import (
    EDGE_PRESENT,
    EDGES,
    FLAGS_OF,
    LINKS,
    PRESENT,
    Limits,
    Padded,
    items,
    rebuilt,
    units,
)
from ppo.spaces.padding import is_padded, set_leaves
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

    set_axes = 0  # how many of its first axes count the elements of a set, and so may be any size
    flags: nested.KeyPath = ()  # in a set: the leaf that says which of its entries are there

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
            self.start, self._categories = np.asarray(space.start, np.int64), space
        self.width = sum(self.counts.ravel().tolist()) if self.is_categorical else self.size
        self.num_features = 0 if self.is_image else self.width  # in its layout's row of them
        numbers = np.uint8 if self.is_image and self.dtype == np.uint8 else np.float32
        self.state_dtype: type = np.int64 if self.is_categorical else numbers  # as a policy gets it

    @property
    def is_index(self) -> bool:
        """Whether it holds categories, flags or links, which are no numbers to compute with."""
        return self.state_dtype in (np.int64, np.bool_)

    def repeated(self, space: Any, flags: nested.KeyPath) -> Self:
        """Turn this leaf of one element into that of its whole set."""
        self.space, self.shape, self.size = space, space.shape, math.prod(space.shape)
        self.width, self.num_features = self.width * space.shape[0], 0
        self.set_axes, self.flags = self.set_axes + 1, self.flags or flags
        return self

    def convert(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """`value` as an array that this leaf's dtype can hold. A set may have any size."""
        shape = self.shape
        if isinstance(self.space, Missions):
            value = self.space.indices(value, self.name)
        if axes := self.set_axes:
            shape = _shape_of(value)[len(batch) :][:axes] + shape[axes:]
        array = tree.as_numbers(value, batch + shape, self.name)
        if self.dtype.kind != "f" and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                kept = np.asarray(array.astype(self.dtype) == array)
            if not kept.all():
                offender = tree.first_offender(array, kept, self.name)
                raise InputError(f"{offender}, which its space's {self.dtype} can't hold")
        return array

    def check_limit(self, values: np.ndarray) -> None:
        if self.flags and self.path == self.flags and values[..., self.shape[-1] :].any():
            what, owner = "edges" if self.path[-1] == EDGE_PRESENT else "elements", self.path[:-1]
            count, name = values.nonzero()[-1].max() + 1, nested.label("observation", owner)
            raise InputError(
                f"{count:,} {what} in {name}, past the limit of {self.shape[-1]:,} "
                f"(raise --max-{what})"
            )

    def padded(self, values: np.ndarray, flags: np.ndarray, grows: bool) -> np.ndarray:
        """A set's values that are flagged, padded to its limit, or beyond it if it `grows`."""
        if values.shape[: flags.ndim] != flags.shape:
            raise InputError(f"{self.name} of shape {values.shape}, with flags of {flags.shape}")
        axes = self.set_axes
        limits, sizes = self.shape[:axes], flags.shape[-axes:]
        sizes = tuple(map(max, limits, sizes)) if grows else limits
        padded = self.blank(flags.shape[:-axes] + sizes + self.shape[axes:])
        there = flags.nonzero()
        padded[there] = values[there]
        return padded

    def blank(self, shape: tuple[int, ...]) -> np.ndarray:
        """Zeros, or the first category: for padding, and for what nobody is going to look at."""
        return np.full(shape, self.start if self.is_categorical else 0, self.dtype)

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
        return f"{offender}, outside {self._categories}" if self.is_categorical else offender

    def write_features(self, values: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` (rows, width): one-hot for categories, else the numbers themselves."""
        if not self.is_categorical:
            out[:] = values.reshape(out.shape)
            return
        counts = self.counts.ravel()
        # A value out of range must not index out of bounds here; `complaint` reports it.
        chosen = (values - self.start).reshape(len(out), self.size).astype(np.int64) % counts
        out[:] = 0
        out[np.arange(len(out))[:, None], counts.cumsum() - counts + chosen] = 1


class SetPart(NamedTuple):
    """One Sequence or Graph of an observation."""

    path: nested.KeyPath
    space: Padded
    name: str


def _leaves_of(space: spaces.Space, path: nested.KeyPath = ()) -> Iterator[Leaf]:
    for inner, part in units(space, path):
        if not isinstance(part, Padded):
            yield Leaf(inner, part)
            continue
        for key in part:
            whole: Any = part[key]
            flags = (*inner, EDGE_PRESENT if key == LINKS else FLAGS_OF.get(key, key))
            if key in part.contents:
                leaves = list(_leaves_of(part.contents[key], (*inner, key)))
            else:
                leaves = [Leaf((*inner, key), spaces.Box(0, 1, whole.shape[1:], whole.dtype))]
                leaves[0].state_dtype = np.int64 if key == LINKS else np.bool_
            for leaf, (_, repeated) in zip(leaves, nested.walk(whole), strict=True):
                yield leaf.repeated(repeated, flags)


class ObservationLayout:
    """An observation space as a list of leaves, of which each Sequence or Graph has several.

    Those that are neither images nor in such a set form one row of features.
    """

    def __init__(self, space: spaces.Space, limits: Limits | None = None) -> None:
        self.left_out: list[str] = []
        self.space = tree.plain_space(space, "observation", self.left_out, limits)
        self.leaves, self._units = list(_leaves_of(self.space)), list(units(self.space))
        self.sets = [
            SetPart(path, part, nested.label("observation", path))
            for path, part in self._units
            if isinstance(part, Padded)
        ]
        self.has_image = any(leaf.is_image for leaf in self.leaves)
        self.is_nested = isinstance(self.space, spaces.Dict | spaces.Tuple)
        ends = [0, *itertools.accumulate(leaf.num_features for leaf in self.leaves)]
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

    def convert(
        self, observation: Observation, batch: tuple[int, ...] = (), grows: bool = False
    ) -> list[np.ndarray]:
        """The checked leaves of one observation, or of a batch."""
        if not self.is_nested:
            return [self.leaves[0].convert(observation, batch)]
        given = []
        for path, part in self._units:
            value = nested.pick(observation, "observation", path)
            if isinstance(part, Padded):
                given += set_leaves(part, value, batch, nested.label("observation", path))
            else:
                given.append(value)
        arrays = [leaf.convert(x, batch) for leaf, x in zip(self.leaves, given, strict=True)]
        if not self.sets:
            return arrays
        found = {leaf.path: array for leaf, array in zip(self.leaves, arrays, strict=True)}
        for leaf in () if grows else self.leaves:
            leaf.check_limit(found[leaf.path])
        return [
            leaf.padded(x, found[leaf.flags], grows) if leaf.flags else x
            for leaf, x in zip(self.leaves, arrays, strict=True)
        ]

    def batch_shape(self, observation: Observation) -> tuple[int, ...]:
        """(rows,) for a batch, and () for one observation, which a set that isn't padded means."""
        for path, part in self._units:
            value = nested.pick(observation, "observation", path)
            if not isinstance(part, Padded):
                shape = _shape_of(value)
                return shape[:1] if shape and shape[1:] == part.shape else ()
            if is_padded(part, value):
                return np.shape(value[PRESENT])[:-1]
        return ()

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
            if leaf.num_features:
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

    def named_set(self, setting: str, key: str | bool) -> SetPart:
        """The one at this key, such as `shop.jobs` or `jobs`. True is the only one."""
        names = {".".join(map(str, one.path)) or "observation": one for one in self.sets}
        ending = [one for name, one in names.items() if key is True or name.endswith(f".{key}")]
        if key in names or len(ending) == 1:
            return names[str(key)] if key in names else ending[0]
        if not names:
            raise InputError(
                f"{setting} needs a Sequence or Graph, and the actor sees only {self.space}."
            )
        wrong = "" if key is True else f", and not {key!r}"
        raise InputError(f"{setting} must name one of {', '.join(names)}{wrong}.")

    def for_actor(self, critic_only: Collection[nested.KeyPath]) -> "ObservationLayout":
        """What is left without these leaves. Each of the others keeps its path."""
        if not critic_only:
            return self
        if (space := _without(self.space, critic_only, ())) is None:
            raise InputError("critic_only names every key of the observation: leave the actor one.")
        return ObservationLayout(space)


def _shape_of(value: Any) -> tuple[int, ...]:
    try:
        return np.shape(value)
    except ValueError:
        raise InputError("a ragged observation (is it the pair from reset()?)") from None


def _without(
    space: spaces.Space, dropped: Collection[nested.KeyPath], path: nested.KeyPath
) -> spaces.Space | None:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return None if path in dropped else space
    entries = [(key, _without(part, dropped, (*path, key))) for key, part in items(space)]
    kept = [(key, part) for key, part in entries if part is not None]
    lost = [key for key, part in entries if part is None]
    if not kept:
        return None
    if isinstance(space, Padded) and lost not in ([], [EDGES]):
        raise InputError(
            f"critic_only can't take {lost[0]!r} out of {nested.label('observation', path)}.\n"
            "Name all of it, its edges, or some of the keys of its elements."
        )
    # What is left of a Tuple is a Dict, whose keys are the indices that its items had.
    return spaces.Dict(kept) if lost and isinstance(space, spaces.Tuple) else rebuilt(space, kept)
