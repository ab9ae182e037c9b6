"""One run as a job for a pool."""

import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ppo.config.settings import Config, parse_settings
from ppo.interfaces import Settings
from ppo.methods import method_for
from ppo.runs.opening import Request
from ppo.runs.run import Run
from ppo.runs.session import Options
from ppo.studies.job_pool import JobPool
from ppo.training import train_run

REPORT_SECONDS = 0.2
STAGES = 10  # a trial reports at each such share of its steps


class Report(NamedTuple):
    """How far a job has come."""

    steps: int
    total_steps: int
    recent_return: float


@dataclass
class SeedResult:
    """How one run of a set ended. `error` is None unless it failed."""

    seed: int
    dir: Path
    status: str = "failed"
    steps: int = 0
    seconds: float = 0.0
    eval_return: float | None = None
    advice: tuple[str, ...] = ()
    error: str | None = None


@dataclass
class TrainingJob:
    """Reports how far it has come, and stops early if the answer is True."""

    keywords: Settings
    callback: Callable[[Run], object] | None = None
    by_stages: bool = False  # and not by the clock

    def __call__(self, report: Callable[[Report], object]) -> SeedResult:
        last = -math.inf

        def after_update(run: Run) -> object:
            nonlocal last
            stage = STAGES * run.steps // run.total_steps
            now = stage if self.by_stages else time.monotonic() // REPORT_SECONDS
            if now > last:
                last = now
                if report(Report(run.steps, run.total_steps, run.metrics[-1]["episode_return"])):
                    run.stop()
            return self.callback(run) if self.callback else None

        given = dict(self.keywords)
        request = Request(
            {}, given.pop("out"), given.pop("resume", False), not given.pop("no_preset")
        )
        options = Options(given.pop("pause_at", None), True, after_update, notes_rounding=False)
        run = train_run(request._replace(given=parse_settings(given)), options, method_for)
        ending = run.status, run.steps, run.seconds, run.eval_return, tuple(run.advice)
        return SeedResult(given["seed"], run.dir, *ending)


def score_settings(
    pool: JobPool,
    base: Config,
    changes: Settings,
    seed: int,
    answer: Callable[[Report], object] = lambda _: False,
) -> float | None:
    """The closing evaluation of a run that is not kept, or None if `answer` stopped it."""
    keywords = vars(base) | share_of_workers(base, pool.cores) | changes
    with tempfile.TemporaryDirectory(prefix="ppo-trial-") as folder:
        keywords |= {"seed": seed, "out": folder, "no_preset": True, "tensorboard": False}
        result = pool.run(TrainingJob(keywords, by_stages=True), answer)
    return None if result.status == "stopped" else result.eval_return


def share_of_workers(config: Config, cores: int) -> Settings:
    """The `workers` setting of a run that has only `cores`, unless it has one already."""
    if config.workers is not None or config.backend != "subprocess" or os.name != "posix":
        return {}
    needs_one = config.step_timeout or config.max_restarts  # to outlive a hang or a segfault
    return {"workers": cores if cores > 1 or needs_one else 0}
