"""What a set of seeds comes to."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo.report.estimates import iqm_estimate, over_seeds
from ppo.report.progress import duration, in_notebook, mean_with_margin
from ppo.runs.commands import command, resume_command
from ppo.studies.jobs import SeedResult

if TYPE_CHECKING:
    from ppo.report.chart import Chart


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
        return iqm_estimate(self.returns).value

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `iqm`, over seeds. One seed has none."""
        return iqm_estimate(self.returns).interval

    def plot(self, *others: object, **options: Any) -> "Chart":
        """`ppo.plot` of this set, and of any others."""
        from ppo.report.plotting import plot

        return plot(self, *others, **options)


def summary(results: RunSet) -> str:
    lines = []
    for run in results.runs:
        earned = "" if run.eval_return is None else f"return {mean_with_margin(run.eval_returns)}, "
        ending = f"{earned}{run.status} at {run.steps:,} steps in {duration(run.seconds)}"
        lines.append(f"Seed {run.seed}: {'failed' if run.error else ending}")
        lines += [f"  Advice: {advice}" for advice in run.advice]
    if len(results.returns) > 1:
        lines.append(over_seeds(results.returns))
    lines.append(f"Saved in {results.dir}")
    if any(run.status in ("failed", "paused", "stopped") for run in results.runs):
        lines.append(f"Resume:  {resume_command(results.dir)}")
    plot = f"ppo.plot({str(results.dir)!r})" if in_notebook() else command("plot", results.dir)
    return "\n".join([*lines, f"Plot:    {plot}"])
