"""Gather the steps of many interleaved episodes."""

from collections.abc import Hashable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from ppo.algorithm.rollout import Rollout
from ppo.algorithm.sequences import pieces_of
from ppo.episodes.trajectory import Trajectory, equal, in_episode
from ppo.errors import InputError, suggest
from ppo.nn.batches import to_numpy
from ppo.utils.nested import Nested, map_leaves, rows
from ppo.vector.buffer import on_host, own_info, rows_of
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
        """Cut a rollout into episodes, and return those that ended in it, in that order.

        Pass successive rollouts to get episodes that span them. Each environment's is kept under
        its index, or with agents that take turns, under (index, agent). Actions are those that the
        environment got. Of the infos, a rollout keeps only the numbers in each episode's last.
        """
        source = source_of(rollout)
        observations, actions = source.env_info.observations, source.env_info.actions
        host, (rewards, terminated, *_) = source.buffer.as_numpy(), map(np.ravel, source.outcomes)
        obs, after = list(map(rows_of, host.obs)), list(map(on_host, source.next_states()[:-1]))
        acts = actions.to_batch(actions.bound(rows_of(host.actions)))
        endings = dict(zip(rollout.final_rows.tolist(), source.episode_infos, strict=True))
        # What is held is stale after a reset or a skipped rollout.
        is_next, finished = source.before.step_count == self._next_step, {}
        self._next_step = source.before.step_count + host.length
        for stream, steps, continues in pieces_of(source):
            key = stream[0] if source.next_rows is None else stream
            first = observations.nest([leaf[steps[0], ...] for leaf in obs])
            held = self._partial.get(key)
            if not (is_next and continues and held and equal(held["obs"][-1], first)):
                self._partial.pop(key, None)
                self.add_step({"obs": first}, key)
            for row in steps.tolist():
                step = {"obs": observations.nest([leaf[row, ...] for leaf in after])}
                step |= {"acts": rows(acts, row), "rews": rewards[row]}
                self.add_step(step | {"infos": endings.get(row, {})}, key)
            if row in endings:
                finished[row] = self.finish_trajectory(key, bool(terminated[row]))
        return [finished[row] for row in sorted(finished)]


def source_of(rollout: Rollout) -> Collected:
    if rollout.source is None:
        raise InputError("only a rollout from collect_trajectories can be cut into steps.")
    return rollout.source


def _own(value: ArrayLike) -> np.ndarray:
    return to_numpy(value).copy()
