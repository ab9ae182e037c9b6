"""One episode, and a set of them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError
from ppo.interfaces import Action, Observation
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.serial import outline
from ppo.spaces.tree import first_offender
from ppo.utils.nested import Nested, label, map_leaves, rows, walk


@dataclass(eq=False, repr=False)
class Trajectory:
    """T steps: `obs` has T + 1 entries, and `acts`, `rews` and `infos` (or None) have T.

    For a Dict or Tuple space, `obs` or `acts` is a dict or tuple of arrays. `terminal` is true if
    the episode ended by itself, and false if a time limit or a slice cut it. `seed`, if known, is
    the one that its `reset` got.
    """

    obs: Observation
    acts: Action
    rews: Any
    infos: Any = None
    terminal: bool = False
    _: KW_ONLY
    seed: int | None = None

    def __post_init__(self) -> None:
        self.obs, self.acts = as_arrays(self.obs, "obs"), as_arrays(self.acts, "acts")
        rews = as_arrays(list(self.rews) if isinstance(self.rews, tuple) else self.rews, "rews")
        if np.shape(rews)[1:] not in ((), (1,)) or not isinstance(rews, np.ndarray):
            raise InputError(f"rews has shape {np.shape(rews)}, where one number a step is due.")
        self.rews = rews.reshape(-1).astype(np.float64, copy=False)
        self.infos = None if self.infos is None else list(self.infos)
        self.terminal = bool(self.terminal)
        self.seed = None if self.seed is None else int(self.seed)
        steps = len(next(walk(self.acts))[1])
        if not steps:
            raise InputError("acts is empty, but a trajectory has at least one step.")
        for name, due in [("obs", steps + 1), ("acts", steps), ("rews", steps), ("infos", steps)]:
            for path, values in walk(getattr(self, name)):
                if values is not None and len(values) != due:
                    raise InputError(
                        f"{label(name, path)} has {len(values)} entries, "
                        f"where {steps} acts need {due}."
                    )
        if not (finite := np.isfinite(self.rews)).all():
            raise InputError(f"there is {first_offender(self.rews, finite, 'rews')}.")

    def __len__(self) -> int:
        return len(self.rews)

    def __eq__(self, other: object) -> bool:
        """The same steps. The seed doesn't count, and empty infos are as good as none."""
        if not isinstance(other, Trajectory):
            return NotImplemented
        ours, theirs = (
            [t.obs, t.acts, t.rews, t.terminal, t.infos or [{}] * len(t)] for t in (self, other)
        )
        return equal(ours, theirs)

    def __getitem__(self, steps: slice) -> "Trajectory":
        """Some steps in a row, with the observation that follows the last of them."""
        if not isinstance(steps, slice):
            raise TypeError("take a slice of a trajectory, such as [2:3], or index its obs or acts")
        start, stop, stride = steps.indices(len(self))
        if stride != 1:
            raise InputError("a slice of a trajectory can't skip steps or reverse them.")
        return Trajectory(
            rows(self.obs, slice(start, stop + 1)),
            rows(self.acts, steps),
            self.rews[steps],
            self.infos and self.infos[steps],
            self.terminal and stop == len(self),
            seed=None if start else self.seed,
        )

    def __repr__(self) -> str:
        earned = self.rews.sum()
        return f"Trajectory({len(self)} steps, return {earned:g}, terminal={self.terminal})"


class Episodes(list[Trajectory]):
    """A list of trajectories, with their spaces and their environment's name where known."""

    def __init__(
        self,
        trajectories: Iterable[Trajectory] = (),
        *,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        env: str | None = None,
    ) -> None:
        super().__init__(trajectories)
        self.observation_space, self.action_space, self.env = observation_space, action_space, env


@contextlib.contextmanager
def in_episode(index: object, field: str = "") -> Iterator[None]:
    """Have any complaint say which episode it is about."""
    try:
        yield
    except InputError as error:
        where = f"episode {index}" + (f", {field}" if field else "")
        raise InputError(f"{where}: {str(error).rstrip('.')}.") from None


def lay_out(
    episodes: Iterable[Trajectory], observations: ObservationLayout, actions: ActionLayout
) -> list[tuple[list[np.ndarray], np.ndarray]]:
    """Each episode's observation leaves and flat actions, checked against the spaces."""
    sides = ("obs", "observation", observations.space), ("acts", "action", actions.space)
    for field, name, ours in sides:
        theirs = getattr(episodes, f"{name}_space", None)
        if theirs is not None and outline(theirs, bounds=False) != outline(ours, bounds=False):
            raise InputError(
                f"episode 0, {field}: the episodes' {name} space is {theirs}, not {ours}."
            )
    laid_out = []
    for index, episode in enumerate(episodes):
        with in_episode(index, "obs"):
            leaves = observations.convert(episode.obs, (len(episode) + 1,))
            if complaint := observations.complaint(leaves):
                raise InputError(complaint)
        with in_episode(index, "acts"):
            laid_out.append((leaves, actions.flatten(episode.acts, len(episode))))
    return laid_out


def as_arrays(values: Nested, name: str) -> Nested:
    """Arrays of numbers, from arrays already or from a list with one entry a step."""
    try:
        if isinstance(values, list) and values and isinstance(values[0], Mapping | tuple):
            values = map_leaves(lambda *steps: list(steps), *values)
        tree = map_leaves(np.asarray, values)
    except (ValueError, TypeError) as error:
        raise InputError(f"the steps of {name} don't share one shape: {error}") from None
    for path, array in walk(tree):
        if array is None or array.dtype.kind not in "biuf" or array.ndim == 0:
            raise InputError(f"{label(name, path)} must hold numbers, one entry a step.")
    return tree


def equal(first: Nested, second: Nested) -> bool:
    """Deep equality that also takes arrays, and counts NaN as equal to itself."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(equal, first, second))
    if isinstance(first, Mapping | list | tuple) or isinstance(second, Mapping | list | tuple):
        return False
    first, second = np.asarray(first), np.asarray(second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
