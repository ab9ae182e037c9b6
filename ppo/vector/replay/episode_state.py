"""The episodes in progress, which carry over from one rollout to the next."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ppo.vector.buffer import StepBuffer

# An episode longer than this is not replayed when a run resumes.
MAX_REPLAY_STEPS = 30_000


class Finished(NamedTuple):
    """The episodes that ended on a buffer, in the order of step and then environment."""

    returns: list[float]
    lengths: list[int]


@dataclass(frozen=True)
class EpisodeState:
    """Never changed in place, so a reference is a snapshot that no later fault can spoil."""

    states: list[np.ndarray]  # the observation's leaves, and then the masks
    masked: bool
    returns: np.ndarray
    lengths: np.ndarray
    # For each environment, (start, actions since), or None if its episode can't be replayed.
    histories: list[Any]
    ticks: int
    memory: np.ndarray | None = None

    @classmethod
    def at_start(cls, buffer: StepBuffer, ticks: int) -> "EpisodeState":
        """The carry of episodes whose first states are in row 0."""
        n, starts = buffer.num_envs, buffer.events.starts
        no_actions = buffer.actions[:0, 0].copy()
        histories = [starts.get(i) and (starts[i], no_actions) for i in range(n)]
        states = [array[0].copy() for array in buffer.states]
        return cls(
            states, buffer.events.masked, np.zeros(n), np.zeros(n, np.int64), histories, ticks
        )

    def after_step(self, buffer: StepBuffer) -> "EpisodeState":
        """The carry after a step by hand, which is not recorded for replay."""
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
        carry = EpisodeState(
            [array[-1].copy() for array in buffer.states],
            buffer.events.masked,
            returns + (buffer.rewards * running).sum(0),
            lengths + running.sum(0),
            [self._history(buffer, i, t) for i, t in enumerate(begun)],
            self.ticks + buffer.length,
            memory,
        )
        return carry, finished

    def _history(self, buffer: StepBuffer, i: int, begun: int) -> Any:
        if begun:
            start = buffer.events.starts.get(i)
            return start and (start, buffer.actions[begun:, i].copy())
        history = self.histories[i]
        if history is None or len(history[1]) + buffer.length > MAX_REPLAY_STEPS:
            return None
        return history[0], np.concatenate([history[1], buffer.actions[:, i]])

    def restarted(self, envs: np.ndarray, fresh: "EpisodeState") -> "EpisodeState":
        """This carry, with the episodes of `fresh` in the environments flagged in `envs`."""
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
