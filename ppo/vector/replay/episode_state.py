"""The episodes in progress, which go on from one rollout to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ppo.interfaces import State
from ppo.vector.buffer import History, StepBuffer

# An episode longer than this is not replayed when a run resumes.
MAX_REPLAY_STEPS = 30_000


class Finished(NamedTuple):
    """The episodes that ended in a buffer, in the order of step and then environment."""

    returns: list[float]
    lengths: list[int]


@dataclass(frozen=True)
class EpisodeState:
    """Never changed in place, so a reference is a snapshot that no later fault can spoil."""

    states: list[np.ndarray]  # the observation's leaves, and then the masks
    masked: int
    returns: np.ndarray
    lengths: np.ndarray
    histories: Sequence[History | None]  # None where an episode can't be replayed
    ticks: int
    memory: np.ndarray | None = None

    def as_plain(self) -> State:
        return vars(self) | {"histories": [h and tuple(h) for h in self.histories]}

    @classmethod
    def from_plain(cls, state: State) -> "EpisodeState":
        return replace(cls(**state), histories=[h and History(*h) for h in state["histories"]])

    @classmethod
    def at_start(cls, buffer: StepBuffer, ticks: int) -> "EpisodeState":
        """The episodes whose first states are in row 0."""
        n, starts = buffer.num_envs, buffer.events.starts
        no_actions = buffer.actions[:0, 0].copy()
        histories = [History(s, no_actions) if (s := starts.get(i)) else None for i in range(n)]
        states = [array[0].copy() for array in buffer.states]
        return cls(
            states, buffer.events.masked, np.zeros(n), np.zeros(n, np.int64), histories, ticks
        )

    def after_step(self, buffer: StepBuffer) -> "EpisodeState":
        """The episodes after a single `step()`, which is not recorded for replay."""
        returns, lengths = self.returns + buffer.rewards[0], self.lengths + 1
        memory = None if self.memory is None else self.memory.copy()
        for i in [ending.env for ending in buffer.events.endings] + buffer.void_columns():
            returns[i] = lengths[i] = 0
            if memory is not None:
                memory[i] = 0
        states, masked = [array[1].copy() for array in buffer.states], buffer.events.masked
        histories = [None] * buffer.num_envs
        return EpisodeState(states, masked, returns, lengths, histories, self.ticks + 1, memory)

    def after_rollout(
        self, buffer: StepBuffer, memory: np.ndarray | None
    ) -> tuple["EpisodeState", Finished]:
        returns, lengths = self.returns.copy(), self.lengths.copy()
        begun = [0] * buffer.num_envs  # the step at which each environment's episode began
        finished = Finished([], [])
        for t, i in np.argwhere(buffer.dones | buffer.invalid).tolist():
            if not buffer.invalid[t, i]:
                finished.returns.append(
                    float(returns[i] + buffer.rewards[begun[i] : t + 1, i].sum())
                )
                finished.lengths.append(int(lengths[i]) + t + 1 - begun[i])
            returns[i], lengths[i], begun[i] = 0, 0, t + 1
        running = np.arange(buffer.length)[:, None] >= begun
        state = EpisodeState(
            [array[-1].copy() for array in buffer.states],
            buffer.events.masked,
            returns + (buffer.rewards * running).sum(0),
            lengths + running.sum(0),
            [self._history(buffer, i, t) for i, t in enumerate(begun)],
            self.ticks + buffer.length,
            memory,
        )
        return state, finished

    def _history(self, buffer: StepBuffer, i: int, begun: int) -> History | None:
        if begun:
            start = buffer.events.starts.get(i)
            return History(start, buffer.actions[begun:, i].copy()) if start else None
        history = self.histories[i]
        if history is None or len(history.actions) + buffer.length > MAX_REPLAY_STEPS:
            return None
        return History(history.start, np.concatenate([history.actions, buffer.actions[:, i]]))

    def restarted(self, envs: np.ndarray, fresh: "EpisodeState") -> "EpisodeState":
        """These episodes, with those of `fresh` in the environments flagged in `envs`."""
        states = [array.copy() for array in self.states]
        for array, new in zip(states, fresh.states, strict=True):
            array[envs] = new[envs]
        return replace(
            self,
            states=states,
            returns=self.returns * ~envs,
            lengths=self.lengths * ~envs,
            histories=[(fresh if new else self).histories[i] for i, new in enumerate(envs)],
            memory=None if self.memory is None else self.memory * ~envs[:, None],
        )
