"""Keep a run on disk."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ppo.config.files import write_settings
from ppo.errors import RunError, notice, notice_once
from ppo.interfaces import State
from ppo.report.curve import draw_curve
from ppo.report.metrics import MetricsFile
from ppo.runs.callbacks import Callback
from ppo.runs.folder import RunFolder
from ppo.runs.kept_policies import KeptPolicies
from ppo.runs.opening import writing_in
from ppo.runs.run import Run
from ppo.runs.stock_callbacks import SideFile
from ppo.storage.checkpoint import write_checkpoint
from ppo.storage.locations import BEST, CONFIG, CURVE, FIRST_SAVE, LAST, METRICS, env_label
from ppo.storage.own_runs import note_own_run

# Saves come this often, or less often where that would take more than this share of the time.
SAVE_SECONDS, MAX_SAVE_SECONDS, SAVE_SHARE = 2.0, 60.0, 0.005
CURVE_SECONDS = 60.0


class Checkpointer(Callback):
    """Writes a run's folder. Only rank 0 has one. `content` gives the latest whole checkpoint."""

    def __init__(
        self, run: Run, folder: RunFolder, changes: list[str], content: Callable[[], State]
    ) -> None:
        self.run, self._folder, self._changes, self._content = run, folder, changes, content
        self.kept = KeptPolicies(run)
        self.metrics = SideFile(
            METRICS, folder, lambda path: MetricsFile(path / METRICS, run.metrics)
        )
        self.saved_steps = run.steps
        self._is_failing = False

    def on_start(self, run: Run) -> None:
        self._save_at = time.monotonic() + SAVE_SECONDS
        self._curve_at = time.monotonic() + CURVE_SECONDS
        with writing_in(run.dir):
            self._write_config(self._folder.path)

    def on_update(self, run: Run) -> None:
        """Write what is due. A full disk doesn't stop training, since space may come back."""
        now = time.monotonic()
        if now >= self._save_at or (self.kept.unwritten.keys() - {BEST} and not self._is_failing):
            try:
                self._write()
                self._is_failing = False
            except OSError as error:
                if not self._is_failing:
                    notice(f"warning: can't save in {run.dir}: {error.strerror}. Training goes on.")
                self._is_failing = True
            pause = (time.monotonic() - now) / SAVE_SHARE
            self._save_at = now + min(max(SAVE_SECONDS, pause), MAX_SAVE_SECONDS)
        if now >= self._curve_at:
            self._curve_at = now + CURVE_SECONDS
            self.draw()

    def save(self) -> None:
        """The last save. If the folder can't take it, the system's temporary folder may."""
        try:
            self._write()
        except OSError as error:
            older = " Its last checkpoint is unharmed." * self._folder.holds(LAST)
            raise RunError(
                f"can't save in {self.run.dir}: {error.strerror}.{older}{self._rescue()}"
            ) from error

    def draw(self) -> None:
        # Only beside a checkpoint, since resuming takes the picture for a sign of one.
        if len(self.run.metrics) and self._folder.holds(LAST):
            title = env_label(self.run.config.subject)
            draw_curve(self.run.metrics, title, self._folder.path / CURVE)

    def _write(self) -> None:
        # The checkpoint goes last, so that the other files are never behind it.
        self.metrics.write(self.run, sync=True)
        content = self._content()
        note_own_run(self._folder.path, content)
        with _marking_first_save(self._folder):
            self._write_kept()
            write_checkpoint(self._folder.path / LAST, content)
        self.run.dir, self.saved_steps = self._folder.name, content["training"]["steps"]

    def _write_kept(self) -> None:
        try:
            self.kept.write(self._folder.path)
        except OSError as error:
            notice_once(
                f"warning: can't write {next(iter(self.kept.unwritten), BEST)}: {error.strerror}."
            )

    def _write_config(self, folder: Path) -> None:
        write_settings(folder / CONFIG, self.run.policy.provenance.run_settings, self._changes)

    def _rescue(self) -> str:
        try:
            folder, content = Path(tempfile.mkdtemp(prefix="ppo-rescued-")), self._content()
            self._write_config(folder)
            MetricsFile(folder / METRICS, self.run.metrics).write()
            self.kept.write(folder)
            write_checkpoint(folder / LAST, content)
        except OSError:
            return ""
        return (
            f"\nThe run up to step {content['training']['steps']:,} is saved in {folder} instead."
        )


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
