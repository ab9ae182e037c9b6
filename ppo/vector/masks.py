"""Where action masks are found: from a method, or else in the info, or else in the observation."""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import spaces

from ppo.interfaces import Array
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.tree import Pairs
from ppo.utils.nested import Nested

MASK_METHOD = "action_masks"
MASK_KEYS = "action_mask", "action_masks"
GIVEN, OBSERVED = 1, 2  # flags for where masks were found: apart from the observation, or in it


def mask_key(info: object) -> str | None:
    """The key under which an info, or a dict of batched ones, has a mask."""
    if isinstance(info, dict):
        for key in MASK_KEYS:
            if key in info:
                return key
    return None


def mask_in(info: Nested) -> Nested:
    """One environment's mask, or None."""
    return info[key] if (key := mask_key(info)) else None


def mask_leaf(observations: ObservationLayout, actions: ActionLayout) -> int | None:
    """Which leaf of the observation is a mask, by its key and its size."""
    for k, leaf in enumerate(observations.leaves if observations.is_nested else ()):
        if leaf.path[-1] in MASK_KEYS and leaf.size == actions.mask_size:
            return k
    return None


def masked_actions(
    observations: ObservationLayout, space: spaces.Space, first_mask: Callable[[], Nested]
) -> ActionLayout:
    """Whether two choices are masked in pairs decides the size of a buffer, and only a mask tells.

    So for such a space, `first_mask` resets the environment and gives that of one copy.
    """
    actions = ActionLayout(space)
    if not may_be_paired(actions):
        return actions
    paired = ActionLayout(as_pairs(actions.space))
    if mask_leaf(observations, actions) is not None:
        return actions
    if mask_leaf(observations, paired) is not None:
        return paired
    with contextlib.suppress(Exception, SystemExit):  # the run's first reset reports any fault
        return paired if is_over_pairs(first_mask(), actions) else actions
    return actions


def may_be_paired(actions: ActionLayout) -> bool:
    return actions.width == 2 and type(actions.space) is spaces.MultiDiscrete


def as_pairs(space: Nested) -> Pairs:
    return Pairs(space.nvec, space.dtype, start=space.start)


def is_over_pairs(mask: Nested, actions: ActionLayout) -> bool:
    """Whether one mask is a table, or is flat and can only be one. For 2 x 2, a list has parts."""
    if math.prod(table := tuple(actions.choices)) == sum(table):
        return getattr(mask, "shape", None) == table
    return np.shape(mask) in (table, (math.prod(table),))


def as_masks(values: Nested) -> Nested:
    """From a batch of that leaf, as an array or a tensor. A row of zeros rules nothing out."""
    allowed = values.reshape(values.shape[0], -1) != 0
    return allowed | ~allowed.any(1)[:, None]


class MaskFinder:
    """Looks in the three places, in order, for one environment or for a batch of them."""

    def __init__(
        self,
        observations: ObservationLayout,
        actions: ActionLayout,
        in_info: Callable[[Nested], Nested] = mask_in,
    ) -> None:
        self._has_choices, self._in_info = bool(actions.mask_size), in_info
        self._leaf = mask_leaf(observations, actions)
        self.found = 0  # the places that have had a mask, as flags

    def find(self, method: object, info: object, leaves: Sequence[Array]) -> Nested:
        """The mask as it was given, or None. `method` is the attribute `action_masks`, if any."""
        if not self._has_choices:
            return None
        if method is not None:
            self.found |= GIVEN
            return method() if callable(method) else method
        if (mask := self._in_info(info)) is not None:
            self.found |= GIVEN
            return mask
        if self._leaf is not None:
            self.found |= OBSERVED
            return as_masks(leaves[self._leaf])
        return None
