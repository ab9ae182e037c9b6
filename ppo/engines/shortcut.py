"""Repeat a compiled call without torch's checks, which take as long as a small network does."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ppo.utils.nested import Nested, map_leaves, walk


class GraphCall(NamedTuple):
    """One run of compiled code that has no effects in Python."""

    graph: Callable[..., Sequence[object]]
    args: Sequence[object]
    outputs: Sequence[object]


class Shortcut:
    """Holds for a single rollout or update, within which only the `inputs` change."""

    def __init__(self, call: GraphCall, inputs: Sequence[Tensor], result: Nested) -> None:
        self._graph, self._args, self._layouts = call.graph, list(call.args), _layouts(inputs)
        self._slots = [
            (slot, k)
            for slot, arg in enumerate(call.args)
            for k, x in enumerate(inputs)
            if x is arg
        ]
        sources = {id(tensor): k for k, tensor in enumerate([*inputs, *call.outputs])}
        # The result's structure, with an index in the place of each tensor.
        self._plan = map_leaves(lambda leaf: sources.get(id(leaf), leaf), result)
        self._is_flat = type(result) is dict and all(type(k) is int for k in self._plan.values())

    @classmethod
    def of(
        cls, call: GraphCall | None, inputs: Sequence[Tensor], result: Nested
    ) -> "Shortcut | None":
        """None unless the result is all text, and tensors that the graph takes or gives."""
        if call is None:
            return None
        known = {id(x) for x in (*inputs, *call.outputs) if isinstance(x, Tensor)}
        is_plain = all(id(x) in known or isinstance(x, str | None) for _, x in walk(result))
        return cls(call, inputs, result) if is_plain else None

    def __call__(self, inputs: Sequence[Tensor]) -> Nested:
        """The result, or None if the inputs aren't laid out as the first were."""
        if _layouts(inputs) != self._layouts:
            return None
        for slot, k in self._slots:
            self._args[slot] = inputs[k]
        values = [*inputs, *self._graph(*self._args)]
        if self._is_flat:
            return {name: values[k] for name, k in self._plan.items()}
        return map_leaves(lambda k: values[k] if type(k) is int else k, self._plan)


def _layouts(tensors: Sequence[Tensor]) -> list[object]:
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
