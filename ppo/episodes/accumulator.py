"""Gather the steps of many interleaved episodes."""

from collections.abc import Hashable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from ppo.algorithm.rollout import Rollout
from ppo.episodes.trajectory import Trajectory, in_episode
from ppo.errors import InputError, suggest
from ppo.nn.batches import to_numpy
from ppo.utils.nested import Nested, map_leaves, rows
from ppo.vector.buffer import own_info
from ppo.vector.stepper import Collected

FIELDS = "obs", "acts", "rews", "infos"


class TrajectoryAccumulator:
    """Holds one unfinished episode for each key, such as an environment's index."""

    def __init__(self) -> None:
        self._partial: dict[Hashable, dict[str, list[Nested]]] = {}
        self._next_step: int | None = None

    def add_step(self, step: Mapping[str, Nested], key: Hashable = None) -> None:
        """Add `obs` after a reset, and `acts`, `rews`, `obs` and maybe `infos` after a step.

        The values are copied, so an environment may reuse its arrays.
        """
        for name in step:
            if name not in FIELDS:
                raise InputError(
                    f"episode {key!r}: a step has {', '.join(FIELDS)}, and no {name!r}."
                    + suggest(str(name), FIELDS)
                )
        partial = self._partial.setdefault(key, {name: [] for name in FIELDS})
        for name, value in step.items():
            partial[name].append(own_info(value) if name == "infos" else map_leaves(_own, value))

    def finish_trajectory(self, key: Hashable = None, terminal: bool = False) -> Trajectory:
        """The episode under `key`, which is then free. If its steps don't add up, they are kept."""
        if key not in self._partial:
            raise InputError(f"episode {key!r} has no steps.")
        obs, acts, rews, infos = self._partial[key].values()
        with in_episode(repr(key)):
            trajectory = Trajectory(obs, acts, rews, infos or None, terminal)
        del self._partial[key]
        return trajectory

    def add_rollout(self, rollout: Rollout) -> list[Trajectory]:
        """Cut a rollout into episodes, keyed by environment, and return those that ended in it.

        Pass successive rollouts to get episodes that span them. Actions are those that the
        environment got. Of the infos, a rollout keeps only the numbers in each episode's last.
        """
        source = source_of(rollout)
        buffer, first_step = source.buffer, source.before.step_count
        observations, actions = source.env_info.observations, source.env_info.actions
        endings = {(ending.t, ending.env): ending for ending in buffer.events.endings}
        acts = [actions.to_batch(actions.bound(step)) for step in buffer.actions]
        for i in range(buffer.num_envs):  # what is held is stale after a reset or a skipped rollout
            if first_step != self._next_step or not source.before.lengths[i]:
                self._partial.pop(i, None)
        self._next_step = first_step + buffer.length
        finished = []
        for t, i in np.ndindex(buffer.rewards.shape):
            if buffer.invalid[t, i]:
                self._partial.pop(i, None)
                continue
            if i not in self._partial:
                self.add_step({"obs": observations.nest([a[t, i, ...] for a in buffer.obs])}, i)
            ending = endings.get((t, i))
            leaves = ending.obs if ending else [array[t + 1, i, ...] for array in buffer.obs]
            step = {"obs": observations.nest(leaves), "acts": rows(acts[t], i)}
            step |= {"rews": buffer.rewards[t, i], "infos": ending.numbers if ending else {}}
            self.add_step(step, i)
            if ending:
                finished.append(self.finish_trajectory(i, bool(buffer.terminated[t, i])))
        return finished


def source_of(rollout: Rollout) -> Collected:
    if rollout.source is None:
        raise InputError("only a rollout from collect_trajectories can be cut into steps.")
    if rollout.source.buffer.holds_tensors:
        raise InputError("a simulator's rollout can't be cut into episodes: use `ppo record`.")
    if rollout.source.env_info.agents:
        raise InputError("a rollout of many agents can't be cut into one agent's episodes.")
    return rollout.source


def _own(value: ArrayLike) -> np.ndarray:
    return to_numpy(value).copy()
