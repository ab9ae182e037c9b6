"""The same run on several seeds, side by side."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppo.config.parsing import count
from ppo.config.settings import parse_value
from ppo.config.stored import over
from ppo.errors import InputError, RunError, notice
from ppo.interfaces import Settings
from ppo.report.estimates import iqm_estimate, over_seeds
from ppo.report.metrics import mean
from ppo.report.progress import duration, in_notebook, mean_with_margin, open_progress, say
from ppo.runs.commands import command, resume_command
from ppo.runs.folder import RunFolder, writing_in
from ppo.runs.resuming import RefusedChangeError, resumed_run_spec
from ppo.runs.signals import interruptible
from ppo.runs.spec import Request, RunSpec, check_settings, new_run_spec
from ppo.storage.locations import CONFIG, is_set, seed_folder
from ppo.storage.settings_file import MAX_SEEDS, read_seed_count, read_settings, write_seed_count
from ppo.studies.job_pool import JobPool
from ppo.studies.jobs import (
    Report,
    SeedResult,
    TrainingJob,
    create_folder,
    refuse_live_envs,
    share_of_workers,
    write_config,
)
from ppo.utils.importing import name_of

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


def train_seeds(request: Request, seeds: object) -> RunSet:
    """Seeds count up from the setting `seed`, or from 0. A failed one is reported, not raised."""
    refuse_live_envs(request.given)
    quiet = request.quiet
    wanted = None if seeds is None else parse_value("seeds", seeds, count(1, MAX_SEEDS))
    with contextlib.ExitStack() as stack:
        if request.resume:
            folder = RunFolder.reopen(request.resume, request.out)
            stack.callback(folder.close)
            spec, total = _resumed(folder, request.given, wanted)
            write_config(folder, CONFIG, spec.chosen)
        else:
            given = request.given | {"seed": request.given.get("seed") or 0}
            spec, total = new_run_spec(given, request.use_preset), wanted or 1
            folder = create_folder(request, spec, stack)
        config = spec.config
        stack.enter_context(interruptible(f"Stopped. Resume with: {resume_command(folder.name)}"))
        with writing_in(folder.name):
            write_seed_count(folder.path, total)
        pool = stack.enter_context(JobPool(total))
        if not quiet:
            say(f"Training {total} seeds on {name_of(config.subject)}, {pool.size} at a time.")
        shared, jobs = _settings(spec) | share_of_workers(config, pool.cores), {}
        for seed in range(config.seed or 0, (config.seed or 0) + total):
            out = seed_folder(folder.name, seed)
            has_begun = (out / CONFIG).exists()
            jobs[seed] = request._replace(given=shared | {"seed": seed}, out=out, resume=has_begun)
        results = RunSet(folder.name, _run_all(pool, folder, jobs, config.steps, quiet))
    if not quiet:
        say(_summary(results))
    return results


def _resumed(folder: RunFolder, given: Settings, total: int | None) -> tuple[RunSpec, int]:
    """The settings and the number of seeds that a set goes on with."""
    if not is_set(folder.path):
        raise InputError(f"{folder.name} is a single run: resume it without --seeds.")
    before, written = read_seed_count(folder.path), read_settings(folder.path / CONFIG)
    if total is not None and total < before:
        raise InputError(f"--seeds is the total, and this set already has {before}.")
    spec = RunSpec(over(written, given))
    check_settings(config := spec.config)
    if config.seed != written.get("seed") or config.seed is None:
        raise InputError("--seed can't change when a set resumes.")
    for seed in range(config.seed, config.seed + before):  # refuse before anything is rewritten
        try:
            resumed_run_spec(seed_folder(folder.path, seed), _settings(spec) | {"seed": seed})
        except RefusedChangeError:
            raise
        except InputError:
            pass  # this seed's own files are at fault, and it alone will fail
    return spec, total or before


def _settings(spec: RunSpec) -> Settings:
    # An offline run finds its environment's name in its file.
    return {name: value for name, value in spec.chosen.items() if name != "env" or value}


def _run_all(
    pool: JobPool, folder: RunFolder, jobs: dict[int, Request], steps: int, quiet: bool
) -> list[SeedResult]:
    reached = dict.fromkeys(jobs, Report(0, steps, math.nan))
    is_resumed = any(job.resume for job in jobs.values())

    def run_one(seed: int) -> SeedResult:
        try:
            with writing_in(folder.name):
                folder.check()
            return pool.run(TrainingJob(jobs[seed]), lambda report: reached.update({seed: report}))
        except (InputError, RunError) as error:
            has_progress = is_resumed or any(report.steps for report in reached.values())
            if isinstance(error, InputError) and not has_progress:
                raise  # the same for every seed
            return SeedResult(seed, seed_folder(folder.name, seed), error=str(error))

    def tick() -> None:
        done = sum(min(report.steps, steps) for report in reached.values())
        returns = [report.recent_return for report in reached.values()]
        progress.show(done, mean([value for value in returns if not math.isnan(value)]), done)

    results = {}
    with open_progress(0, max(1, steps * len(jobs)), "step", quiet) as progress:
        for seed, result in pool.each(run_one, jobs, tick):
            results[seed] = result
            if result.error:
                notice(f"warning: seed {seed} failed, and the others go on: {result.error}")
    return [results[seed] for seed in jobs]


def _summary(results: RunSet) -> str:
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
