"""Keys through Minari, which sorts them, takes only text, and reads a slash as a folder."""

from collections.abc import Mapping

from gymnasium import spaces

from ppo.errors import InputError
from ppo.utils.nested import Nested


def as_stored(tree: Nested) -> Nested:
    """A space or its values, under keys that Minari can store."""
    if isinstance(tree, Mapping):
        parts = {_stored_key(key): as_stored(part) for key, part in tree.items()}
        if len(parts) < len(tree):
            raise InputError(f"Minari can't tell the keys {list(tree)} apart: rename one.")
        return _like(tree, parts)
    if isinstance(tree, tuple | spaces.Tuple):
        return _like(tree, tuple(map(as_stored, tree)))
    return tree


def restored(tree: Nested, keys: Nested) -> Nested:
    """Undo `as_stored`. `keys` is the tree as it was, with None for each leaf."""
    if isinstance(keys, tuple):
        return _like(tree, tuple(map(restored, tree, keys)))
    if not (keys and isinstance(tree, Mapping)):
        return tree
    rest = dict(tree.items())
    present = [key for key in keys if _stored_key(key) in rest]  # episodes differ in their infos
    parts = {key: restored(rest.pop(_stored_key(key)), keys[key]) for key in present}
    return _like(tree, parts | rest)


def _stored_key(key: object) -> str:
    if not isinstance(key, str | int) or key in ("", "."):
        raise InputError(f"Minari can't store the key {key!r}: rename it.")
    return str(key).replace("/", "%2F")


def _like(tree: Nested, parts: Nested) -> Nested:
    if isinstance(tree, spaces.Dict):
        return spaces.Dict(list(parts.items()))  # given as pairs, which keep their order
    return spaces.Tuple(parts) if isinstance(tree, spaces.Tuple) else parts
