"""What a set of seeds comes to."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo.report.progress import duration, score
from ppo.report.statistics import bootstrap_interval, interquartile_mean
from ppo.studies.jobs import SeedResult


@dataclass
class RunSet:
    """What `train(seeds=N)` returns. `runs` has a result for each seed, failed ones included."""

    dir: Path
    runs: list[SeedResult]

    @property
    def returns(self) -> list[float]:
        """The closing evaluation of each seed that has one."""
        return [run.eval_return for run in self.runs if run.eval_return is not None]

    @property
    def iqm(self) -> float:
        """The interquartile mean of `returns`."""
        return float(interquartile_mean(self.returns)) if self.returns else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% bootstrap interval of `iqm`. One seed has none."""
        if len(self.returns) < 2:
            return math.nan, math.nan
        low, high = bootstrap_interval(self.returns)
        return float(low), float(high)

    def plot(self, *others: Any, **options: Any) -> Any:
        """`ppo.plot` of this set, and of any others."""
        from ppo.report.plotting import plot

        return plot(self, *others, **options)


def seed_lines(results: RunSet) -> list[str]:
    lines = []
    for run in results.runs:
        earned = "" if run.eval_return is None else f"return {score(run.eval_return)}, "
        ending = f"{earned}{run.status} at {run.steps:,} steps in {duration(run.seconds)}"
        lines.append(f"Seed {run.seed}: {'failed' if run.error else ending}")
        lines += [f"  Advice: {advice}" for advice in run.advice]
    if len(results.returns) > 1:
        low, high = map(score, results.interval)
        lines.append(
            f"Interquartile mean of {len(results.returns)} seeds: {score(results.iqm)} "
            f"(95% bootstrap interval {low} to {high})"
        )
    return lines
