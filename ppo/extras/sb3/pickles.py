"""Read the data in a pickle, and run none of it: every class and function it names is inert."""

import io
import pickle
from typing import Any

import numpy as np
from gymnasium import spaces


class Inert:
    """Stands for whatever a pickle would call, and only keeps what it is given."""

    name = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: object, **_: object) -> "Inert":
        self = super().__new__(cls)
        self.arguments, self.entries = arguments, {}
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def __call__(self, *arguments: object) -> "Inert":
        return Inert(*arguments)

    def extend(self, _: object) -> None:
        """Of a class like `list`."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": name})


def read_pickle(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def as_array(thing: Inert | float | list[int]) -> np.ndarray:
    """NumPy's arrays and scalars are rebuilt from their bytes, since its own way takes objects."""
    if not isinstance(thing, Inert):
        return np.asarray(thing)
    if thing.name == "scalar":
        (kind, data), shape, order = thing.arguments, (), "C"
    elif thing.name == "_frombuffer":
        data, kind, shape, order = thing.arguments[:4]
    else:
        _, shape, kind, is_fortran, data = thing.state
        order = "F" if is_fortran else "C"
    return np.frombuffer(data, _dtype(kind)).reshape(shape, order="F" if order == "F" else "C")


def as_dict(thing: Inert | dict[str, Any]) -> dict[str, Any]:
    return thing.entries if isinstance(thing, Inert) else thing


def as_space(thing: Inert) -> spaces.Space:
    """Of Gymnasium's or of old Gym's."""
    fields = thing.state
    if np.any(as_array(fields.get("start", 0))):
        raise ValueError(f"it has a {thing.name} space that doesn't start at 0")
    match thing.name:
        case "Box":
            low, high = as_array(fields["low"]), as_array(fields["high"])
            return spaces.Box(low, high, low.shape, _dtype(fields["dtype"]).type)
        case "Discrete":
            return spaces.Discrete(int(as_array(fields["n"])))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(as_array(fields["nvec"]))
        case "MultiBinary":
            return spaces.MultiBinary(as_array(fields["n"]).tolist())
        case "Dict":
            return spaces.Dict([(k, as_space(v)) for k, v in as_dict(fields["spaces"]).items()])
    raise ValueError(f"it has a space of the class {thing.name}")


def _dtype(thing: Inert) -> np.dtype:
    dtype = np.dtype(str(thing.arguments[0])).newbyteorder(thing.state[1])
    if dtype.kind not in "biuf":
        raise ValueError(f"it has an array of {dtype}")
    return dtype
