"""Give each copy of an environment its own arguments, since it may change them."""

import copy
from collections.abc import Mapping

import numpy as np

from ppo.utils.nested import Nested

# Anything larger is taken for a data set, of which a copy each might not fit in memory.
MAX_ITEMS, MAX_BYTES = 10_000, 2**20


def own_data(value: Nested, copies: dict[int, Nested] | None = None) -> Nested:
    """A copy of nested containers and arrays. Other objects, such as a connection, stay shared."""
    copies = {} if copies is None else copies  # by id, for a value that occurs twice or in itself
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is np.ndarray:
        return copies.setdefault(id(value), value if value.nbytes > MAX_BYTES else value.copy("K"))
    if not isinstance(value, dict | list | set | tuple) or len(value) > MAX_ITEMS:
        return value
    if isinstance(value, tuple):
        items = [own_data(item, copies) for item in value]
        return tuple(items) if type(value) is tuple else value
    if type(value).__module__ not in ("builtins", "collections"):  # it may be more than data
        return value
    own: Nested = copies.setdefault(id(value), copy.copy(value))
    if not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            own[key] = own_data(item, copies)
    return own


def collectors(kwargs: Mapping[str, object]) -> frozenset[str]:
    """The arguments that are empty containers: the caller passes those to have them filled."""
    return frozenset(
        name for name, value in kwargs.items() if isinstance(value, list | dict | set) and not value
    )
