"""Search for good settings with Optuna, and check the winner on fresh seeds."""

import contextlib
import importlib.util
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ppo.config.parsing import count
from ppo.config.settings import flag, parse_settings, parse_value
from ppo.errors import InputError, RunError, missing_package, notice
from ppo.interfaces import EnvSource, Numbers, PathLike
from ppo.report.metrics import mean
from ppo.report.progress import mean_with_margin, say, score
from ppo.runs.commands import command
from ppo.runs.signals import interruptible
from ppo.runs.spec import Request
from ppo.storage.locations import TUNED
from ppo.storage.settings_file import read_settings
from ppo.studies.job_pool import JobPool
from ppo.studies.jobs import refuse_live_envs, score_settings, write_config
from ppo.utils.importing import name_of
from ppo.utils.seeds import derive_seed

if TYPE_CHECKING:
    from ppo.studies.study import Study


@dataclass
class Tuning:
    """What `tune` found. The returns are those of fresh seeds, which the search never saw."""

    dir: Path
    config: Path  # the file for --config
    settings: Numbers  # the winner's, where they were searched
    trials: int
    returns: list[float]
    baseline_returns: list[float]


def tune(
    env: EnvSource = None,
    *,
    trials: int | str | None = None,
    check_seeds: int | str = 3,
    out: PathLike | None = None,
    config: PathLike | None = None,
    resume: PathLike | bool = False,
    no_preset: bool = False,
    quiet: bool = False,
    **settings: object,
) -> Tuning:
    """Try `trials` settings in all. Any setting that is given stays fixed.

    The first trial has the settings that `train` would use. The best is then compared with those
    on `check_seeds` fresh seeds, and the better of the two is written for `--config`.
    """
    given = parse_settings(settings if env is None else {"env": env, **settings})
    is_tracked = "track" in given
    given = read_settings(config, given) if config else given
    if not is_tracked and given.pop("track", None):  # a file is mostly one run's
        notice(f"note: trials are tracked only with --track, whatever {config} says.")
    refuse_live_envs(given)
    wanted = None if trials is None else parse_value("trials", trials, count(1, 10**6))
    checks = parse_value("check_seeds", check_seeds, count(1, 1000))
    if importlib.util.find_spec("optuna") is None:
        raise missing_package("tuning", "optuna")
    from ppo.studies.study import open_study

    with contextlib.ExitStack() as stack:
        study = open_study(Request(given, out, resume, not no_preset), stack)
        folder, total = study.folder, study.total_trials(wanted)
        again = command("tune", "--resume", folder.name)
        stack.enter_context(interruptible(f"Stopped. Resume with: {again}"))
        pool = stack.enter_context(JobPool(max(total, 2 * checks)))
        if not quiet:
            say(
                f"Tuning on {name_of(study.base.subject)}: {total} trials of {study.base.steps:,} "
                f"steps, {pool.size} at a time."
            )
        _search(study, pool, total, quiet)
        winner = study.winner()
        returns, baseline = _check(study, pool, winner, checks)
        kept = winner if mean(returns) >= mean(baseline) else {}
        write_config(folder, TUNED, study.spec.chosen | kept | {"seed": None})
        result = Tuning(folder.name, folder.name / TUNED, winner, study.done(), returns, baseline)
    if not quiet:
        say(_summary(result))
    return result


def _search(study: "Study", pool: JobPool, total: int, quiet: bool) -> None:
    def run_trial(_: int) -> str:
        trial, values = study.ask()
        seed = derive_seed(study.base.seed, "trial", trial.number)
        label, answer = study.folder.name / f"trial-{trial.number}", partial(study.is_behind, trial)
        try:
            run = score_settings(pool, study.spec, values, seed, label, answer)
        except (InputError, RunError) as error:
            # The baseline's failure is the environment's or the user's, and would be every trial's.
            if not values:
                raise
            study.tell(trial, values, math.nan)
            notice(f"warning: trial {trial.number} failed: {error}")
            return f"Trial {trial.number}: failed  {_flags(values)}"
        study.tell(trial, values, run.eval_return)
        outcome = f"return {mean_with_margin(run.eval_returns)}" if run.eval_returns else "pruned"
        return f"Trial {trial.number}: {outcome}  {_flags(values)}"

    for _, line in pool.each(run_trial, range(total - study.done())):
        if not quiet:
            say(line)


def _check(study: "Study", pool: JobPool, winner: Numbers, repeats: int) -> list[list[float]]:
    """The returns of the winner and of the baseline, on the same fresh seeds."""
    seeds = [derive_seed(study.base.seed, "check", k) for k in range(repeats)]
    key = "check of {} on seed {}".format  # under which the study stores a score
    jobs = {
        key(_flags(values), seed): partial(score_settings, pool, study.spec, values, seed, label)
        for seed in seeds
        for values in ({}, winner)
        for label in [study.folder.name / ("check-best" if values else "check-untuned")]
    }
    earned = dict(
        pool.each(lambda name: study.remembered(name, lambda: jobs[name]().eval_return), jobs)
    )
    scores = cast(Numbers, earned)  # only a pruned trial has no score
    return [[scores[key(_flags(values), seed)] for seed in seeds] for values in (winner, {})]


def _flags(values: Numbers) -> str:
    words = (f"{flag(name)} {value:g}" for name, value in sorted(values.items()))
    return " ".join(words) or "(the untuned settings)"


def _summary(result: Tuning) -> str:
    lines = [
        f"Best of {result.trials} trials: {_flags(result.settings)}",
        "On fresh seeds (95% intervals):",
    ]
    for name, returns in [("best", result.returns), ("untuned", result.baseline_returns)]:
        lines.append(f"  {name:8} {mean_with_margin(returns)}  ({'  '.join(map(score, returns))})")
    if mean(result.returns) < mean(result.baseline_returns):
        lines.append("The best trial did not hold up, so the file keeps the untuned settings.")
    return "\n".join([*lines, f"Train:   {command('train', '--config', result.config)}"])
