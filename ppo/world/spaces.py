"""Observations as a model's states, and actions as its inputs.

A Box observation is a state as it is. Any other is one vector of numbers, with categories one-hot,
and then the action mask if the environment gives one apart from the observation.
"""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from ppo.errors import InputError
from ppo.interfaces import Action, Observation
from ppo.nn.batches import to_numpy
from ppo.spaces import tree
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import Leaf, ObservationLayout
from ppo.utils.nested import map_leaves, nest
from ppo.vector.masks import mask_leaf


class WorldSpaces:
    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, masked: bool = False
    ) -> None:
        self.seen = seen = ObservationLayout(observation_space)
        self.layout = layout = ActionLayout(action_space)
        self.observations, self.actions, self.masked = seen.space, layout.space, bool(masked)
        self.is_plain = isinstance(seen.space, spaces.Box) and not (seen.has_image or masked)
        bounds = [*map(_bounds, seen.leaves), np.tile([[0], [1]], layout.mask_size * self.masked)]
        self.bounds, ends = np.hstack(bounds), np.cumsum([b.shape[1] for b in bounds]).tolist()
        self._columns = [slice(a, b) for a, b in zip([0, *ends], ends, strict=False)]
        self.obs_size = ends[-1]
        self.state_shape = seen.leaves[0].shape if self.is_plain else (self.obs_size,)
        self._mask_leaf = None if masked else mask_leaf(seen, layout)
        self.has_masks = self.masked or self._mask_leaf is not None
        self.is_discrete = isinstance(self.actions, spaces.Discrete)
        # The numbers that stand for an action in a network or a plan.
        self.action_size = layout.mask_size if self.is_discrete else layout.width
        self.action_shape = (layout.width,) if layout.is_nested else layout.leaves[0].shape

    def states_of(self, leaves: Sequence[np.ndarray], masks: ArrayLike | None) -> np.ndarray:
        """From a batch of each leaf of the observations."""
        if masks is not None and not self.has_masks:
            raise InputError(
                "these environments have action masks: make the model with masked=True."
            )
        if self.is_plain:
            return leaves[0]
        states = np.ones((len(leaves[0]), self.obs_size), np.float32)
        for leaf, columns, values in zip(self.seen.leaves, self._columns, leaves, strict=False):
            states[:, columns] = _numbers(leaf, values)
        if self.masked and masks is not None:
            states[:, self._columns[-1]] = to_numpy(masks)
        return states

    def observe(self, states: np.ndarray) -> Observation:
        """The nearest observations. A plain Box's stay between its whole numbers."""
        if self.is_plain:
            return self.shape_obs(states)
        pairs = zip(self.seen.leaves, self._columns, strict=False)
        leaves = [_nearest(leaf, states[:, columns]) for leaf, columns in pairs]
        if (k := self._mask_leaf) is not None:
            leaves[k] = self.masks_in(states).reshape(leaves[k].shape).astype(leaves[k].dtype)
        return nest(self.observations, leaves)

    def snapped(self, states: np.ndarray) -> np.ndarray:
        """The states of the nearest observations: a model has never seen half a category."""
        if self.is_plain:
            return self.shape_obs(states)
        masks = self.masks_in(states) if self.masked else None
        return self.states_of(self.seen.split(self.observe(states)), masks)

    def masks_in(self, states: np.ndarray) -> np.ndarray:
        """What is more likely allowed than not, and in each column at least the likeliest."""
        scores = states[..., self._columns[-1 if self._mask_leaf is None else self._mask_leaf]]
        scores = scores[..., 1::2] if scores.shape[-1] > self.layout.mask_size else scores
        widths = self.layout.mask_widths
        parts = np.split(scores, widths[widths > 0].cumsum()[:-1], -1)
        return np.concatenate([x >= np.minimum(x.max(-1, keepdims=True), 0.5) for x in parts], -1)

    def allowed(self, flat: np.ndarray, states: np.ndarray) -> np.ndarray:
        """A choice that these states forbid gives way to the next one that they allow."""
        layout, masks, flat, first = self.layout, self.masks_in(states), flat.copy(), 0
        for column in np.flatnonzero(layout.mask_widths):
            columns, count = (
                slice(column, column + 1 + (column in layout.paired)),
                layout.mask_widths[column],
            )
            table, start = tuple(layout.choices[columns]), layout.offset[columns]
            chosen = np.ravel_multi_index(
                tuple(np.moveaxis(flat[..., columns] - start, -1, 0).astype(int)), table
            )
            ahead = (np.arange(count) - chosen[..., None]) % count
            nearest = np.where(masks[..., first : (first := first + count)], ahead, count).argmin(
                -1
            )
            flat[..., columns] = start + np.stack(np.unravel_index(nearest, table), -1)
        return flat

    def read_obs(self, obs: ArrayLike) -> np.ndarray:
        """A checked batch of states, as (rows, obs_size) float32."""
        array, shape = to_numpy(obs), self.state_shape
        if array.shape[1:] != shape or not array.ndim:
            raise InputError(f"got obs of shape {array.shape}, where a batch of {shape} is due.")
        return finite(array, "obs").reshape(len(array), self.obs_size)

    def read_actions(self, actions: Action, rows: int) -> np.ndarray:
        """A checked batch, as the environment would get it: (rows, width) float32."""
        if self.layout.is_nested and isinstance(actions, np.ndarray):
            actions = self.layout.to_batch(actions)
        flat = self.layout.flatten(map_leaves(to_numpy, actions), rows)
        return self.layout.bound(flat).astype(np.float32)

    def stored_actions(self, flat: np.ndarray) -> np.ndarray:
        """As a buffer keeps them. Those of a Dict or Tuple stay flat."""
        return flat if self.layout.is_nested else self.layout.to_batch(flat)

    def encode(self, flat: np.ndarray) -> np.ndarray:
        """(..., width) actions as the networks take them: one-hot, or the numbers themselves."""
        return flat == self.layout.low + np.arange(self.action_size) if self.is_discrete else flat

    def shape_obs(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(len(flat), *self.state_shape)


def _bounds(leaf: Leaf) -> np.ndarray:
    if isinstance(leaf.space, spaces.Box):
        return np.stack([leaf.space.low.ravel(), leaf.space.high.ravel()])
    return np.tile([[0], [1]], _counts(leaf).sum() if leaf.is_categorical else leaf.size)


def _counts(leaf: Leaf) -> np.ndarray:
    return np.broadcast_to(leaf.counts, leaf.shape).ravel()


def _numbers(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    if not leaf.is_categorical:
        return values.reshape(len(values), leaf.size)
    counts = _counts(leaf)
    choices = np.concatenate(list(map(np.arange, counts)))
    return (values - leaf.start).reshape(len(values), leaf.size).repeat(counts, 1) == choices


def _nearest(leaf: Leaf, numbers: np.ndarray) -> np.ndarray:
    if leaf.is_categorical:
        parts = np.split(numbers, _counts(leaf).cumsum()[:-1], axis=1)
        numbers = np.stack([part.argmax(1) for part in parts], 1)
        numbers = numbers.reshape(len(numbers), *leaf.shape) + leaf.start
    elif leaf.dtype.kind != "f":
        numbers = np.rint(numbers)
    return numbers.astype(leaf.dtype).reshape(len(numbers), *leaf.shape)


def finite(values: ArrayLike, name: str) -> np.ndarray:
    array = to_numpy(values)
    if array.dtype.kind not in "biuf" or not tree.is_finite(array).all():
        raise InputError(f"{name} must hold finite numbers only.")
    return array.astype(np.float32)
