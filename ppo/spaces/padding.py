"""From the values of a Sequence or a Graph to the arrays of its `Padded` space."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError
from ppo.spaces import tree
from ppo.spaces.padded import EDGE_PRESENT, ELEMENTS, FLAGS_OF, LINKS, PRESENT, Padded, units
from ppo.utils.nested import KeyPath, label, pick

Arrays = dict[KeyPath, np.ndarray]  # by the path of their leaf in the padded space


def is_padded(space: Padded, value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() == space.spaces.keys()


def set_leaves(space: Padded, value: Any, batch: tuple[int, ...], name: str) -> list[Any]:
    """Of one set or a batch of them. Zeros fill them up to the largest, unless they came padded."""
    if is_padded(space, value):
        return [pick(value, name, path) for path in space.paths]
    arrays = _padded(space, _counted(value, batch[0], name) if batch else [value], name)
    return [arrays[path] if batch else arrays[path][0] for path in space.paths]


def _padded(space: Padded, sets: Sequence[Any], name: str) -> Arrays:
    each = [_graph_fields(one, name) if space.is_graph else {ELEMENTS: one} for one in sets]
    arrays: Arrays = {}
    for key, element in space.contents.items():
        root = f"{name}.{key}" if space.is_graph else name
        parts = dict(units(element))
        columns = [_columns(list(parts), fields[key], space.stack, root) for fields in each]
        arrays[FLAGS_OF[key],] = present = _flags([_length(one[0], root) for one in columns])
        for k, (path, part) in enumerate(parts.items()):
            given = [_counted(one[k], len(one[0]), label(root, path)) for one in columns]
            values = given[0] if len(given) == 1 else [x for one in given for x in one]
            for inner, array in _stacked(part, values, label(root, path)).items():
                arrays[key, *path, *inner] = _spread(array, present)
    if space.is_graph:
        arrays |= _links([fields[LINKS] for fields in each], arrays, name)
    return arrays


def _graph_fields(graph: Any, name: str) -> dict[str, Any]:
    if not isinstance(graph, tuple) or len(graph) != 3:
        raise InputError(f"{graph!r:.60} as {name}, where a GraphInstance is due")
    fields = zip(spaces.GraphInstance._fields, graph, strict=True)
    return {key: () if values is None else values for key, values in fields}


def _columns(paths: list[KeyPath], elements: Any, is_stacked: bool, name: str) -> list[Any]:
    """For each part of an element, its values in all the elements."""
    if paths == [()] or not _length(elements, name):
        return [elements] * len(paths)
    if isinstance(elements, Mapping) or (is_stacked and isinstance(elements, tuple)):
        return [pick(elements, name, path) for path in paths]
    return [[pick(one, name, path) for one in elements] for path in paths]


def _stacked(part: Any, values: Any, name: str) -> Arrays:
    if isinstance(part, Padded):
        return _padded(part, values, name)
    shape = len(values), *part.shape
    return {
        (): tree.as_numbers(values, shape, name) if len(values) else np.zeros(shape, part.dtype)
    }


def _links(each: list[Any], arrays: Arrays, graph: str) -> Arrays:
    name = f"{graph}.{LINKS}"
    present = _flags([_length(links, name) for links in each])
    if not np.array_equal(arrays.get((EDGE_PRESENT,), present), present):
        raise InputError(f"{name} and {graph}.edges of different lengths")
    every = np.zeros((*present.shape, 2), np.int32)
    for row, links, nodes in zip(every, each, arrays[PRESENT,].sum(1), strict=True):
        if count := len(links):
            links = tree.as_numbers(links, (count, 2), name)
            if not (fine := (links >= 0) & (links < nodes) & (links % 1 == 0)).all():
                offender = tree.first_offender(links, fine, name)
                raise InputError(f"{offender}, which is none of its {nodes} nodes")
            row[:count] = links
    return {(LINKS,): every, (EDGE_PRESENT,): present}


def _flags(counts: list[int]) -> np.ndarray:
    return np.arange(max(counts, default=0)) < np.array(counts, int)[:, None]


def _spread(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """The elements of all the rows, put in their places among zeros."""
    spread = np.zeros(present.shape + values.shape[1:], values.dtype)
    spread[present] = values
    return spread


def _length(values: Any, name: str) -> int:
    try:
        return len(values)
    except TypeError:
        raise InputError(f"{values!r:.60} as {name}, where a sequence is due") from None


def _counted(values: Any, count: int, name: str) -> Any:
    if _length(values, name) != count:
        raise InputError(f"{len(values)} of {name}, where {count} are due")
    return values
