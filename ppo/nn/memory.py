"""What a recurrent policy remembers while it plays."""

import torch
from torch import Tensor

from ppo.interfaces import Observation


class Memory:
    """One row for each copy. Where `agents` take turns in a copy, each has its own part of it."""

    def __init__(self, size: int, copies: int, agents: int = 1) -> None:
        self.table = torch.zeros(copies, agents * size, dtype=torch.float32, device="cpu")
        self._parts = self.table.view(copies, agents, size)

    def read(self, states: Observation, copies: Tensor | None = None) -> Tensor:
        """(rows, size), of whoever has these states: in all the copies, or in those given."""
        return self._parts[self._index(states, copies)]

    def write(self, states: Observation, memory: Tensor, copies: Tensor | None = None) -> None:
        self._parts[self._index(states, copies)] = memory.to(self.table)

    def _index(self, states: Observation, copies: Tensor | None) -> tuple[Tensor | slice, ...]:
        if self._parts.shape[1] == 1:
            return slice(None) if copies is None else copies, 0  # type: ignore[return-value]
        return torch.arange(len(self.table)) if copies is None else copies, states["agent"]
