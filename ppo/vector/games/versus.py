"""Two policies as one actor, which can travel to workers if both can."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppo.interfaces import Actor
from ppo.vector.buffer import StepBuffer


class Opposition(NamedTuple):
    actor: Actor[StepBuffer]
    seats: np.ndarray  # for each copy, the side that the opponent plays, or -1 for neither


class Versus:
    """The last column of its noise holds the opponent's seats."""

    def __init__(
        self, ours: Actor[StepBuffer], theirs: Actor[StepBuffer], sides: np.ndarray, leaf: int
    ) -> None:
        self._ours, self._theirs, self._sides, self._leaf = ours, theirs, sides, leaf
        self.portable = ours.portable and theirs.portable

    def bind(self, buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
        seats, noise = noise[0, :, -1], np.ascontiguousarray(noise[..., :-1])
        chosen = [np.zeros_like(a) for a in (buffer.actions, buffer.log_probs, buffer.values)]
        aside = StepBuffer([*buffer.states, *chosen, *buffer.outcomes])
        aside.events = buffer.events
        ours, theirs = self._ours.bind(buffer, noise), self._theirs.bind(aside, noise)
        movers = buffer.obs[self._leaf]

        def act(t: int) -> bool:
            is_theirs = self._sides[movers[t]] == seats
            if not ours(t) or (is_theirs.any() and not theirs(t)):
                return False
            buffer.actions[t, is_theirs] = aside.actions[t, is_theirs]
            return True

        return act
