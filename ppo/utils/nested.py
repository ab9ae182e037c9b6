"""Arrays or tensors in nested dicts and tuples, whose first axis is rows or time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError

Nested: TypeAlias = Any  # a leaf, or a mapping or tuple of nested values
KeyPath: TypeAlias = tuple[Any, ...]


def map_leaves(function: Callable[..., object], *trees: Nested) -> Nested:
    """Apply `function` to the matching leaves of trees that have one structure. None stays None."""
    first = trees[0]
    if isinstance(first, Mapping):
        if any(not isinstance(tree, Mapping) or tree.keys() != first.keys() for tree in trees[1:]):
            raise ValueError("their keys differ")
        parts = {key: map_leaves(function, *(tree[key] for tree in trees)) for key in first}
        return DictBatch(parts) if isinstance(first, DictBatch) else parts
    if isinstance(first, tuple):
        items = (map_leaves(function, *parts) for parts in zip(*trees, strict=True))
        return TupleBatch(items) if isinstance(first, TupleBatch) else tuple(items)
    return None if first is None else function(*trees)


def walk(tree: Nested, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Nested]]:
    """Every leaf, with the keys that lead to it. Gymnasium's spaces are such trees too."""
    parts = tree.spaces if isinstance(tree, spaces.Dict | spaces.Tuple) else tree
    if isinstance(parts, Mapping | tuple):
        for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            yield from walk(part, (*path, key))
    else:
        yield path, tree


def nest(space: spaces.Space, leaves: Iterable[Nested], *, batch: bool = False) -> Nested:
    """Put one value for each leaf back into the structure of `space`. A batch can pick rows."""
    # No closure that calls itself: that cycle would keep a minibatch's frames until a collection.
    remaining = iter(leaves)
    if isinstance(space, spaces.Dict):
        parts = {key: nest(part, remaining, batch=batch) for key, part in space.spaces.items()}
        return DictBatch(parts) if batch else parts
    if isinstance(space, spaces.Tuple):
        items = [nest(part, remaining, batch=batch) for part in space.spaces]
        return TupleBatch(items) if batch else tuple(items)
    return next(remaining)


def rows(tree: Nested, index: object) -> Nested:
    return map_leaves(lambda leaf: leaf[index], tree)


def pick(tree: Nested, root: str, path: KeyPath) -> Nested:
    try:
        for key in path:
            tree = tree[key]
    except (LookupError, TypeError):
        raise InputError(f"no {label(root, path)}, which its space has") from None
    return tree


def label(root: str, path: KeyPath) -> str:
    """How Python would index it: `observation['arm'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def _is_rows(key: object) -> bool:
    """An array or a tensor. A numpy scalar may be a key."""
    return hasattr(key, "__array__") and not isinstance(key, np.generic)


class DictBatch(dict[object, Nested]):
    """A dict of batches. Indexing it with a tensor, an array or a slice picks rows of each."""

    def __getitem__(self, key: object) -> Nested:
        picks_rows = _is_rows(key) or isinstance(key, slice)
        return rows(self, key) if picks_rows else super().__getitem__(key)


class TupleBatch(tuple[Nested, ...]):
    """A tuple of batches. Indexing it with a tensor or an array picks rows of each."""

    def __getitem__(self, key: Nested) -> Nested:
        return rows(self, key) if _is_rows(key) else super().__getitem__(key)
