"""What sets and studies share: a folder of many runs, and one run as a job for a pool."""

import contextlib
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ppo.config.files import record_chosen, shown
from ppo.config.settings import Config, parse_settings
from ppo.errors import InputError, RunError
from ppo.interfaces import Settings
from ppo.launch import train_one
from ppo.runs.callbacks import StockCallback
from ppo.runs.folder import RunFolder, writing_in
from ppo.runs.ranks import is_launched
from ppo.runs.run import Run
from ppo.runs.spec import Request, RunSpec
from ppo.storage.locations import CONFIG, LAST, seed_folders
from ppo.storage.settings_file import write_settings
from ppo.studies.job_pool import JobPool
from ppo.vector.making.simulators import is_made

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
    eval_returns: tuple[float, ...] = ()  # of the episodes behind `eval_return`


class Reporter(StockCallback):
    """Reports how far a run has come, and stops it if the answer is True."""

    def __init__(self, report: Callable[[Report], object], by_stages: bool) -> None:
        self._report, self._by_stages, self._last = report, by_stages, -math.inf
        self.has_stopped = False

    def on_report(self, run: Run) -> None:
        stage = STAGES * run.steps // run.total_steps
        now = stage if self._by_stages else time.monotonic() // REPORT_SECONDS
        if now > self._last:
            self._last = now
            if self._report(Report(run.steps, run.total_steps, run.shown_return())):
                self.has_stopped = run.status == "running"
                run.stop()


@dataclass
class TrainingJob:
    request: Request
    by_stages: bool = False  # whether it reports by them, and not by the clock
    command: list[str] = field(default_factory=lambda: sys.orig_argv)

    def __call__(self, report: Callable[[Report], object]) -> SeedResult:
        sys.orig_argv = self.command  # the user's, for the run's record, and not this process's
        given = parse_settings(self.request.given)  # by which this process learns the secrets
        reporter = Reporter(report, self.by_stages)
        run = train_one(self.request._replace(given=given, use_preset=False, quiet=True), reporter)
        result = SeedResult(given["seed"], run.dir, run.status, run.steps, run.seconds)
        result.advice = tuple(run.advice)
        if not reporter.has_stopped:
            result.eval_return, result.eval_returns = run.eval_return, tuple(run.eval_returns)
        return result


def score_settings(
    pool: JobPool,
    spec: RunSpec,
    changes: Settings,
    seed: int,
    label: Path,
    answer: Callable[[Report], object] = lambda _: False,
) -> SeedResult:
    """Train a run that is not kept. It has no closing score if `answer` stopped it.

    A tracker names a run after its folder, so a tracked one trains in the study's, under `label`.
    """
    base = spec.config
    keywords = spec.chosen | share_of_workers(base, pool.cores) | changes
    home, prefix = (label.parent, f"{label.name}-") if base.track else (None, "ppo-trial-")
    with tempfile.TemporaryDirectory(prefix=prefix, dir=home) as folder:
        out = home / Path(folder).name if home else folder
        keywords |= {"seed": seed, "tensorboard": False}
        return pool.run(TrainingJob(Request(keywords, out), by_stages=True), answer)


def share_of_workers(config: Config, cores: int) -> Settings:
    """The `workers` setting of a run that has only `cores`, unless it has one already."""
    if config.workers is not None or config.backend != "subprocess" or os.name != "posix":
        return {}
    needs_one = config.step_timeout or config.max_restarts  # to outlive a hang or a segfault
    # With more it takes one a core by itself, unless its environment steps its own copies.
    return {} if cores > 1 or needs_one else {"workers": 0}


def create_folder(request: Request, spec: RunSpec, stack: contextlib.ExitStack) -> RunFolder:
    folder = RunFolder.create(request.out, spec.config.subject)
    stack.callback(folder.close)
    stack.enter_context(_discarding_if_refused(folder))
    write_config(folder, CONFIG, spec.chosen)
    return folder


def write_config(folder: RunFolder, name: str, chosen: Settings) -> None:
    with writing_in(folder.name):
        write_settings(folder.path / name, shown(record_chosen(chosen)))


def refuse_live_envs(given: Settings) -> None:
    if is_launched():
        raise InputError("seeds and trials share one machine's cores: start without torchrun.")
    envs = given.get("env"), given.get("eval_env")
    if any(map(is_made, envs)):
        raise InputError(
            "each run needs environments of its own: pass a name, or a function that makes one."
        )


@contextlib.contextmanager
def _discarding_if_refused(folder: RunFolder) -> Iterator[None]:
    """Wrong input that showed before anything was learned leaves no folder behind."""
    try:
        yield
    except (InputError, RunError):
        runs = seed_folders(folder.path)
        if folder.created and not any((run / LAST).exists() for run in runs):
            folder.close()
            shutil.rmtree(folder.path, ignore_errors=True)
        elif not runs:
            folder.discard()
        raise
