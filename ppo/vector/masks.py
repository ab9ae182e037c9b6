"""Where action masks are found: from a method, or else in the info, or else in the observation."""

from collections.abc import Sequence

from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import Nested

MASK_METHOD = "action_masks"
MASK_KEYS = "action_mask", "action_masks"
# A policy from the first release may have learned without the masks that are found elsewhere.
RELEASED_MASK_KEYS = MASK_KEYS[:1]
# Flags for where masks were found: where that release looked too, and elsewhere.
IN_RELEASED_PLACE, IN_NEWER_PLACE = 1, 2


def mask_key(info: object, keys: Sequence[str]) -> str | None:
    """The key under which an info, or a dict of batched ones, has a mask."""
    if isinstance(info, dict):
        for key in keys:
            if key in info:
                return key
    return None


def mask_in(info: Nested, keys: Sequence[str]) -> Nested:
    """One environment's mask, or None."""
    return info[key] if (key := mask_key(info, keys)) else None


def mask_leaf(observations: ObservationLayout, actions: ActionLayout) -> int | None:
    """Which leaf of the observation is a mask, by its key and its size."""
    for k, leaf in enumerate(observations.leaves if observations.is_nested else ()):
        if leaf.path[-1] in MASK_KEYS and leaf.size == actions.mask_size:
            return k
    return None


def as_masks(values: Nested) -> Nested:
    """From a batch of that leaf, as an array or a tensor. A row of zeros rules nothing out."""
    allowed = values.reshape(values.shape[0], -1) != 0
    return allowed | ~allowed.any(1)[:, None]
