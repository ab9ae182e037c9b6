"""Find values on a tape that must not be learned from. One pass a rollout keeps this cheap."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.tree import first_offender, is_finite
from ppo.vector.buffer import Tape


class Flaw(NamedTuple):
    t: int
    env: int  # the tape's column
    from_reset: bool
    what: str


def first_flaw(
    tape: Tape, steps: int, observations: ObservationLayout, actions: ActionLayout
) -> Flaw | None:
    """The earliest flaw in the first `steps` steps of a tape, or in the states they led to."""
    flaws = [*_in_states(tape, steps, observations, actions), *_in_endings(tape, observations)]
    if not (finite := is_finite(tape.rewards[:steps])).all():
        t, i = np.argwhere(~finite)[0].tolist()
        what = first_offender(np.asarray(tape.rewards[t, i]), np.asarray(False), "the reward")
        flaws.append(Flaw(t, i, False, what))
    return min(flaws, default=None)


def _in_states(
    tape: Tape, steps: int, observations: ObservationLayout, actions: ActionLayout
) -> Iterator[Flaw]:
    def flaw(row: int, i: int, what: str) -> Flaw:
        return Flaw(row - 1, i, row == 0 or bool(tape.dones[row - 1, i]), what)

    for leaf, values in zip(observations.leaves, tape.obs, strict=True):
        usable = leaf.usable(values[: steps + 1])
        if not usable.all():
            row, i = np.argwhere(~usable)[0, :2].tolist()
            yield flaw(row, i, str(leaf.complaint(values[row, i, ...])))
    if tape.events.masked:
        for row, i in np.argwhere(~actions.has_choice(tape.masks[: steps + 1]))[:1].tolist():
            yield flaw(row, i, "an action mask that allows no action")


def _in_endings(tape: Tape, observations: ObservationLayout) -> Iterator[Flaw]:
    endings = tape.events.endings
    batches = [np.array(leaf) for leaf in zip(*(ending.obs for ending in endings), strict=True)]
    if observations.complaint(batches):
        for ending in endings:
            if what := observations.complaint(ending.obs):
                yield Flaw(ending.t, ending.env, False, what)


def is_usable(
    observations: ObservationLayout, actions: ActionLayout, leaves: list[np.ndarray], masks: Any
) -> bool:
    """Whether a policy can act on a batch of states. `masks` may be None."""
    if observations.complaint(leaves):
        return False
    return masks is None or bool(actions.has_choice(masks).all())
