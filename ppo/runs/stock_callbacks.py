"""Stopping, progress and side files, as callbacks."""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from ppo.errors import notice
from ppo.interfaces import State
from ppo.report.curve import NotebookCurve
from ppo.report.metrics import MetricsFile
from ppo.report.progress import in_notebook, open_progress
from ppo.report.tensorboard_log import TensorBoardLog
from ppo.runs.callbacks import Callback
from ppo.runs.folder import RunFolder
from ppo.runs.run import Run
from ppo.storage.locations import env_label

if TYPE_CHECKING:
    from ppo.inference.evaluation import Evaluation

WRITE_SECONDS = 0.2
WriterT = TypeVar("WriterT", MetricsFile, TensorBoardLog)


class Stopping(Callback):
    """Ends the run at its total, its goal or its pause, or when its patience has run out."""

    def __init__(self, pause_at: int | None) -> None:
        self._pause_at = pause_at
        self._best, self._stale = -math.inf, 0

    def on_update(self, run: Run) -> None:
        goal = run.config.stop_at_return
        recent = None if goal is None else run.history.settled_return()
        if run.steps >= run.config.steps:
            run.status = "finished"
        elif goal is not None and recent is not None and recent >= goal:
            run.status = "reached"
        elif self._pause_at is not None and run.steps >= self._pause_at and run.status == "running":
            run.status = "paused"

    on_start = on_update

    def on_evaluation(self, run: Run, evaluation: "Evaluation") -> None:
        self._stale = 0 if evaluation.merit > self._best else self._stale + 1
        self._best = max(self._best, evaluation.merit)
        if run.config.patience and self._stale >= run.config.patience:
            run.stop()
            run.stop_reason = f"after {self._stale} evaluations with no gain"

    def state_dict(self) -> State:
        return {"stale_evaluations": self._stale, "best_evaluation": self._best}

    def load_state_dict(self, state: State) -> None:
        self._stale = state.get("stale_evaluations", 0)
        self._best = state.get("best_evaluation", -math.inf)


def shown_return(run: Run) -> float:
    """The recent return. In self-play, where that says nothing, the latest against random play."""
    if not run.config.self_play:
        return run.metrics[-1]["episode_return"]
    scores = run.metrics["eval_return"] if "eval_return" in run.metrics.columns else []
    return next((score for score in reversed(scores) if not math.isnan(score)), math.nan)


class ProgressDisplay(Callback):
    def on_start(self, run: Run) -> None:
        self._stack = contextlib.ExitStack()
        display = open_progress(run.steps, run.total_steps, "step", quiet=False)
        self._progress = self._stack.enter_context(display)
        self._curve = None
        if in_notebook():
            self._curve = NotebookCurve(run.metrics, env_label(run.config.subject))
            self._stack.callback(self._curve.draw)

    def on_update(self, run: Run) -> None:
        self._progress.note(run.metrics[-1])
        self._progress.show(run.steps, shown_return(run), run.steps - self._progress.first)
        if self._curve:
            self._curve.draw_if_due()

    def on_end(self, run: Run) -> None:
        self._stack.close()


class SideFile(Callback, Generic[WriterT]):
    """Keeps metrics.csv or TensorBoard's file up to date. Trouble with it never stops the run."""

    def __init__(self, name: str, folder: RunFolder, open_in: Callable[[Path], WriterT]) -> None:
        self._name, self._folder = name, folder
        self._open_in: Callable[[Path], WriterT] = open_in
        self._place = folder.path
        self._writer: WriterT = open_in(self._place)
        self._write_at, self._is_failing = 0.0, False

    def on_update(self, run: Run) -> None:
        if time.monotonic() >= self._write_at:
            self.write(run)

    def on_end(self, run: Run) -> None:
        self.write(run)

    def write(self, run: Run, sync: bool = False) -> None:
        self._write_at = time.monotonic() + WRITE_SECONDS
        if not len(run.metrics):
            return
        try:
            if self._folder.path != self._place:
                self._place = self._folder.path
                self._writer = self._open_in(self._place)
            self._writer.write(sync)
        except OSError as error:
            if not self._is_failing:
                notice(f"warning: can't write {self._name} in {run.dir}: {error.strerror}.")
            self._is_failing = True
        else:
            self._is_failing = False
