"""Transitions in arrays."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike as Batch

from ppo.algorithm.rollout import Rollout
from ppo.config.parsing import count
from ppo.config.settings import parse_argument, parse_value
from ppo.episodes.accumulator import source_of
from ppo.episodes.trajectory import Trajectory, in_episode
from ppo.errors import InputError
from ppo.interfaces import Action, Observation, State
from ppo.nn.batches import to_numpy
from ppo.vector.buffer import on_host, rows_of
from ppo.vector.masks import GIVEN
from ppo.world.spaces import WorldSpaces, finite


class Transitions(NamedTuple):
    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_obs: np.ndarray
    terminals: np.ndarray  # false at a time limit


def transitions_of(rollout: Rollout) -> Transitions:
    """Without the time limits of a simulator that doesn't say what they led to."""
    source = source_of(rollout)
    steps, info = source.buffer.as_numpy(), source.env_info
    world = WorldSpaces(info.observations.space, info.actions.space, bool(source.masked & GIVEN))
    _, terminated, truncated, invalid = map(np.ravel, source.outcomes)
    is_known = terminated | ~truncated
    is_known[source.last_rows] = True
    kept, states = np.flatnonzero(is_known & ~invalid), []
    for arrays in map(rows_of, steps.states), map(on_host, source.next_states()):
        *leaves, masks = (array[kept] for array in arrays)
        states.append(world.states_of(leaves, masks if world.masked else None))
    actions = world.stored_actions(info.actions.bound(rows_of(steps.actions)[kept]))
    rewards = to_numpy(rollout.rewards).ravel()[kept]
    return Transitions(states[0], actions, rewards, states[1], terminated[kept])


class ReplayBuffer:
    """The latest `capacity` transitions. Its arrays grow as it fills."""

    def __init__(self, capacity: int = 1_000_000, *, seed: int | None = None) -> None:
        self.capacity = parse_value("capacity", capacity, count(1))
        self._arrays: list[np.ndarray] = []
        self._pushed = 0
        self._rng = np.random.default_rng(parse_argument("seed", seed))

    def __len__(self) -> int:
        return min(self._pushed, self.capacity)

    def push(
        self, obs: Observation, action: Action, reward: float, next_obs: Observation, terminal: bool
    ) -> None:
        """Add one transition."""
        self.push_batch(*(to_numpy(x)[None] for x in (obs, action, reward, next_obs, terminal)))

    def push_batch(
        self, obs: Batch, actions: Batch, rewards: Batch, next_obs: Batch, terminals: Batch
    ) -> None:
        """Add transitions, one a row. If anything is wrong with them, none is added."""
        batch = self._checked([obs, actions, rewards, next_obs, terminals])
        rows = len(batch.obs)
        self._make_room(batch, min(self._pushed + rows, self.capacity))
        places = (self._pushed + np.arange(rows)[-self.capacity :]) % self.capacity
        for array, values in zip(self._arrays, batch, strict=True):
            array[places] = values[-self.capacity :]
        self._pushed += rows

    def push_rollout(self, rollout: Rollout) -> None:
        """Add a rollout's steps, with the actions as the environments got them."""
        self.push_batch(*transitions_of(rollout))

    def push_episodes(self, episodes: Iterable[Trajectory]) -> None:
        """Those in other spaces than a Box must know them, as `Episodes` do."""
        known = [getattr(episodes, name, None) for name in ("observation_space", "action_space")]
        world = None if None in known else WorldSpaces(*known)  # type: ignore[arg-type]
        for index, episode in enumerate(episodes):
            terminals = np.zeros(len(episode), bool)
            terminals[-1:] = episode.terminal
            with in_episode(index):
                obs, actions = episode.obs, episode.acts
                if world:
                    obs = world.states_of(world.seen.convert(obs, (len(episode) + 1,)), None)
                    actions = world.stored_actions(world.read_actions(actions, len(episode)))
                self.push_batch(obs[:-1], actions, episode.rews, obs[1:], terminals)

    def sample(self, batch_size: int, rng: np.random.Generator | None = None) -> Transitions:
        """Rows drawn evenly, with replacement."""
        size, stored = parse_value("batch_size", batch_size, count(1)), self.all()
        rows = (rng or self._rng).integers(len(self), size=size)
        return Transitions(*(array[rows] for array in stored))

    def all(self) -> Transitions:
        """Views of everything held. Once the buffer is full, they are not in order of time."""
        if not len(self):
            raise InputError("the replay buffer is empty.")
        return Transitions(*(array[: len(self)] for array in self._arrays))

    def _checked(self, given: list[Batch]) -> Transitions:
        names, raw = Transitions._fields, Transitions(*map(to_numpy, given))
        obs, actions, rewards, next_obs, terminals = map(finite, raw, names)
        if raw.actions.dtype.kind in "iu":
            actions = raw.actions.astype(np.int64)
        # A column is as good as a vector.
        rewards, terminals = (x[:, 0] if x.shape[1:] == (1,) else x for x in (rewards, terminals))
        batch = Transitions(obs, actions, rewards, next_obs, terminals != 0)
        like, rows = Transitions(*self._arrays or batch), obs.shape[:1] or (1,)
        shapes = like.obs.shape[1:], like.actions.shape[1:], (), like.obs.shape[1:], ()
        for name, array, shape in zip(names, batch, shapes, strict=True):
            if array.shape != rows + shape:
                raise InputError(f"got {name} of shape {array.shape}, where {rows + shape} is due.")
        return batch

    def _make_room(self, batch: Transitions, rows: int) -> None:
        self._arrays = self._arrays or [values[:0] for values in batch]
        if batch.actions.dtype.kind == "f":  # the first actions may have been whole by chance
            self._arrays[1] = self._arrays[1].astype(np.float32, copy=False)
        if rows > (room := len(self._arrays[0])):
            extra = min(max(rows, 2 * room), self.capacity) - room
            self._arrays = [
                np.concatenate([array, np.zeros((extra, *array.shape[1:]), array.dtype)])
                for array in self._arrays
            ]

    def state_dict(self) -> State:
        return {"arrays": [array[: len(self)] for array in self._arrays], "pushed": self._pushed}

    def load_state_dict(self, state: State) -> None:
        self._arrays, self._pushed = list(state["arrays"]), state["pushed"]
