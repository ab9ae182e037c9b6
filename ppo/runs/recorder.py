"""Keep a record of what ran in a run's folder: launches.json, the user's files and the log."""

import contextlib
import hashlib
import importlib.util
import platform
import sys
import time
import traceback
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from ppo.errors import InputError, RunError, describe, notice, notice_once, transcript
from ppo.redaction import remember_secrets
from ppo.runs.callbacks import StockCallback
from ppo.runs.folder import RunFolder
from ppo.runs.origins import git_state, users_files, versions
from ppo.runs.run import Run
from ppo.storage.launches import Launch, read_launches, write_launches
from ppo.storage.locations import LAUNCHES, LOG, set_aside
from ppo.storage.scrubbing import Scrubber
from ppo.utils.files import write_atomically

RETRY_SECONDS = 10.0


class Recorder(StockCallback):
    """It writes nothing before the first update, since a run that fails there leaves no folder."""

    def __init__(self, run: Run, folder: RunFolder, stack: contextlib.ExitStack) -> None:
        self._run, self._folder, self._transcript = run, folder, transcript()
        started = datetime.now().astimezone().isoformat(timespec="seconds")
        self._launch, self._scrubber = Launch(started, first_step=run.steps), Scrubber()
        self._files: dict[Path, str] = {}  # until they have been scrubbed
        self._copies: dict[str, bytes] = {}
        self._earlier: list[Launch] | None = None  # until they have been read
        self._is_written, self._unlogged, self._retry_at = False, "", 0.0
        with self._tolerating():
            self._note_origins(self._launch)
        self._transcript.lines.insert(0, f"== {started}  {self._launch.command}")
        stack.push(self._close)  # after all callbacks, and the line that follows a signal

    def on_report(self, run: Run) -> None:
        if (self._transcript.lines or not self._is_written) and time.monotonic() >= self._retry_at:
            self._write(with_launch=not self._is_written)

    def _close(self, kind: object, error: BaseException | None, frames: object) -> None:
        if isinstance(error, InputError | RunError):
            self._transcript.lines.append(f"error: {error}")
        elif isinstance(error, Exception):
            self._transcript.lines.append("".join(traceback.format_exception(error)))
        if error is None or self._run.steps:
            # One that came to nothing must not hide the closing score of the one before.
            self._write(with_launch=error is None or self._run.steps > self._launch.first_step)

    def _note_origins(self, launch: Launch) -> None:
        """Now, since the user may edit the files while the run goes on."""
        launch.command = self._scrubber.command(sys.orig_argv)
        launch.directory, launch.versions = str(Path.cwd()), versions()
        cores = self._run.ranks.cores()
        launch.machine = f"{platform.system()} {platform.machine()}, {cores} cores"
        files = users_files(self._run.config)
        states = map(git_state, [*(file.parent for file in files), Path.cwd()])
        launch.commit, launch.dirty = next(filter(None, states), (None, None))
        self._files = {file: importlib.util.decode_source(file.read_bytes()) for file in files}

    def _scrub_files(self) -> None:
        """As late as can be, by when callbacks may have given the environments a secret."""
        remember_secrets(self._run.envs.tracker.attributes)
        for file in list(self._files):
            copy = self._scrubber.code(self._files.pop(file)).encode()
            name = f"source-{file.stem}-{hashlib.sha256(copy).hexdigest()[:8]}.py"
            self._launch.sources[str(file)], self._copies[name] = name, copy

    def _write(self, with_launch: bool) -> None:
        if not self._folder.is_in_place():  # of which saving tells
            return
        with self._tolerating():
            self._scrub_files()
            for line in self._transcript.take():
                self._unlogged += f"{self._scrubber.text(line)}\n"
            with (self._folder.path / LOG).open("ab") as log:
                log.write(self._unlogged.encode(errors="backslashreplace"))
            self._unlogged = ""
        if with_launch:
            with self._tolerating():
                self._write_launch(self._run, self._launch, self._folder.path)

    def _write_launch(self, run: Run, launch: Launch, folder: Path) -> None:
        launch.engine, launch.device, launch.workers = run.engine, run.config.device, run.workers
        launch.parameters, launch.steps, launch.status = run.parameters, run.steps, run.status
        launch.eval_return, launch.eval_returns = run.eval_return, run.eval_returns
        if self._earlier is None:
            self._earlier = _read_or_set_aside(folder)
        write_launches(folder, [*self._earlier, launch])
        for name, copy in self._copies.items():
            if not (folder / name).exists():
                write_atomically(folder / name, copy)
        self._is_written = True

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        """A record is never worth a run."""
        try:
            yield
        except Exception as error:
            cause = getattr(error, "strerror", None) or describe(error)
            notice_once(f"warning: can't record what ran in {self._run.dir}: {cause}.")
            self._retry_at = time.monotonic() + RETRY_SECONDS


def _read_or_set_aside(folder: Path) -> list[Launch]:
    try:
        return read_launches(folder)
    except InputError as error:
        notice(f"warning: {error} It is kept as {set_aside(folder / LAUNCHES).name}.")
        return []
