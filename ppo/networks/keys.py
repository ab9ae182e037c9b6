"""The parts of an observation that a setting names by key. Dots join nested keys: `arm.angle`."""

from collections.abc import Collection, Sequence

from gymnasium import spaces

from ppo.errors import InputError, suggest
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import KeyPath, label


def named_paths(
    layout: ObservationLayout, setting: str, keys: bool | Sequence[str]
) -> frozenset[KeyPath]:
    """The paths of the leaves at or beneath these keys. True names them all."""
    if isinstance(keys, bool):
        return frozenset(leaf.path for leaf in layout.leaves if keys)
    beneath: dict[str, list[KeyPath]] = {}
    for leaf in layout.leaves:
        for depth in range(1, len(leaf.path) + 1):
            beneath.setdefault(".".join(map(str, leaf.path[:depth])), []).append(leaf.path)
    for key in keys:
        if not beneath:
            raise InputError(
                f"{setting} names the key {key!r}, but the observation is a {layout.space}, which "
                "has no keys.\nLeave the key out, or make the observation a Dict."
            )
        if key not in beneath:
            nested = [name for name in beneath if name.endswith(f".{key}")]
            hint = f" Did you mean {nested[0]}?" if nested else suggest(key, beneath)
            raise InputError(
                f"{setting} names {key!r}, which is no key of the observation.{hint}\n"
                f"Its keys are {', '.join(beneath)}."
            )
    return frozenset(path for key in keys for path in beneath[key])


def actor_layout(layout: ObservationLayout, critic_only: Collection[KeyPath]) -> ObservationLayout:
    """What is left for the actor. Each leaf keeps its path."""
    space = _without(layout.space, critic_only, ())
    if space is None:
        raise InputError("critic_only names every key of the observation: leave the actor one.")
    return ObservationLayout(space)


def _without(
    space: spaces.Space, dropped: Collection[KeyPath], path: KeyPath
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
                f"critic_only can't take an item out of {label('observation', path)}, which is a "
                "Tuple.\nMake it a Dict, in a wrapper if need be."
            )
        return spaces.Tuple(left) if left else None
    return None if path in dropped else space
