"""Any action space as a row of columns, each a categorical choice or a Gaussian number."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError
from ppo.interfaces import Action
from ppo.spaces import tree
from ppo.utils import nested

# An integer box with more values than this is treated as a number and rounded.
MAX_INTEGER_CHOICES = 32
# People write the dtype's largest number when they mean no bound.
UNBOUNDED = 1e18
UNBOUNDED_INTEGER = 2**31 - 1


class ActionLayout:
    """Flat actions are (rows, width) arrays in the environment's own units.

    For each column, `choices` is its number of categories, or 0 if it is Gaussian. A categorical
    action is `offset + index`, and a Gaussian one `offset + scale * z` for the network's z.
    A column takes `max(choices, 1)` of the network's outputs, and `choices` entries of a mask.
    But the two columns of `Pairs` have one part of a mask together, with an entry for each pair.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = tree.plain_space(space, "action")
        self.paths, self.leaves = zip(*nested.walk(self.space), strict=True)
        self.is_nested = isinstance(self.space, spaces.Dict | spaces.Tuple)
        columns = [_columns(leaf) for leaf in self.leaves]
        ends = np.cumsum([len(leaf_columns[0]) for leaf_columns in columns]).tolist()
        self.slices = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self.low, self.high, self.choices, self.offset, self.scale, self.whole = map(
            np.concatenate, zip(*columns, strict=True)
        )
        self.width = ends[-1]
        self.is_categorical = [bool(self.choices[leaf].all()) for leaf in self.slices]
        leaves = zip(self.leaves, self.slices, strict=True)
        self.paired = [columns.start for leaf, columns in leaves if isinstance(leaf, tree.Pairs)]
        self.mask_widths = self.choices.copy()  # of each column
        for first in self.paired:
            self.mask_widths[first : first + 2] = self.choices[first : first + 2].prod(), 0
        self.mask_size = sum(self.mask_widths.tolist())
        self.num_gaussian = int((self.choices == 0).sum())
        self.num_outputs = sum(self.choices.tolist()) + self.num_gaussian
        is_single = all(leaf.dtype == np.float32 for leaf in self.leaves)  # which spares a cast
        self._floor, self._ceiling = np.array([self.low, self.high], "f4" if is_single else "f8")
        self._rounds = bool((self.whole & (self.choices == 0)).any())

    def bound(self, flat: np.ndarray) -> np.ndarray:
        """The nearest actions that are in the space."""
        return self._bound(self._floor, self._ceiling, flat) if self.num_gaussian else flat

    def bounding(self, rows: int) -> Callable[[np.ndarray], np.ndarray]:
        """`bound` for a loop. Broadcasting would take twice as long as the rest."""
        if not self.num_gaussian:
            return self.bound
        return partial(self._bound, *np.repeat([[self._floor], [self._ceiling]], rows, axis=1))

    def _bound(self, floor: np.ndarray, ceiling: np.ndarray, flat: np.ndarray) -> np.ndarray:
        flat = np.minimum(np.maximum(flat, floor), ceiling)
        return np.where(self.whole, np.rint(flat), flat) if self._rounds else flat

    def draw_noise(
        self, rng: np.random.Generator, shape: tuple[int, ...], correlation: float = 0.0
    ) -> np.ndarray:
        """(*shape, width): uniform for categorical columns, standard normal for Gaussian ones.

        `correlation` is between neighbors on the first axis. Each draw keeps its distribution.
        """
        noise = np.empty((*shape, self.width), np.float32)
        gaussian = self.choices == 0
        noise[..., gaussian] = rng.standard_normal((*shape, self.num_gaussian), np.float32)
        noise[..., ~gaussian] = rng.random((*shape, self.width - self.num_gaussian), np.float32)
        if correlation:
            # A number drifts, and the draw behind a choice is held or else replaced.
            held = np.less(rng.random(noise.shape), correlation).astype(np.float32)
            old = np.where(gaussian, np.float32(correlation), held)
            new = np.where(gaussian, np.float32((1 - correlation**2) ** 0.5), 1 - held)
            for t in range(1, len(noise)):
                noise[t] = old[t] * noise[t - 1] + new[t] * noise[t]
        return noise

    def no_noise(self, shape: tuple[int, ...]) -> np.ndarray:
        """The noise that stands for the likeliest action: -1 for a choice, and 0 for a number."""
        return np.zeros((*shape, self.width), np.float32) - (self.choices > 0)

    def to_leaves(self, flat: np.ndarray) -> list[np.ndarray]:
        """A new batch for each leaf, in its own shape and dtype."""
        return [
            flat[:, columns].astype(leaf.dtype).reshape(len(flat), *leaf.shape)
            for leaf, columns in zip(self.leaves, self.slices, strict=True)
        ]

    def to_batch(self, flat: np.ndarray) -> Action:
        if not self.is_nested:
            return flat.astype(self.space.dtype).reshape(len(flat), *self.leaves[0].shape)
        return nested.nest(self.space, self.to_leaves(flat))

    def to_list(self, flat: np.ndarray) -> Action:
        """One action for each row, of the type that `space.sample()` gives."""
        space: Any = self.space
        if type(space) is spaces.Discrete:  # the usual cases skip the general machinery
            return flat.astype(space.dtype).ravel()
        if len(space.shape or ()) == 1:
            return flat.astype(space.dtype)
        batches = [
            [batch[i, ...] for i in range(len(flat))] if isinstance(leaf, spaces.Box) else batch
            for leaf, batch in zip(self.leaves, self.to_leaves(flat), strict=True)
        ]
        return [nested.nest(space, row) for row in zip(*batches, strict=True)]

    def listing(self, steps: np.ndarray) -> Callable[[int], Action]:
        """From t to the `to_list` of the bounded `steps[t]`, as they are at the call."""
        space, rows = self.space, steps.shape[1]
        if type(space) is not spaces.Discrete:
            bound = self.bounding(rows)
            return lambda t: self.to_list(bound(steps[t]))
        choices, scalar = tree.end_to_end(steps), cache(space.dtype.type)
        return lambda t: [*map(scalar, choices[t * rows : (t + 1) * rows])]

    def split(self, actions: Action) -> list[Action]:
        return [nested.pick(actions, "action", path) for path in self.paths]

    def flatten(self, actions: Action, rows: int) -> np.ndarray:
        """Check a batch of actions from outside, and lay it out flat. It is not bounded yet."""
        if self._are_plainly_fine(actions, rows):
            return actions.astype(float).reshape(rows, self.width)
        flat = np.empty((rows, self.width))
        try:
            for path, leaf, columns in zip(self.paths, self.leaves, self.slices, strict=True):
                name = nested.label("actions", path)
                batch = tree.as_numbers(self._batch_of(actions, path), (rows, *leaf.shape), name)
                flat[:, columns] = batch.reshape(rows, -1)
                fine = self._allowed(leaf, flat[:, columns], columns)
                if np.count_nonzero(fine) < fine.size:
                    offender = tree.first_offender(batch, fine.reshape(batch.shape), name)
                    raise InputError(f"{offender}, outside {leaf}")
        except InputError as error:
            raise InputError(f"got {error}.") from None
        return flat

    def _are_plainly_fine(self, actions: Action, rows: int) -> bool:
        """The usual cases, which need few of the checks that a cheap step would wait for."""
        space: Any = self.space
        if self.is_nested or type(actions) is not np.ndarray:
            return False
        if actions.shape != (rows, *space.shape) or actions.dtype.kind not in "iuf":
            return False
        if type(space) is spaces.Discrete and actions.dtype.kind != "f":
            each = actions.tolist()
            return self.low.item() <= min(each) and max(each) <= self.high.item()
        return type(space) is spaces.Box and not np.count_nonzero(np.isnan(actions))

    def _batch_of(self, actions: Action, path: nested.KeyPath) -> Action:
        if self.is_nested and isinstance(actions, list):  # one action an environment
            return [nested.pick(action, "action", path) for action in actions]
        return nested.pick(actions, "actions", path)

    def _allowed(self, leaf: spaces.Space, values: np.ndarray, columns: slice) -> np.ndarray:
        if isinstance(leaf, spaces.Box):  # clipped later
            return ~np.isnan(values)
        nearest = np.minimum(np.maximum(np.rint(values), self.low[columns]), self.high[columns])
        return nearest == values

    def convert_mask(self, mask: nested.Nested, batch: tuple[int, ...] = ()) -> np.ndarray:
        """A mask as booleans of shape (*batch, mask_size).

        It comes flat, or in the parts that `space.sample(mask)` takes, where None allows all.
        """
        if isinstance(mask, list) and not batch and mask and not np.isscalar(mask[0]):
            mask = tuple(mask)
        if _has_parts(mask, self.space):
            try:
                mask = np.concatenate(self._mask_parts(mask, batch), axis=-1)
            except (LookupError, TypeError, ValueError):
                raise InputError("an action mask whose parts aren't those of its space") from None
        if self.paired and np.shape(mask) == (*batch, *self.choices):
            mask = np.reshape(mask, (*batch, -1))
        return tree.as_numbers(mask, (*batch, self.mask_size), "an action mask") != 0

    def _mask_parts(self, mask: nested.Nested, batch: tuple[int, ...]) -> list[np.ndarray]:
        parts = []
        for path, columns in zip(self.paths, self.slices, strict=True):
            part = mask
            for key in path:
                part = part.get(key) if isinstance(part, Mapping) else part and part[key]
            size = int(self.mask_widths[columns].sum())
            parts += _arrays_in(part, batch) if size and part is not None else []
            parts += [np.ones((*batch, size))] if part is None else []
        return parts

    def has_choice(self, masks: np.ndarray) -> np.ndarray:
        """Whether each mask leaves every categorical column at least one action."""
        counts = self.mask_widths[self.mask_widths > 0]
        return np.asarray(np.logical_or.reduceat(masks, counts.cumsum() - counts, axis=-1).all(-1))

    def choose_evenly(self, flat: np.ndarray, masks: np.ndarray, uniform: np.ndarray) -> None:
        """Put into `flat` choices among all that the masks allow, by a draw for each column."""
        parts = np.split(masks, self.mask_widths.cumsum()[:-1], axis=1)
        for column in np.flatnonzero(self.mask_widths):
            counts = parts[column].cumsum(axis=1)
            draws = np.floor(uniform[:, column].astype(float) * counts[:, -1])
            columns = slice(column, column + 1 + (column in self.paired))
            index = np.unravel_index((counts <= draws[:, None]).sum(axis=1), self.choices[columns])
            flat[:, columns] = self.offset[columns] + np.transpose(index)


def _has_parts(mask: object, space: spaces.Space) -> bool:
    if isinstance(mask, Mapping):
        return True
    if isinstance(space, spaces.Discrete) or not isinstance(mask, tuple):
        return False
    return not all(np.isscalar(part) for part in mask)


def _arrays_in(part: nested.Nested, batch: tuple[int, ...]) -> list[np.ndarray]:
    if isinstance(part, tuple) and not np.isscalar(part[0]):
        return [array for inner in part for array in _arrays_in(inner, batch)]
    return [np.asarray(part).reshape(*batch, -1)]


def _columns(space: Any) -> Sequence[np.ndarray]:
    """low, high, choices, offset, scale and wholeness, for each number in one leaf."""
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape).ravel(), np.ones(space.shape).ravel()
    else:
        low = np.asarray(space.start, float).ravel()
        high = low + np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    whole = np.full(len(low), space.dtype.kind != "f")
    limit = np.where(whole, UNBOUNDED_INTEGER, UNBOUNDED)
    has_low, has_high = low > -limit, high < limit
    floor, ceiling = np.where(has_low, low, 0), np.where(has_high, high, 0)
    closed = has_low & has_high
    few = closed & (ceiling - floor < MAX_INTEGER_CHOICES) & (np.abs(floor) < 2**23)
    categorical = whole & few if isinstance(space, spaces.Box) else whole
    choices = np.where(categorical, ceiling - floor + 1, 0).astype(np.int64)
    # With one bound only, start a unit inside it.
    middle = np.where(closed, (floor + ceiling) / 2, floor + has_low + ceiling - has_high)
    scale = np.where(closed & (ceiling > floor) & ~categorical, (ceiling - floor) / 2, 1)
    offset = np.where(categorical, low, middle)
    # Keep the cast to the space's dtype from overflowing where a bound is infinite or near it.
    largest = 2.0**62 if space.dtype.kind != "f" else float(np.finfo(space.dtype).max)
    low, high = np.maximum(low, -largest), np.minimum(high, largest)
    return low, high, choices, offset.astype(np.float32), scale.astype(np.float32), whole
