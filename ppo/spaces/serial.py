"""Spaces as plain data, for files."""

import numpy as np
from gymnasium import spaces

from ppo.interfaces import State
from ppo.spaces import tree
from ppo.spaces.missions import Missions
from ppo.spaces.padded import FLAGS_OF, Padded, units
from ppo.utils.nested import KeyPath


def encode_space(space: spaces.Space) -> State:
    """Dicts, lists and arrays that describe `space`, key order and infinite bounds included."""
    match space:
        case spaces.Box():
            return {"kind": "Box", "low": space.low, "high": space.high}
        case Missions():
            return {"kind": "Missions", "sentences": space.sentences}
        case spaces.Discrete():
            return {"kind": "Discrete", "n": np.asarray(space.n), "start": np.asarray(space.start)}
        case spaces.MultiDiscrete():
            kind = "Pairs" if isinstance(space, tree.Pairs) else "MultiDiscrete"
            return {"kind": kind, "nvec": space.nvec, "start": space.start}
        case spaces.MultiBinary():
            # A whole array and not its shape, so that a file can't claim more than it holds.
            return {"kind": "MultiBinary", "zeros": np.zeros(space.shape, np.int8)}
        case spaces.Tuple():
            return {"kind": "Tuple", "parts": [encode_space(part) for part in space.spaces]}
        case spaces.Dict():
            parts = [[key, encode_space(part)] for key, part in space.spaces.items()]
            if isinstance(space, Padded):
                return {"kind": "Padded", "parts": parts, "stack": space.stack}
            return {"kind": "Dict", "parts": parts}
    raise TypeError(f"can't store {space}")


def decode_space(data: State) -> spaces.Space:
    match data["kind"]:
        case "Box":
            return spaces.Box(data["low"], data["high"], data["low"].shape, data["low"].dtype)
        case "Missions":
            return Missions(data["sentences"])
        case "Discrete":
            return spaces.Discrete(
                data["n"].item(), start=data["start"].item(), **tree.dtype_keyword(data["n"])
            )
        case "MultiDiscrete" | "Pairs":
            kind = tree.Pairs if data["kind"] == "Pairs" else spaces.MultiDiscrete
            return kind(data["nvec"], data["nvec"].dtype, start=data["start"])
        case "MultiBinary":
            zeros = data["zeros"]
            return spaces.MultiBinary(zeros.size if zeros.ndim == 1 else zeros.shape)
        case "Tuple":
            return spaces.Tuple([decode_space(part) for part in data["parts"]])
        case "Dict" | "Padded":
            parts = [(key, decode_space(part)) for key, part in data["parts"]]
            return Padded(parts, data["stack"]) if "stack" in data else spaces.Dict(parts)
    raise ValueError(f"unknown kind of space {data['kind']!r}")


def outline(space: spaces.Space, *, bounds: bool) -> list[tuple[KeyPath, object]]:
    """What must be equal for one policy to fit two spaces, by leaf. A set may have any limit."""
    found: list[tuple[KeyPath, object]] = []
    for path, part in units(space):
        if not isinstance(part, Padded):
            found.append((path, (part.shape, *_extent(part, bounds))))
            continue
        for key in part:
            each = outline(part.contents[key], bounds=bounds) if key in FLAGS_OF else [((), key)]
            found += [((*path, key, *inner), ("each", kind)) for inner, kind in each]
    return found


def _extent(leaf: spaces.Space, bounds: bool) -> list[object]:
    if isinstance(leaf, spaces.Box) and not bounds:
        return ["Box"]
    return [np.asarray(value).tolist() for value in encode_space(leaf).values()]
