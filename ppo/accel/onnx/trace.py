"""List the torch calls of one plain step. While they stay the same, so does its graph."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

READS = {"item", "tolist", "numpy", "equal", "allclose", "__contains__", "__repr__", "__format__"}
READS |= {"__array__", "__bool__", "__float__", "__index__", "__int__"}
PLAIN = bool, int, float, str, type(None), type(...), np.generic, torch.dtype, torch.device


class Trace(TorchFunctionMode):
    """It has every Python value that reaches a tensor, wherever that value is kept."""

    def __init__(self, known: Mapping[str, Tensor]) -> None:
        """The `known` tensors count by their names, and any other from outside by its values."""
        super().__init__()
        self._names: dict[int, object] = {id(x): (k, x.shape, x.dtype) for k, x in known.items()}
        self._made: list[Tensor] = []  # kept, so that no other gets their ids
        self._calls: list[object] = []
        self.outside = list(known.values())
        self.obstacle: str | None = None

    @property
    def digest(self) -> str:
        """The same in another process."""
        return hashlib.sha256(repr(self._calls).encode()).hexdigest()[:16]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in READS:
            self.obstacle = "it reads a tensor's value in Python"
        if kwargs.get("generator") is not None:
            self.obstacle = "it draws from a generator of its own"
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else (result,)
        if (made := [x for x in results if isinstance(x, Tensor)]) or result is None:
            self.note(getattr(func.__self__, "__name__", "") if name == "__get__" else name)  # type: ignore[attr-defined]
            self.note((args, kwargs, [x.dtype for x in made]))
            self._made += made
            for k, tensor in enumerate(made):
                self._names.setdefault(id(tensor), (len(self._calls), k))
        return result

    def note(self, value: object) -> None:
        self._calls.append(self._described(value))

    def _described(self, value: Any) -> object:
        if isinstance(value, Tensor):
            if id(value) not in self._names:
                self.outside.append(value)
                self._names[id(value)] = self._described(value.double().numpy(force=True))
            return self._names[id(value)]
        if isinstance(value, PLAIN):
            return value
        if isinstance(value, tuple | list):
            return [self._described(part) for part in value]
        if isinstance(value, dict):
            return self._described(list(value.items()))
        if isinstance(value, slice):
            return self._described((value.start, value.stop, value.step, slice.__name__))
        if isinstance(value, np.ndarray):
            return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        return repr(value) if isinstance(value, range) else type(value).__name__
