"""How observations are stored, checked and turned into a network's inputs."""

import copy
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError, notice, suggest
from ppo.interfaces import Observation
from ppo.spaces import padded, tree
from ppo.spaces.padded import EDGE_PRESENT, FLAGS_OF, LINKS, PRESENT, Limits, Padded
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

    def __init__(self, path: nested.KeyPath, space: Any, root: str = "observation") -> None:
        self.path, self.space = path, space
        self.name = nested.label(root, path)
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
        self.width *= not self.is_image  # in the row of features
        numbers = np.uint8 if self.is_image and self.dtype == np.uint8 else np.float32
        self.state_dtype: type = np.int64 if self.is_categorical else numbers  # as a policy gets it

    @property
    def is_index(self) -> bool:
        """Whether it holds categories, flags or links, which are no numbers to compute with."""
        return self.state_dtype in (np.int64, np.bool_)

    def within(self, owner: "SetLayout", path: nested.KeyPath, space: Any) -> "Leaf":
        """This leaf of an element, as that of the set which has it at `path`."""
        leaf, key = copy.copy(self), path[0]
        leaf.path, leaf.name = owner.path + path, nested.label(owner.name, path)
        flags = (
            (key, *self.flags)
            if self.flags
            else (EDGE_PRESENT if key == LINKS else FLAGS_OF.get(key, key),)
        )
        leaf.space, leaf.set_axes, leaf.flags = space, self.set_axes + 1, owner.path + flags
        leaf.shape, leaf.size, leaf.width = space.shape, math.prod(space.shape), 0
        return leaf

    def convert(self, value: Any, batch: tuple[int, ...] = (), grows: bool = False) -> np.ndarray:
        """`value` as an array that this leaf's dtype can hold. A set that `grows` has any size."""
        shape = self.shape
        if grows and (axes := self.set_axes):
            shape = np.shape(value)[len(batch) :][:axes] + shape[axes:]
        array = tree.as_numbers(value, batch + shape, self.name)
        if self.dtype.kind != "f" and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                kept = np.asarray(array.astype(self.dtype) == array)
            if not kept.all():
                offender = tree.first_offender(array, kept, self.name)
                raise InputError(f"{offender}, which its space's {self.dtype} can't hold")
        return array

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
        return f"{offender}, outside {self.space}" if self.is_categorical else offender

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


class SetLayout:
    """One Sequence or Graph of an observation: its leaves, and how values are padded into them."""

    def __init__(self, path: nested.KeyPath, space: Padded, root: str = "observation") -> None:
        self.path, self.space, self.name = path, space, nested.label(root, path)
        self.contents = {
            key: ObservationLayout(one, root=self.name + f".{key}" * space.is_graph)
            for key, one in space.contents.items()
        }
        inner = {(key, *x.path): x for key, one in self.contents.items() for x in one.leaves}
        self.leaves = []
        for within, part in nested.walk(space):
            if (leaf := inner.get(within)) is None:
                leaf = Leaf((), spaces.Box(0, 1, part.shape[1:], part.dtype))
                leaf.state_dtype = np.int64 if within == (LINKS,) else np.bool_
            self.leaves.append(leaf.within(self, within, part))

    def is_padded(self, value: object) -> bool:
        return isinstance(value, Mapping) and value.keys() == self.space.spaces.keys()

    def convert(self, value: Any, batch: tuple[int, ...], grows: bool) -> list[np.ndarray]:
        """The leaves. If it `grows`, they are as large as need be, and there is no limit."""
        if self.is_padded(value):
            start = len(self.path)
            given = [nested.pick(value, self.name, leaf.path[start:]) for leaf in self.leaves]
            return [
                leaf.convert(x, batch, grows) for leaf, x in zip(self.leaves, given, strict=True)
            ]
        if batch and _length(value, self.name) != batch[0]:
            raise InputError(f"{len(value)} of {self.name}, where {batch[0]} are due")
        each = [self._fields(one) for one in (value if batch else [value])]
        arrays: dict[str, list[np.ndarray]] = {}
        for key, layout in self.contents.items():
            columns = [self._columns(layout, fields[key]) for fields in each]
            present = self._flags(key, [_length(one[0], self.name) for one in columns], grows)
            arrays[key], arrays[FLAGS_OF[key]] = _spread(layout, columns, present, grows), [present]
        if self.space.is_graph:
            arrays |= self._links([fields[LINKS] for fields in each], arrays, grows)
        return [x if batch else x[0] for key in self.space for x in arrays[key]]

    def _fields(self, value: Any) -> dict[str, Any]:
        if not self.space.is_graph:
            return {padded.ELEMENTS: value}
        if not isinstance(value, tuple) or len(value) != 3:
            raise InputError(f"{value!r:.60} as {self.name}, where a GraphInstance is due")
        return {
            k: () if v is None else v
            for k, v in zip(spaces.GraphInstance._fields, value, strict=True)
        }

    def _columns(self, layout: "ObservationLayout", elements: Any) -> list[Any]:
        """For each part of an element, its values in all the elements."""
        if not layout.is_nested or isinstance(layout.space, Padded):
            return [elements]
        is_empty = not _length(elements, self.name)
        is_tuple = isinstance(layout.space, spaces.Tuple)
        if isinstance(elements, Mapping) or (self.space.stack and is_tuple and not is_empty):
            return [nested.pick(elements, layout.root, part.path) for part in layout.parts]
        return [[nested.pick(x, layout.root, part.path) for x in elements] for part in layout.parts]

    def _flags(self, key: str, counts: list[int], grows: bool) -> np.ndarray:
        limit, most = self.space.limit(FLAGS_OF[key]), max(counts, default=0)
        if most > limit and not grows:
            flag = "--max-edges" if key == padded.EDGES else "--max-elements"
            raise InputError(
                f"{most:,} {key} in {self.name}, past the limit of {limit:,} (raise {flag})"
            )
        return np.arange(max(limit, most)) < np.array(counts, int)[:, None]

    def _links(
        self, each: list[Any], arrays: dict[str, list[np.ndarray]], grows: bool
    ) -> dict[str, list[np.ndarray]]:
        name = f"{self.name}.{LINKS}"
        present = self._flags(padded.EDGES, [_length(links, name) for links in each], grows)
        if not np.array_equal(arrays.get(EDGE_PRESENT, [present])[0], present):
            raise InputError(f"{name} and {self.name}.edges of different lengths")
        every = np.zeros((*present.shape, 2), np.int32)
        for row, links, nodes in zip(every, each, arrays[PRESENT][0].sum(1), strict=True):
            if count := len(links):
                row[:count] = links = tree.as_numbers(links, (count, 2), name)
                if not (fine := (links == row[:count]) & (links >= 0) & (links < nodes)).all():
                    offender = tree.first_offender(links, fine, name)
                    raise InputError(f"{offender}, which is none of its {nodes} nodes")
        return {LINKS: [every], EDGE_PRESENT: [present]}


def _length(values: Any, name: str) -> int:
    try:
        return len(values)
    except TypeError:
        raise InputError(f"{values!r:.60} as {name}, where a sequence is due") from None


def _spread(
    layout: "ObservationLayout", columns: list[list[Any]], present: np.ndarray, grows: bool
) -> list[np.ndarray]:
    """The elements of all the rows, checked together and put in their places among blanks."""
    arrays, count = [], int(present.sum())
    for k, part in enumerate(layout.parts):
        values = columns[0][k] if len(columns) == 1 else [x for row in columns for x in row[k]]
        if isinstance(part, SetLayout):
            arrays += part.convert(values if count else (), (count,), grows)
        else:
            arrays.append(part.convert(values, (count,)) if count else np.zeros((0, *part.shape)))
    blanks = [
        leaf.blank(present.shape + x.shape[1:])
        for leaf, x in zip(layout.leaves, arrays, strict=True)
    ]
    for blank, values in zip(blanks, arrays, strict=True):
        blank[present] = values
    return blanks


class ObservationLayout:
    """An observation space as a list of leaves, of which each Sequence or Graph has several.

    Those that are neither images nor in such a set form one row of features.
    """

    def __init__(
        self, space: spaces.Space, limits: Limits | None = None, root: str = "observation"
    ) -> None:
        self.left_out: list[str] = []
        self.space, self.root = tree.plain_space(space, root, self.left_out, limits), root
        self.parts = [
            SetLayout(path, part, root) if isinstance(part, Padded) else Leaf(path, part, root)
            for path, part in padded.units(self.space)
        ]
        self.sets = [part for part in self.parts if isinstance(part, SetLayout)]
        self.leaves: list[Leaf] = [x for p in self.parts for x in getattr(p, "leaves", [p])]
        self.has_image = any(leaf.is_image for leaf in self.leaves)
        self.is_nested = isinstance(self.space, spaces.Dict | spaces.Tuple)
        ends = [0, *itertools.accumulate(leaf.width for leaf in self.leaves)]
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
        arrays = []
        for part in self.parts:
            value = nested.pick(observation, "observation", part.path)
            converted = part.convert(value, batch, grows)
            arrays += converted if isinstance(converted, list) else [converted]
        return arrays

    def batch_shape(self, observation: Observation) -> tuple[int, ...]:
        """(rows,) for a batch, and () for one observation, which a set that isn't padded means."""
        for part in self.parts:
            value = nested.pick(observation, "observation", part.path)
            if isinstance(part, Leaf):
                shape = np.shape(value)
                return shape[:1] if shape and shape[1:] == part.shape else ()
            if part.is_padded(value):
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
            if leaf.width:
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

    def named_set(self, setting: str, key: str | bool) -> SetLayout:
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


def _without(
    space: spaces.Space, dropped: Collection[nested.KeyPath], path: nested.KeyPath
) -> spaces.Space | None:
    if isinstance(space, spaces.Dict):
        entries = [(key, _without(part, dropped, (*path, key))) for key, part in space.items()]
        kept = [(key, part) for key, part in entries if part is not None]
        if not (kept and isinstance(space, Padded)):
            return spaces.Dict(kept) if kept else None
        if lost := [key for key, part in entries if part is None and key != padded.EDGES]:
            raise InputError(
                f"critic_only can't take {lost[0]!r} out of {nested.label('observation', path)}.\n"
                "Name all of it, its edges, or some of the keys of its elements."
            )
        return Padded(kept, space.stack)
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
