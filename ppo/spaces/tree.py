"""Rebuild a space from Gymnasium's own classes, and check the numbers that go in one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError
from ppo.spaces import padded
from ppo.spaces.missions import Missions, sentences_of
from ppo.utils.nested import KeyPath, label

LARGEST_FLOAT32 = np.finfo(np.float32).max


class UnsupportedSpaceError(InputError):
    """A space that can't be laid out as arrays of numbers."""


class Pairs(spaces.MultiDiscrete):
    """Two choices whose mask has an entry for each pair, so that the first limits the second."""

    def __repr__(self) -> str:
        return f"{super().__repr__()} with masks over pairs"


def plain_space(
    space: Any,
    root: str,
    left_out: list[str] | None = None,
    limits: padded.Limits | None = None,
    path: KeyPath = (),
) -> spaces.Space:
    """`space`, rebuilt from Gymnasium's own classes. Subclasses and old Gym's are known by name.

    With `left_out`, a Dict's entries that can't be learned from are dropped. Those that can vary
    are listed there. An observation's Sequence or Graph is padded, unless it already is.
    """
    kinds = {cls.__name__ for cls in type(space).__mro__}

    def inner(key: object, part: Any) -> spaces.Space:
        return plain_space(part, root, left_out, limits, (*path, key))

    if isinstance(space, padded.Padded | Pairs | Missions):
        return space
    if "Box" in kinds:
        low = _true_low(space) if root == "observation" else space.low
        return spaces.Box(low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0), **dtype_keyword(space))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype, start=getattr(space, "start", None))
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds and len(space.spaces):
        return spaces.Tuple([inner(*item) for item in enumerate(space.spaces)])
    if "Dict" in kinds and len(space.spaces):
        return _plain_dict(space, inner, left_out, label(root, path))
    limits = limits or padded.DEFAULT_LIMITS
    may_vary = root.startswith("observation") and limits.max_elements
    if may_vary and len(sentences := sentences_of(space)) > 1:
        return Missions(sentences)
    if may_vary and kinds & {"Sequence", "Graph"}:
        contents = {key: inner(key, part) for key, part in _contents(space) if part is not None}
        return padded.padded(contents, limits, getattr(space, "stack", "Graph" in kinds))
    raise UnsupportedSpaceError(
        f"{label(root, path)} is a {type(space).__name__} space, which holds no fixed-size array "
        "of numbers.\nConvert it to a Box, Discrete, MultiDiscrete or MultiBinary space in a "
        "wrapper, and pass that with --wrapper."
    )


def _contents(space: Any) -> list[tuple[str, Any]]:
    if hasattr(space, "node_space"):
        return [(padded.NODES, space.node_space), (padded.EDGES, space.edge_space)]
    return [(padded.ELEMENTS, space.feature_space)]


def _true_low(box: Any) -> np.ndarray:
    """For no bounds EnvPool gives C++'s `min()` and `max()`, but a float's `min()` is positive."""
    if box.low.dtype.kind != "f":
        return box.low
    limits = np.finfo(box.low.dtype)
    return np.where((box.low == limits.tiny) & (box.high == limits.max), limits.min, box.low)


def dtype_keyword(space: spaces.Space | np.ndarray) -> dict[str, Any]:
    # Older releases of Gymnasium have no dtype argument, and only int64.
    return {} if space.dtype == np.int64 else {"dtype": space.dtype}


def _plain_dict(
    space: spaces.Dict, plain: Callable[..., spaces.Space], left_out: list[str] | None, name: str
) -> spaces.Dict:
    kept, refused = [], []
    for key, part in space.spaces.items():
        try:
            kept.append((key, plain(key, part)))
        except UnsupportedSpaceError as error:
            if left_out is None:
                raise
            if len(sentences_of(part)) != 1:  # a mission that never varies tells nothing
                left_out.append(f"{name}[{key!r}] ({type(part).__name__})")
            refused.append(error)
    if not kept:
        raise refused[0]
    return spaces.Dict(kept)  # given as pairs, which keep their order


def as_numbers(value: object, shape: tuple[int, ...], name: str) -> np.ndarray:
    """`value` as an array of exactly `shape`. Axes of length one may differ; nothing broadcasts."""
    if type(value) is np.ndarray and value.shape == shape and value.dtype.kind in "biuf":
        return value
    try:
        array = np.asarray(value)
        if array.dtype == object:  # it may hold numbers, or rows of them, all the same
            array = np.asarray(array.tolist())
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{value!r:.60} as {name}, where numbers of shape {shape} are due")
    if array.shape != shape and array.squeeze().shape != tuple(n for n in shape if n != 1):
        raise InputError(f"{name} of shape {array.shape}, where {shape} is due")
    return array.reshape(shape)


def first_offender(values: np.ndarray, fine: np.ndarray, name: str) -> str:
    """Name the first entry of `values` that isn't `fine`: "NaN in observation[2]"."""
    index = tuple(np.argwhere(~fine)[0].tolist())
    number = "NaN" if np.isnan(values[index]) else f"{values[index]:g}"
    return f"{number} in {name}{list(index) if index else ''}"


def is_finite(values: np.ndarray) -> np.ndarray:
    """Finite in float32, in which the networks compute."""
    return np.abs(values) <= LARGEST_FLOAT32


def end_to_end(steps: np.ndarray) -> Any:
    """A view with up to three first axes as one. Numbers alone come as a memoryview.

    Between an environment's steps, that is indexed several times as quickly as an array.
    """
    assert steps.flags.c_contiguous  # or else it would be a copy
    if steps.ndim <= 3:
        return steps.reshape(-1).data
    return steps.reshape(math.prod(steps.shape[:3]), *steps.shape[3:])
