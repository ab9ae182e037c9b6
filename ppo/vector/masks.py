"""Where action masks are found: from a method, or else in the info."""

from collections.abc import Sequence

from ppo.utils.nested import Nested

MASK_METHOD = "action_masks"
MASK_KEYS = "action_mask", "action_masks"
# A policy from the first release may have learned without the masks that are found elsewhere.
RELEASED_MASK_KEYS = MASK_KEYS[:1]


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
