"""Keep what a recurrent policy remembers through a rollout, wherever the policy acts."""

from typing import NamedTuple, Self

import numpy as np

from ppo.interfaces import Array
from ppo.vector.buffer import StepBuffer
from ppo.vector.env_info import EnvInfo, agent_leaf
from ppo.vector.stepper import turn_takers


class FirstMemory(NamedTuple):
    """What all the copies bring to a rollout. It can be sent to a worker."""

    size: int
    agents: int  # that take turns in a copy, each with a memory of its own
    agent_leaf: int | None  # of the observation: it tells whose turn it is
    kept: Array | None  # (copies, agents * size), or None for zeros

    @classmethod
    def of(cls, size: int, env_info: EnvInfo, copies: int, kept: Array | None) -> Self:
        """`kept` is dropped if a policy of another size has left it."""
        agents = turn_takers(env_info)
        leaf = agent_leaf(env_info.observations) if agents > 1 else None
        fits = kept is not None and kept.shape == (copies, agents * size)
        return cls(size, agents, leaf, kept if fits else None)


class RolloutMemory:
    """Fills in a buffer's `memory` and `memories`, as arrays of the buffer's own kind."""

    def __init__(self, first: FirstMemory, buffer: StepBuffer) -> None:
        n, self._buffer = buffer.num_envs, buffer
        self._movers = None if first.agent_leaf is None else buffer.obs[first.agent_leaf]
        self._table = buffer.zeros(n, first.agents, first.size)
        buffer.memory = self._table.reshape(n, -1)
        buffer.memories = [buffer.zeros(buffer.length, n, first.size) for _ in ("in", "out")]
        if first.kept is not None:
            buffer.memory[...] = buffer.place(first.kept[buffer.first : buffer.first + n])

    def read(self, t: int) -> Array:
        """(copies, size): what those who move at step t take into it."""
        self._buffer.memory_into(t)
        self._buffer.memories[0][t] = self._table[self._index(t)]
        return self._buffer.memories[0][t]

    def write(self, t: int, memory: Array) -> None:
        self._buffer.memories[1][t] = self._buffer.place(memory)
        self._table[self._index(t)] = self._buffer.memories[1][t]

    def _index(self, t: int) -> tuple[Array | slice, Array | int]:
        if self._movers is None:
            return slice(None), 0
        return np.arange(len(self._table)), self._movers[t]
