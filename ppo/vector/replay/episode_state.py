"""The episodes in progress, which go on from one rollout to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ppo.interfaces import Array, State
from ppo.vector.buffer import History, StepBuffer, copy_of

# An episode longer than this is not replayed when a run resumes.
MAX_REPLAY_STEPS = 30_000
STORED_COUNT = "ticks"  # the key of `step_count` in checkpoints


class Finished(NamedTuple):
    """The episodes that ended in a buffer, in the order of step and then environment."""

    returns: list[float]
    lengths: list[int]


@dataclass(frozen=True)
class EpisodeState:
    """Never changed in place, so a reference is a snapshot that no later fault can spoil."""

    states: list[Array]  # the observation's leaves, and then the masks
    masked: int
    returns: np.ndarray
    lengths: np.ndarray
    histories: Sequence[History | None]  # None where an episode can't be replayed
    step_count: int
    memory: Array | None = None
    backlogs: list[State] | None = None  # of each copy of a game: moves yet to be learned from

    def as_plain(self) -> State:
        state = vars(self) | {"histories": [h and tuple(h) for h in self.histories]}
        state[STORED_COUNT] = state.pop("step_count")
        return state

    @classmethod
    def from_plain(cls, state: State) -> "EpisodeState":
        state = state | {"histories": [h and History(*h) for h in state["histories"]]}
        return cls(step_count=state.pop(STORED_COUNT), **state)

    @classmethod
    def at_start(cls, buffer: StepBuffer, step_count: int) -> "EpisodeState":
        """The episodes whose first states are in row 0."""
        n, starts = buffer.num_envs, buffer.events.starts
        no_actions = np.zeros((0, buffer.actions.shape[2]), np.float32)
        histories = [History(s, no_actions) if (s := starts.get(i)) else None for i in range(n)]
        states = [copy_of(array[0]) for array in buffer.states]
        totals = np.zeros(n), np.zeros(n, np.int64)
        return cls(states, buffer.events.masked, *totals, histories, step_count)

    def after_rollout(
        self, buffer: StepBuffer, outcomes: Sequence[np.ndarray] = ()
    ) -> tuple["EpisodeState", Finished]:
        """A buffer of tensors comes with its `outcomes` on the host."""
        rewards, terminated, truncated, invalid = outcomes or buffer.outcomes
        breaks, ended = terminated | truncated | invalid, (terminated | truncated) & ~invalid
        returns = _episode_sums(rewards, breaks, self.returns)
        lengths = _episode_sums(~invalid, breaks, self.lengths)
        begun = np.maximum(buffer.length - lengths[-1], 0)  # the step, or 0 if before the first
        histories = self.histories
        if buffer.events.starts or any(histories):  # a simulator's thousands of copies have none
            histories = [self._history(buffer, i, t) for i, t in enumerate(begun.tolist())]
        state = EpisodeState(
            [copy_of(array[-1]) for array in buffer.states],
            buffer.events.masked,
            returns[-1].copy(),
            lengths[-1].copy(),
            histories,
            self.step_count + buffer.length,
            buffer.memory_into(buffer.length),
        )
        return state, Finished(returns[:-1][ended].tolist(), lengths[:-1][ended].tolist())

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
        backlogs = self.backlogs and [{} if envs[i] else b for i, b in enumerate(self.backlogs)]
        return replace(
            self,
            backlogs=backlogs,
            states=states,
            returns=self.returns * ~envs,
            lengths=self.lengths * ~envs,
            histories=[(fresh if new else self).histories[i] for i, new in enumerate(envs)],
            memory=None if self.memory is None else self.memory * ~envs[:, None],
        )


def _episode_sums(values: np.ndarray, breaks: np.ndarray, before: np.ndarray) -> np.ndarray:
    """(T + 1, n): at each break its episode's sum, and in the last row those of the unfinished.

    `values` and `breaks` are (T, n). `before` is what the first episodes had summed already.
    """
    steps, n = values.shape
    terms, ends = np.zeros((n, steps + 1), before.dtype), np.ones((n, steps + 1), bool)
    terms[:, :-1], ends[:, :-1] = values.T, breaks.T
    terms[:, 0] += before
    lasts = np.flatnonzero(ends)
    terms.ravel()[lasts] = np.add.reduceat(terms.ravel(), np.append(0, lasts[:-1] + 1))
    return terms.T
