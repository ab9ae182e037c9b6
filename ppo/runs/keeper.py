"""Keep a run on disk, and bring it back."""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

from ppo.archive import can_pack, write_archive
from ppo.checkpoint import describe_policy, load_weights
from ppo.config_file import to_toml
from ppo.errors import RunError, notice
from ppo.files import write_atomically
from ppo.locations import BEST, CHECKPOINT, CONFIG, CURVE, LAST, METRICS
from ppo.report.curve import draw_curve
from ppo.report.metrics import MetricsFile
from ppo.runs.folder import env_label
from ppo.runs.run import Run
from ppo.vector.snapshot import take_snapshot

# Saves come this often, or less often where that would take more than this share of the time.
SAVE_SECONDS, MAX_SAVE_SECONDS, SAVE_SHARE = 2.0, 60.0, 0.005
METRICS_SECONDS, CURVE_SECONDS = 0.2, 60.0


class Keeper:
    def __init__(self, run: Run, folder: Path) -> None:
        self.run, self.folder = run, folder
        self.changes: list[str] = []
        self._metrics = MetricsFile(folder / METRICS, run.metrics)
        self._best_return = -math.inf
        self._best: dict[str, Any] | None = None  # until it is written
        self._tensors = run.policy.state_dict(keep_vars=True)
        self._envs = take_snapshot(run.envs)
        self._save_at = time.monotonic() + SAVE_SECONDS
        self._curve_at = time.monotonic() + CURVE_SECONDS
        self._metrics_at = 0.0
        self._failing = False

    def restore(self, saved: dict[str, Any]) -> None:
        run, state = self.run, saved["training"]
        load_weights(run.policy, saved)
        run.learner._restore(state["learner"])
        run.steps, run.seconds, run._recent = state["steps"], state["seconds"], state["recent"]
        self._best_return, self._envs = state["best_return"], state["envs"]
        self.changes = state["changes"]
        if run.steps:
            self._metrics.read(run.steps)

    def note_update(self) -> None:
        """Mark the moment after an update. Whatever happens next, the run is saved as it is now."""
        self._envs = take_snapshot(self.run.envs)
        recent = self.run._settled_return()
        if recent is None or recent > self._best_return:
            self._best = describe_policy(self.run.policy, self._tensors)
            self._best_return = -math.inf if recent is None else recent

    def keep_up(self) -> None:
        """Write what is due. A full disk doesn't stop training, since space may come back."""
        now = time.monotonic()
        try:
            if now >= self._metrics_at:
                self._metrics_at = now + METRICS_SECONDS
                self._metrics.write()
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
            draw_curve(self.run.metrics, env_label(self.run.config.env), self.folder / CURVE)

    def write_config(self, folder: Path) -> None:
        text = to_toml(self.run.policy._run_settings, self.changes)
        write_atomically(folder / CONFIG, text.encode())

    def _write(self, folder: Path) -> None:
        # The checkpoint goes last, so that the other files are never behind it.
        run = self.run
        if len(run.metrics):
            self._metrics.write(sync=True)
        if self._best:
            write_archive(folder / BEST, CHECKPOINT, self._best)
            self._best = None
        # A callback may have set attributes since the update.
        attributes = self._envs["attributes"] | run.envs._attributes
        attributes = {name: values for name, values in attributes.items() if can_pack(values)}
        state = {
            "steps": run.steps,
            "seconds": run.seconds,
            "recent": run._recent,
            "best_return": self._best_return,
            "changes": self.changes,
            "learner": run.learner._state(),
            "envs": self._envs | {"attributes": attributes},
        }
        write_archive(folder / LAST, CHECKPOINT, describe_policy(run.policy) | {"training": state})

    def _rescue(self) -> str:
        try:
            folder = Path(tempfile.mkdtemp(prefix="ppo-rescued-"))
            self._metrics = MetricsFile(folder / METRICS, self.run.metrics)
            self.write_config(folder)
            self._write(folder)
        except OSError:
            return ""
        return f"\nThe run up to step {self.run.steps:,} is saved in {folder} instead."
