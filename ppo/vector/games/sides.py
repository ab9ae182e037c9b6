"""The two sides of a game: who plays each, and whether one wins what the other loses."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ppo.interfaces import Actor
from ppo.vector.buffer import StepBuffer, copy_of
from ppo.vector.stepper import bind

ROUNDING = 1e-5


@dataclass
class Stakes:
    """Whether a game is zero-sum, by the games that have been played. PettingZoo doesn't say.

    A game's total is that of its agents' returns, or else that of its two sides' means.
    """

    first_returns: dict[int, float] = field(default_factory=dict)
    first_totals: list[float] = field(default_factory=list)
    is_constant: list[bool] = field(default_factory=lambda: [True, True])
    is_contested: bool = False  # or else nobody has won or lost anything so far

    @property
    def is_zero_sum(self) -> bool:
        """Or constant-sum, which is as much: the mean return says nothing of the policy."""
        return self.is_contested and any(self.is_constant)

    def after(self, returns: dict[int, float], sides: np.ndarray | None) -> "Stakes":
        """With one more game, whose returns are by the index of each agent in it."""
        if not any(self.is_constant):
            return self
        totals = [sum(returns.values())] * 2
        if sides is not None:
            totals[1] = sum(side_means(returns, sides == 0))
        first_returns, first_totals = self.first_returns or returns, self.first_totals or totals
        slack = ROUNDING * sum(map(abs, returns.values()))
        is_constant = [
            was and math.isclose(total, first, rel_tol=ROUNDING, abs_tol=slack)
            for was, total, first in zip(self.is_constant, totals, first_totals, strict=True)
        ]
        cancels = min(map(abs, totals)) < slack
        varies = any(abs(r - first_returns.get(k, r)) > slack for k, r in returns.items())
        is_contested = self.is_contested or cancels or varies
        return Stakes(first_returns, first_totals, is_constant, is_contested)


def side_means(returns: dict[int, float], is_ours: np.ndarray) -> tuple[float, float]:
    """The mean return of the agents that are flagged, and that of the others."""
    ours, theirs = ([r for k, r in returns.items() if is_ours[k] == side] for side in (True, False))
    return sum(ours) / max(len(ours), 1), sum(theirs) / max(len(theirs), 1)


class Opposition(NamedTuple):
    actor: Actor[StepBuffer]
    seats: np.ndarray  # for each column, the side that the opponent plays, or -1 for neither


class Versus:
    """Two policies as one actor, which can travel to workers if both can.

    The last column of its noise holds the opponent's seats.
    """

    def __init__(
        self, ours: Actor[StepBuffer], theirs: Actor[StepBuffer], sides: np.ndarray, leaf: int
    ) -> None:
        self._ours, self._theirs, self._sides, self._leaf = ours, theirs, sides, leaf
        self.portable = ours.portable and theirs.portable
        self.weights_device = getattr(ours, "weights_device", None)

    def bind(self, buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
        seats, noise = noise[0, :, -1], np.ascontiguousarray(noise[..., :-1])
        chosen = map(copy_of, (buffer.actions, buffer.log_probs, buffer.values))
        aside = StepBuffer([*buffer.states, *chosen, *buffer.outcomes], buffer.first)
        aside.events = buffer.events
        ours, theirs = bind(self._ours, buffer, noise), bind(self._theirs, aside, noise)
        sides, seats, movers = (
            buffer.place(self._sides),
            buffer.place(seats),
            buffer.obs[self._leaf],
        )

        def act(t: int) -> bool:
            if not (ours(t) and theirs(t)):
                return False
            is_theirs = (sides[movers[t]] == seats)[:, None]
            buffer.actions[t] = aside.actions[t] * is_theirs + buffer.actions[t] * ~is_theirs
            return True

        return act
