"""Keep a run on disk, and bring it back."""

import math
import tempfile
import time
from pathlib import Path

from ppo.config.files import write_settings
from ppo.errors import RunError, notice
from ppo.interfaces import State
from ppo.report.curve import draw_curve
from ppo.report.metrics import MetricsFile
from ppo.report.tensorboard_log import TensorBoardLog
from ppo.runs.opening import writing_in
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec
from ppo.storage.archive import write_archive
from ppo.storage.checkpoint import describe_policy, load_weights
from ppo.storage.locations import BEST, CHECKPOINT, CONFIG, CURVE, LAST, METRICS, env_label

# Saves come this often, or less often where that would take more than this share of the time.
SAVE_SECONDS, MAX_SAVE_SECONDS, SAVE_SHARE = 2.0, 60.0, 0.005
METRICS_SECONDS, CURVE_SECONDS = 0.2, 60.0


def restore(run: Run, saved: State) -> None:
    """Bring a run back from its checkpoint, all but its environments."""
    state = saved["training"]
    if "weights" in saved:  # a planner has none of its own
        load_weights(run.policy, saved)
    run.learner.load_state_dict(state["learner"])
    run.steps, run.seconds = state["steps"], state["seconds"]
    run.history.load_state_dict(state)


class Checkpointer:
    """Writes a run's folder. Only rank 0 has one."""

    def __init__(self, run: Run, folder: Path, spec: RunSpec) -> None:
        self.run, self.folder = run, folder
        self._board = TensorBoardLog(folder, run.metrics) if run.config.tensorboard else None
        self._metrics = MetricsFile(folder / METRICS, run.metrics)
        state = spec.resumed["training"] if spec.resumed else {}
        self._changes = state.get("changes", []) + spec.changes
        self._best_return = state.get("best_return", -math.inf)
        self._best: State | None = None  # until it is written
        self._tensors = run.policy.state_dict(keep_vars=True)
        self._envs = state.get("envs") or run.envs.tracker.snapshot()
        self._other_ranks = state.get("other_ranks", [])
        self._save_at = time.monotonic() + SAVE_SECONDS
        self._curve_at = time.monotonic() + CURVE_SECONDS
        self._metrics_at = 0.0
        self._failing = False
        if run.steps:
            self._metrics.read(run.steps)
        with writing_in(run.dir):
            self._write_config(folder)

    def note_update(self, other_ranks: list[State]) -> None:
        """Mark the moment after an update. Whatever happens next, the run is saved as it is now."""
        self._envs, self._other_ranks = self.run.envs.tracker.snapshot(), other_ranks
        recent = self.run.history.settled_return()
        if recent is None or recent > self._best_return:
            self._best = describe_policy(self.run.policy, self._tensors)
            self._best_return = -math.inf if recent is None else recent

    def keep_up(self) -> None:
        """Write what is due. A full disk doesn't stop training, since space may come back."""
        now = time.monotonic()
        try:
            if now >= self._metrics_at:
                self._metrics_at = now + METRICS_SECONDS
                self._write_metrics()
            if now >= self._save_at:
                self._save_at = now + SAVE_SECONDS
                self._write(self.folder)
                pause = (time.monotonic() - now) / SAVE_SHARE
                self._save_at = now + min(max(SAVE_SECONDS, pause), MAX_SAVE_SECONDS)
                self._failing = False
        except OSError as error:
            if not self._failing:
                notice(
                    f"warning: can't save in {self.run.dir}: {error.strerror}. Training goes on."
                )
            self._failing = True
        if now >= self._curve_at:
            self._curve_at = now + CURVE_SECONDS
            self.draw()

    def save(self) -> None:
        """The last save. If the folder can't take it, the system's temporary folder may."""
        try:
            self._write(self.folder)
        except OSError as error:
            raise RunError(
                f"can't save in {self.run.dir}: {error.strerror}. Its last checkpoint is unharmed."
                + self._rescue()
            ) from error

    def draw(self) -> None:
        if len(self.run.metrics):
            draw_curve(self.run.metrics, env_label(self.run.config.subject), self.folder / CURVE)

    def _write_metrics(self, sync: bool = False) -> None:
        self._metrics.write(sync)
        if self._board:
            self._board.write()

    def _write_config(self, folder: Path) -> None:
        write_settings(folder / CONFIG, self.run.policy.provenance.run_settings, self._changes)

    def _write(self, folder: Path) -> None:
        # The checkpoint goes last, so that the other files are never behind it.
        run = self.run
        if len(run.metrics):
            self._write_metrics(sync=True)
        if self._best:
            write_archive(folder / BEST, CHECKPOINT, self._best)
            self._best = None
        # A callback may have set attributes since the update.
        attributes = self._envs["attributes"] | run.envs.tracker.storable_attributes()
        state = {
            "steps": run.steps,
            "seconds": run.seconds,
            "best_return": self._best_return,
            "changes": self._changes,
            "learner": run.learner.state_dict(),
            "envs": self._envs | {"attributes": attributes},
            "other_ranks": self._other_ranks,
            **run.history.state_dict(),
        }
        write_archive(folder / LAST, CHECKPOINT, describe_policy(run.policy) | {"training": state})

    def _rescue(self) -> str:
        try:
            folder = Path(tempfile.mkdtemp(prefix="ppo-rescued-"))
            self._metrics = MetricsFile(folder / METRICS, self.run.metrics)
            self._board = None
            self._write_config(folder)
            self._write(folder)
        except OSError:
            return ""
        return f"\nThe run up to step {self.run.steps:,} is saved in {folder} instead."
