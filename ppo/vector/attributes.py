"""The values of `set_attr` as plain data and arrays, which a checkpoint can hold, and back.

A class is stored by its name, and looked for only among the modules that are already imported.
"""

import contextlib
import dataclasses
import enum
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ppo.errors import InputError
from ppo.interfaces import State
from ppo.redaction import missing_secrets, redacted
from ppo.utils.nested import Nested
from ppo.utils.plain import pack

KIND = "ppo.kind"
STORABLE = "plain data, arrays, tensors, and dataclasses, named tuples or enums of these"


def storable(attributes: dict[str, list[object]], home: str) -> State:
    """Those of the attributes that can be stored and hold no secret."""
    state = {}
    for name, values in attributes.items():
        with contextlib.suppress(TypeError):
            state[name] = stored_values(values, home)
    secrets = {name for name, kept in redacted(state).items() if missing_secrets(kept, name)}
    return {name: kept for name, kept in state.items() if name not in secrets}


def stored_values(values: list[object], home: str) -> list[object]:
    """One for each copy, or one for all if they share it."""
    is_shared = all(value is values[0] for value in values)
    return stored(values[:1] if is_shared else values, home)


def restored_values(name: str, kept: list[object], home: str) -> list[object]:
    try:
        return restored(kept, home)
    except LookupError as error:
        raise InputError(
            f"this run's set_attr({name!r}) holds a {error.args[0]}, and no such class is "
            "imported.\nImport or define it under that name before resuming."
        ) from None


def stored(value: Any, home: str) -> Nested:
    """A copy, or a TypeError. Tensors on the environments' device, `home`, will follow it."""
    torch = sys.modules.get("torch")  # whoever has made a tensor has imported it
    if torch and torch.is_tensor(value):
        wide = value.float() if value.dtype == torch.bfloat16 else value  # which NumPy lacks
        device = None if value.device.type == torch.device(home).type else str(value.device)
        array, dtype = stored(wide.numpy(force=True), home), str(value.dtype).removeprefix("torch.")
        return {KIND: "tensor", "array": array, "dtype": dtype, "device": device}
    if (parts := _parts(value)) is not None:
        name = f"{type(value).__module__}:{type(value).__qualname__}"
        if _find_class(name) is None:
            raise TypeError(f"{type(value).__name__} is not defined at the top of a module")
        return {KIND: "object", "class": name, "parts": stored(parts, home)}
    if isinstance(value, Path):
        return {KIND: "path", "text": str(value)}
    if type(value) is set:
        return {KIND: "set", "items": stored(list(value), home)}
    if type(value) in (list, tuple):
        return type(value)(stored(item, home) for item in value)
    if isinstance(value, dict):
        pack(list(value), "", {})
        return {key: stored(inner, home) for key, inner in value.items()}
    value = str(value) if isinstance(value, np.str_) else value
    pack(value, "", {})
    return value.copy() if isinstance(value, np.ndarray) else value


def restored(value: Nested, home: str) -> Any:
    """Raises LookupError for a class that this program lacks."""
    if isinstance(value, list | tuple):
        return type(value)(restored(item, home) for item in value)
    if not isinstance(value, dict):
        return value.copy() if isinstance(value, np.ndarray) else value
    value = {key: restored(inner, home) for key, inner in value.items()}
    match value.get(KIND):
        case "tensor":
            import torch

            device = value["device"] if torch.cuda.is_available() else value["device"] and "cpu"
            dtype = getattr(torch, value["dtype"])
            return torch.tensor(value["array"], dtype=dtype, device=device or home)
        case "object":
            return _rebuilt(value["class"], value["parts"])
        case "path":
            return Path(value["text"])
        case "set":
            return set(value["items"])
    return value


def _parts(value: Any) -> Nested:
    """What an enum's member, a named tuple or a dataclass is made of. None for anything else."""
    if isinstance(value, enum.Enum):
        return [value.value]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return fields | getattr(value, "__dict__", {})  # with what `__post_init__` has added
    return None


def _rebuilt(name: str, parts: Nested) -> object:
    kind = _find_class(name)
    if kind and issubclass(kind, enum.Enum | tuple):
        return kind(*parts)
    if not hasattr(kind, "__dataclass_fields__"):
        raise LookupError(name)
    value = object.__new__(kind)  # `__post_init__` has already had its effect
    for field, part in parts.items():
        object.__setattr__(value, field, part)
    return value


def _find_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
