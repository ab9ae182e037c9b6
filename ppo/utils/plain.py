"""Nested plain data and arrays as strict JSON, and back."""

import math
from typing import Any

import numpy as np


def pack(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """`value` as strict JSON, with its arrays moved to `arrays`. Raises TypeError for objects."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        while name in arrays:
            name += "+"
        arrays[name] = np.asarray(value, order="C")  # safetensors miswrites any other order
        return {"$array" if isinstance(value, np.ndarray) else "$scalar": name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        items = [pack(item, f"{name}/{i}", arrays) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if not isinstance(value, dict):
        raise TypeError(f"a {type(value).__name__} can't be saved")
    if all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {k: pack(v, f"{name}/{k}" if name else k, arrays) for k, v in value.items()}
    return {"$dict": pack([list(pair) for pair in value.items()], name, arrays)}


def unpack(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    # An array is given out once, so that a file can't describe more data than it holds.
    match value:
        case {"$array": name}:
            return arrays.pop(name)
        case {"$scalar": name}:
            return arrays.pop(name)[()]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(unpack(items, arrays))
        case {"$dict": pairs}:
            return dict(unpack(pairs, arrays))
        case dict():
            return {key: unpack(inner, arrays) for key, inner in value.items()}
        case list():
            return [unpack(inner, arrays) for inner in value]
    return value


def can_pack(value: object) -> bool:
    try:
        pack(value, "", {})
    except TypeError:
        return False
    return True
