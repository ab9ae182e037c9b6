"""Arrays in nested dicts and tuples, whose first axis is time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ppo.errors import InputError
from ppo.spaces.tree import KeyPath, label


def map_arrays(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the matching leaves of trees that have one structure."""
    first = trees[0]
    if isinstance(first, Mapping):
        if any(not isinstance(tree, Mapping) or tree.keys() != first.keys() for tree in trees):
            raise ValueError("their keys differ")
        return {key: map_arrays(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_arrays(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def arrays_in(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(tree, Mapping | tuple):
        for key, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from arrays_in(part, (*path, key))
    else:
        yield path, tree


def rows(tree: Any, index: Any) -> Any:
    return map_arrays(lambda array: array[index], tree)


def concatenate(trees: Sequence[Any]) -> Any:
    return map_arrays(lambda *parts: np.concatenate(parts), *trees)


def as_arrays(values: Any, name: str) -> Any:
    """Arrays of numbers, from arrays already or from a list with one entry a step."""
    try:
        if isinstance(values, list) and values and isinstance(values[0], Mapping | tuple):
            values = map_arrays(lambda *steps: list(steps), *values)
        tree = map_arrays(np.asarray, values)
    except (ValueError, TypeError) as error:
        raise InputError(f"the steps of {name} don't share one shape: {error}") from None
    for path, array in arrays_in(tree):
        if array.dtype.kind not in "biuf" or array.ndim == 0:
            raise InputError(f"{label(name, path)} must hold numbers, one entry a step.")
    return tree


def equal(first: Any, second: Any) -> bool:
    """Deep equality that also takes arrays, and counts NaN as equal to itself."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(equal, first, second))
    if isinstance(first, Mapping | list | tuple) or isinstance(second, Mapping | list | tuple):
        return False
    first, second = np.asarray(first), np.asarray(second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
