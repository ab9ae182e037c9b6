"""Find values in a buffer that must not be learned from. One pass a rollout keeps this cheap."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.tree import first_offender, is_finite
from ppo.vector.buffer import StepBuffer


class Flaw(NamedTuple):
    t: int
    env: int  # the buffer's column
    from_reset: bool
    what: str


def first_flaw(
    buffer: StepBuffer, steps: int, observations: ObservationLayout, actions: ActionLayout
) -> Flaw | None:
    """The earliest flaw in the first `steps` steps of a buffer, or in the states they led to."""
    flaws = [*_in_states(buffer, steps, observations, actions), *_in_endings(buffer, observations)]
    if not (finite := is_finite(buffer.rewards[:steps])).all():
        t, i = np.argwhere(~finite)[0].tolist()
        what = first_offender(np.asarray(buffer.rewards[t, i]), np.asarray(False), "the reward")
        flaws.append(Flaw(t, i, False, what))
    return min(flaws, default=None)


def _in_states(
    buffer: StepBuffer, steps: int, observations: ObservationLayout, actions: ActionLayout
) -> Iterator[Flaw]:
    def flaw(row: int, i: int, what: str) -> Flaw:
        return Flaw(row - 1, i, row == 0 or bool(buffer.dones[row - 1, i]), what)

    for leaf, values in zip(observations.leaves, buffer.obs, strict=True):
        usable = leaf.usable(values[: steps + 1])
        if not usable.all():
            row, i = np.argwhere(~usable)[0, :2].tolist()
            yield flaw(row, i, str(leaf.complaint(values[row, i, ...])))
    if buffer.events.masked:
        for row, i in np.argwhere(~actions.has_choice(buffer.masks[: steps + 1]))[:1].tolist():
            yield flaw(row, i, "an action mask that allows no action")


def _in_endings(buffer: StepBuffer, observations: ObservationLayout) -> Iterator[Flaw]:
    endings = buffer.events.endings
    batches = [np.array(leaf) for leaf in zip(*(ending.obs for ending in endings), strict=True)]
    if observations.complaint(batches):
        for ending in endings:
            if what := observations.complaint(ending.obs):
                yield Flaw(ending.t, ending.env, False, what)


def is_usable(
    observations: ObservationLayout,
    actions: ActionLayout,
    leaves: list[np.ndarray],
    masks: np.ndarray | None,
) -> bool:
    """Whether a policy can act on a batch of states."""
    if observations.complaint(leaves):
        return False
    return masks is None or bool(actions.has_choice(masks).all())
