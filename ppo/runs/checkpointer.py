"""Keep a run on disk."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ppo.errors import InputError, RunError, notice, notice_once
from ppo.report.curve import draw_curve
from ppo.report.metrics import MetricsFile
from ppo.report.tensorboard_log import TensorBoardLog
from ppo.runs.best import Best
from ppo.runs.callbacks import StockCallback
from ppo.runs.commands import resume_command
from ppo.runs.folder import RunFolder, writing_in
from ppo.runs.run import Run
from ppo.runs.signals import SignalGuard
from ppo.runs.spec import RunSpec
from ppo.runs.state import RunState
from ppo.storage.checkpoint_file import write_checkpoint
from ppo.storage.locations import BEST, CONFIG, CURVE, FIRST_SAVE, LAST, METRICS, env_label
from ppo.storage.own_runs import note_own_run
from ppo.storage.settings_file import write_settings

# Saves come this often, or less often where that would take more than this share of the time.
SAVE_SECONDS, MAX_SAVE_SECONDS, SAVE_SHARE = 2.0, 60.0, 0.005
CURVE_SECONDS, ROW_SECONDS = 60.0, 0.2


class Checkpointer(StockCallback):
    """Writes a run's folder. Only rank 0 has one."""

    def __init__(
        self,
        run: Run,
        spec: RunSpec,
        folder: RunFolder,
        state: RunState,
        best: Best,
        guard: SignalGuard,
    ) -> None:
        self._run, self._spec, self._folder = run, spec, folder
        self._state, self._best, self._guard = state, best, guard
        if run.steps:
            MetricsFile(folder.path / METRICS, run.metrics).read(run.steps)
        # Trouble with these never stops the run.
        self._side_files: dict[str, MetricsFile | TensorBoardLog] = {
            METRICS: MetricsFile(folder.path / METRICS, run.metrics)
        }
        if run.config.tensorboard:
            self._side_files["TensorBoard's file"] = TensorBoardLog(folder.path, run.metrics)
        self._failing: set[str] = set()  # each is told of once
        self._refuge: Path | None = None
        run.saved_steps = run.steps

    def on_start(self, run: Run) -> None:
        now = time.monotonic()
        self._rows_at, self._save_at, self._curve_at = now, now + SAVE_SECONDS, now + CURVE_SECONDS
        with writing_in(run.dir):
            self._write_config(self._folder.path)
        self._written_config = run.config

    def on_report(self, run: Run) -> None:
        now = time.monotonic()
        if now >= self._rows_at:
            self._write_rows()
        has_kept = self._best.unwritten.keys() - {BEST} and LAST not in self._failing
        if now >= self._save_at or has_kept:
            self._save_if_possible()
            pause = (time.monotonic() - now) / SAVE_SHARE
            self._save_at = now + min(max(SAVE_SECONDS, pause), MAX_SAVE_SECONDS)
        if now >= self._curve_at:
            self._curve_at = now + CURVE_SECONDS
            self._draw()

    def on_stop(self, run: Run, error: BaseException | None) -> None:
        """Save however the loop has ended, and have an error say so."""
        if self._guard.forced:  # which may have cut an update in two
            return
        try:
            if not isinstance(error, InputError | RunError):
                self._save_for_good()
            elif run.steps:
                error.args = (f"{error}\n{self._save_after_error()}",)
        finally:
            self._draw()

    def on_end(self, run: Run) -> None:
        self._write_rows()

    def _save_if_possible(self) -> None:
        """A full disk doesn't stop training, since space may come back."""
        try:
            self._save()
            self._failing.discard(LAST)
        except OSError as error:
            elsewhere = self._rescue() if isinstance(error, FileNotFoundError) else ""
            cause = f"can't save in {self._run.dir}: {error.strerror}."
            self._warn(LAST, f"{cause} Training goes on.{elsewhere}")

    def _save_for_good(self) -> None:
        try:
            self._save()
        except OSError as error:
            older = " Its last checkpoint is unharmed." * self._folder.holds(LAST)
            raise RunError(
                f"can't save in {self._run.dir}: {error.strerror}.{older}{self._rescue()}"
            ) from error

    def _save_after_error(self) -> str:
        try:
            self._save_for_good()
        except RunError as failure:
            return str(failure)
        steps, again = self._run.saved_steps, resume_command(self._run.dir)
        return f"The run is saved up to step {steps:,}: fix the cause, then {again}"

    def _save(self) -> None:
        """The checkpoint goes last, so that the other files are never behind it."""
        folder, content = self._folder.path, self._state.content()
        self._write_rows(sync=True)
        if self._run.config is not self._written_config:
            self._write_config(folder)
            self._written_config = self._run.config
        note_own_run(folder, content)
        with _marking_first_save(self._folder):
            try:
                self._best.write(folder)
            except OSError as error:
                name = next(iter(self._best.unwritten), BEST)
                notice_once(f"warning: can't write {name}: {error.strerror}.")
            write_checkpoint(folder / LAST, content)
        self._run.saved_steps = content["training"]["steps"]

    def _rescue(self) -> str:
        """Where the folder can't take the run, the system's temporary folder may."""
        try:
            self._refuge = folder = self._refuge or Path(tempfile.mkdtemp(prefix="ppo-rescued-"))
            self._write_config(folder)
            (folder / METRICS).unlink(missing_ok=True)
            MetricsFile(folder / METRICS, self._run.metrics).write()
            self._best.write(folder)
            write_checkpoint(folder / LAST, content := self._state.content())
        except OSError:
            return ""
        steps = content["training"]["steps"]
        return f"\nThe run up to step {steps:,} is saved in {folder} instead."

    def _write_config(self, folder: Path) -> None:
        write_settings(folder / CONFIG, self._run.shown_settings(), self._spec.all_changes())

    def _write_rows(self, sync: bool = False) -> None:
        self._rows_at = time.monotonic() + ROW_SECONDS
        for name, file in self._side_files.items() if len(self._run.metrics) else ():
            try:
                self._folder.check()
                file.write(sync and name == METRICS)
                self._failing.discard(name)
            except OSError as error:
                self._warn(name, f"can't write {name} in {self._run.dir}: {error.strerror}.")

    def _draw(self) -> None:
        # Only beside a checkpoint, since resuming takes the picture for a sign of one.
        if len(self._run.metrics) and self._folder.holds(LAST):
            title = env_label(self._run.config.subject)
            draw_curve(self._run.metrics, title, self._folder.path / CURVE)

    def _warn(self, name: str, text: str) -> None:
        if name not in self._failing:
            self._failing.add(name)
            notice(f"warning: {text}")


@contextlib.contextmanager
def _marking_first_save(folder: RunFolder) -> Iterator[None]:
    """A kill in it leaves policies but no checkpoint, which would pass for a lost checkpoint."""
    if not folder.holds(LAST):
        (folder.path / FIRST_SAVE).touch()
    try:
        yield
    except OSError:  # on a full disk the run goes on, and its policies come to be worth keeping
        (folder.path / FIRST_SAVE).unlink(missing_ok=True)
        raise
    (folder.path / FIRST_SAVE).unlink(missing_ok=True)
