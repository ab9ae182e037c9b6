"""Advantages that follow the critic through an update's epochs (Andrychowicz et al., 2021)."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ppo.algorithm.minibatch import as_column
from ppo.algorithm.rollout import PerStep, Rollout
from ppo.algorithm.statistics import RolloutMoments, ValueCorrection, standardized
from ppo.engines.base import Batch
from ppo.interfaces import Engine
from ppo.networks.batches import for_statistics, library_of, placed_like
from ppo.networks.normalizers import Moments
from ppo.utils.process_group import ProcessGroup

Targets = Callable[[Rollout], Sequence[PerStep]]  # gives (advantages, returns)


def with_moved_values(rollout: Rollout, change: PerStep) -> Rollout:
    """`change` is (T, n). A state that a row bootstraps from moves as that row's own state does.

    That takes no last observations, which a simulator or a hand-made rollout may lack.
    """
    values, last, final = (
        placed_like(change, x) for x in (rollout.values, rollout.vals_last, rollout.final_values)
    )
    return replace(
        rollout, values=values + change, vals_last=last + change[-1], final_values=final + change
    )


class Recomputation:
    """Made for one update, before its first step."""

    def __init__(
        self,
        rollout: Rollout,
        targets: Targets,
        moments: RolloutMoments,
        engine: Engine[Batch],
        ranks: ProcessGroup,
    ) -> None:
        self._rollout, self._targets, self._moments = rollout, targets, moments
        self._engine, self._ranks = engine, ranks
        # Only the change is taken, so that what a callback made of the values stays.
        self._first = self._values()

    def apply(self, value: ValueCorrection) -> None:
        """Give the engine the advantages and returns of its present weights."""
        moved = with_moved_values(self._rollout, self._values() - self._first + value.due_offset)
        advantages, returns = self._targets(moved)
        columns = library_of(returns).stack([advantages, returns - moved.values]).reshape(2, -1).T
        own = Moments.of(for_statistics(self._moments.valid_rows(columns)))
        pooled = functools.reduce(Moments.merge, self._ranks.gather(own))
        if value.due_offset:  # the mean error is again made up in one exact step
            value.offset += float(pooled.mean[1])
        gains = standardized(advantages, pooled)
        self._engine.retarget(as_column(gains), as_column(returns), value.offset)

    def _values(self) -> PerStep:
        valid = self._rollout.valid
        values = placed_like(valid, self._engine.values()).reshape(valid.shape)
        return library_of(valid).where(valid, values, 0)
