"""The same run on several seeds, side by side."""

import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppo.config.files import read_settings, record, write_settings
from ppo.config.parsing import count
from ppo.config.settings import Config, parse_value
from ppo.errors import InputError, RunError, notice
from ppo.report.metrics import mean
from ppo.report.progress import in_notebook, open_progress, say
from ppo.runs.commands import command, resume_command
from ppo.runs.folder import RunFolder
from ppo.runs.opening import Request, writing_in
from ppo.runs.spec import RefusedChangeError, new_run_spec, resumed_run_spec
from ppo.storage.locations import CONFIG, SEEDS, is_set, seed_folder
from ppo.studies.folders import discarding_if_refused, refuse_live_envs, stopping_on_signals
from ppo.studies.job_pool import JobPool
from ppo.studies.jobs import SeedResult, TrainingJob, share_of_workers
from ppo.studies.results import RunSet, seed_lines
from ppo.utils.files import write_atomically
from ppo.utils.importing import name_of

MAX_SEEDS = 1000
FORMAT_VERSION = 1


def train_seeds(
    request: Request, seeds: Any, pause_at: int | None, quiet: bool, callback: Any
) -> RunSet:
    """Seeds count up from the setting `seed`, or from 0. A failed one is reported, not raised."""
    refuse_live_envs(request.given)
    wanted = None if seeds is None else parse_value("seeds", seeds, count(1, MAX_SEEDS))
    with contextlib.ExitStack() as stack:
        folder, config, total = (_reopen if request.resume else _create)(request, wanted, stack)
        stack.enter_context(discarding_if_refused(folder, not request.resume))
        stack.enter_context(stopping_on_signals(resume_command(folder.name)))
        with writing_in(folder.name):
            write_settings(folder.path / CONFIG, record(config))
            text = json.dumps({"format_version": FORMAT_VERSION, "seeds": total})
            write_atomically(folder.path / SEEDS, text.encode())
        pool = stack.enter_context(JobPool(total))
        if not quiet:
            say(f"Training {total} seeds on {name_of(config.subject)}, {pool.size} at a time.")
        shared = _settings(config) | share_of_workers(config, pool.cores) | {"pause_at": pause_at}
        jobs = {
            seed: TrainingJob(shared | _place(folder.name, seed), callback)
            for seed in range(config.seed, config.seed + total)
        }
        results = RunSet(folder.name, _run_all(pool, jobs, config.steps, quiet))
    if not quiet:
        say("\n".join([*seed_lines(results), *_next_steps(results)]))
    return results


def _create(
    request: Request, total: Any, stack: contextlib.ExitStack
) -> tuple[RunFolder, Any, int]:
    given = request.given | {"seed": request.given.get("seed") or 0}
    config = new_run_spec(given, request.use_preset).config
    folder = RunFolder.create(request.out, config.subject)
    stack.callback(folder.close)
    return folder, config, total


def _reopen(
    request: Request, total: Any, stack: contextlib.ExitStack
) -> tuple[RunFolder, Any, int]:
    folder = RunFolder.reopen(request.resume, request.out)
    stack.callback(folder.close)
    if not is_set(folder.path):
        raise InputError(f"{folder.name} is a single run: resume it without --seeds.")
    before, written = _read_count(folder.path / SEEDS), read_settings(folder.path / CONFIG)
    if total is not None and total < before:
        raise InputError(f"--seeds is the total, and this set already has {before}.")
    config = Config(**written | request.given)
    if config.seed != written.get("seed") or config.seed is None:
        raise InputError("--seed can't change when a set resumes.")
    for seed in range(config.seed, config.seed + before):  # refuse before anything is rewritten
        if (seed_folder(folder.path, seed) / CONFIG).exists():
            _check_resumable(seed_folder(folder.path, seed), replace(config, seed=seed))
    return folder, config, total or before


def _settings(config: Config) -> dict[str, Any]:
    # An offline run finds its environment's name in its file.
    return {name: value for name, value in vars(config).items() if name != "env" or value}


def _check_resumable(run: Path, config: Config) -> None:
    try:
        resumed_run_spec(run, _settings(config))
    except RefusedChangeError:
        raise
    except InputError:
        pass  # this seed's own files are at fault, and it alone will fail


def _read_count(path: Path) -> int:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError("it is from a newer release")
        return count(1, MAX_SEEDS)(content["seeds"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"can't read {path}: {error}.") from None


def _place(folder: Path, seed: int) -> dict[str, Any]:
    run = seed_folder(folder, seed)
    return {"seed": seed, "out": run, "resume": (run / CONFIG).exists(), "no_preset": True}


def _run_all(
    pool: JobPool, jobs: dict[int, TrainingJob], steps: int, quiet: bool
) -> list[SeedResult]:
    reached = dict.fromkeys(jobs, (0, math.nan))  # steps and recent return
    errors: dict[int, Exception] = {}

    def run_one(seed: int) -> SeedResult:
        try:
            return pool.run(jobs[seed], _noting(reached, seed))
        except (InputError, RunError) as error:
            errors[seed] = error
            return SeedResult(seed, jobs[seed].keywords["out"], error=str(error))

    with open_progress(0, max(1, steps * len(jobs)), "step", quiet) as progress:

        def tick() -> None:
            done = sum(min(taken, steps) for taken, _ in reached.values())
            if done:
                progress.show(
                    done, mean([r for _, r in reached.values() if not math.isnan(r)]), done
                )

        results = {}
        for seed, result in pool.each(run_one, jobs, tick):
            results[seed] = result
            if isinstance(errors.get(seed), InputError) and not _has_progress(jobs, reached):
                raise errors[seed]  # the same for every seed
            if result.error:
                notice(f"warning: seed {seed} failed, and the others go on: {result.error}")
    return [results[seed] for seed in jobs]


def _noting(reached: dict[int, tuple[int, float]], seed: int) -> Callable[[Any], None]:
    return lambda report: reached.update({seed: (report[0], report[2])})


def _has_progress(jobs: dict[int, TrainingJob], reached: dict[int, tuple[int, float]]) -> bool:
    return any(job.keywords["resume"] or reached[seed][0] for seed, job in jobs.items())


def _next_steps(results: RunSet) -> list[str]:
    lines = [f"Saved in {results.dir}"]
    if any(run.status in ("failed", "paused", "stopped") for run in results.runs):
        lines.append(f"Resume:  {resume_command(results.dir)}")
    plot = f"ppo.plot({str(results.dir)!r})" if in_notebook() else command("plot", results.dir)
    return [*lines, f"Plot:    {plot}"]
