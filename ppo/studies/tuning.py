"""Search for good settings with Optuna, and check the winner on fresh seeds."""

import contextlib
import math
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo.config.files import read_settings, record, write_settings
from ppo.config.parsing import count
from ppo.config.settings import parse_settings, parse_value
from ppo.errors import InputError, RunError, notice
from ppo.report.metrics import mean
from ppo.report.progress import say, score
from ppo.runs.commands import command
from ppo.runs.opening import Request, writing_in
from ppo.storage.locations import TUNED
from ppo.studies.folders import discarding_if_refused, refuse_live_envs, stopping_on_signals
from ppo.studies.job_pool import JobPool
from ppo.studies.jobs import score_settings
from ppo.studies.search import propose
from ppo.studies.study import Study, open_study
from ppo.utils.importing import name_of
from ppo.utils.seeds import derive_seed

PathLike = str | os.PathLike[str]
DEFAULT_TRIALS = 20


@dataclass
class Tuning:
    """What `tune` found. The returns are those of fresh seeds, which the search never saw."""

    dir: Path
    config: Path  # the file for --config
    settings: dict[str, Any]  # the winner's, where they were searched
    trials: int
    returns: list[float]
    baseline_returns: list[float]


def tune(
    env: Any = None,
    *,
    trials: int | str | None = None,
    check_seeds: int | str = 3,
    out: PathLike | None = None,
    config: PathLike | None = None,
    resume: PathLike | bool = False,
    no_preset: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Tuning:
    """Try `trials` settings in all. Any setting that is given stays fixed.

    The first trial has the settings that `train` would use. The best is then compared with those
    on `check_seeds` fresh seeds, and the better of the two is written for `--config`.
    """
    given = read_settings(config) if config else {}
    given |= parse_settings(settings if env is None else {"env": env, **settings})
    refuse_live_envs(given)
    wanted = None if trials is None else parse_value("trials", trials, count(1, 10**6))
    checks = parse_value("check_seeds", check_seeds, count(1, 1000))
    with contextlib.ExitStack() as stack:
        study = open_study(Request(given, out, resume, not no_preset), stack)
        folder, total = study.folder, study.total_trials(wanted, DEFAULT_TRIALS)
        stack.enter_context(discarding_if_refused(folder, not resume))
        stack.enter_context(stopping_on_signals(command("tune", "--resume", folder.name)))
        pool = stack.enter_context(JobPool(max(total, 2 * checks)))
        if not quiet:
            say(
                f"Tuning on {name_of(study.base.env)}: {total} trials of {study.base.steps:,} "
                f"steps, {pool.size} at a time."
            )
        _search(study, pool, total, quiet)
        winner = study.winner()
        returns, baseline = _check(study, pool, winner, checks)
        kept = winner if mean(returns) >= mean(baseline) else {}
        with writing_in(folder.name):
            write_settings(folder.path / TUNED, record(study.base) | kept | {"seed": None})
        result = Tuning(folder.name, folder.name / TUNED, winner, study.done(), returns, baseline)
    if not quiet:
        say(_summary(result))
    return result


def _search(study: Study, pool: JobPool, total: int, quiet: bool) -> None:
    asking = threading.Lock()

    def run_trial(_: int) -> str:
        with asking:
            trial, is_baseline = study.ask()
            values = {} if is_baseline else propose(trial, study.base, study.fixed)
        seed = derive_seed(study.base.seed, "trial", trial.number)
        try:
            earned = score_settings(pool, study.base, values, seed, study.pruner(trial))
        except (InputError, RunError) as error:
            # The baseline's failure is the environment's or the user's, and would be every trial's.
            if is_baseline:
                raise
            study.tell(trial, values, math.nan)
            notice(f"warning: trial {trial.number} failed: {error}")
            return f"Trial {trial.number}: failed  {_flags(values)}"
        study.tell(trial, values, earned)
        outcome = "pruned" if earned is None else f"return {score(earned)}"
        return f"Trial {trial.number}: {outcome}  {_flags(values)}"

    for _, line in pool.each(run_trial, range(total - study.done())):
        if not quiet:
            say(line)


def _check(study: Study, pool: JobPool, winner: dict[str, Any], seeds: int) -> list[list[float]]:
    """The returns of the winner and of the baseline, on the same fresh seeds."""

    def earned(job: tuple[bool, int]) -> float:
        values, seed = winner if job[0] else {}, derive_seed(study.base.seed, "check", job[1])
        key = f"check of {_flags(values)} on seed {seed}"
        return study.remembered(key, lambda: score_settings(pool, study.base, values, seed))

    jobs = [(tuned, k) for k in range(seeds) for tuned in {False, bool(winner)}]
    scores = dict(pool.each(earned, jobs))
    return [[scores[tuned, k] for k in range(seeds)] for tuned in (bool(winner), False)]


def _flags(values: dict[str, Any]) -> str:
    words = (f"--{name.replace('_', '-')} {value:g}" for name, value in sorted(values.items()))
    return " ".join(words) or "(the untuned settings)"


def _summary(result: Tuning) -> str:
    lines = [f"Best of {result.trials} trials: {_flags(result.settings)}", "On fresh seeds:"]
    for name, returns in [("best", result.returns), ("untuned", result.baseline_returns)]:
        lines.append(f"  {name:8} {score(mean(returns))}  ({'  '.join(map(score, returns))})")
    if mean(result.returns) < mean(result.baseline_returns):
        lines.append("The best trial did not hold up, so the file keeps the untuned settings.")
    return "\n".join([*lines, f"Train:   {command('train', '--config', result.config)}"])
