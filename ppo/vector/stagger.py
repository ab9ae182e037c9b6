"""Spread out episodes that all begin and end together.

Where they are longer than a rollout, each rollout would hold one part of them, such as only their
beginnings. An update then unlearns what the one before it learned.
"""

from typing import NamedTuple

import numpy as np

from ppo.vector.stepper import Collected


class Lockstep(NamedTuple):
    """Episodes that ended in all copies at once. Each of the next ones is cut at its own time."""

    ended_at: int  # the step count
    length: int

    @classmethod
    def seen_in(cls, steps: Collected) -> "Lockstep | None":
        """Those that had run through a whole rollout, and ended in this one."""
        before, after, rows = steps.before.lengths, steps.after.lengths, steps.buffer.length
        if not after[0] < rows <= before[0] or np.ptp(before) or np.ptp(after):
            return None
        return cls(int(steps.after.step_count - after[0]), int(before[0] + rows - after[0]))

    def cuts(self, step_count: int, rollout_length: int, copies: int) -> np.ndarray:
        """The copies whose time is nearest to the end of the rollout that begins now."""
        due = self.ended_at + np.arange(copies) * self.length / copies
        return np.floor((due - step_count) / rollout_length + 0.5) == 1
