"""`--track`: a run's settings, rows and final policy, sent to a tracker beside the training."""

import contextlib
import contextvars
import json
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import filelock

from ppo.errors import describe, notice
from ppo.extras.tracking.trackers import TRACKERS, About, Tracked, Tracker
from ppo.interfaces import Numbers
from ppo.runs.callbacks import StockCallback
from ppo.runs.run import Run
from ppo.storage.locations import POLICY, STUDY, TRACKED, env_label, is_set
from ppo.utils.files import write_atomically

FORMAT_VERSION = 1
BATCH_ROWS = 50
SEND_SECONDS, RETRY_SECONDS = 2.0, 30.0
# At its end a run waits for as long as the tracker keeps answering within this time.
PATIENCE_SECONDS = 60.0


class Tracking(StockCallback):
    """A thread does the sending, so that a slow or dead server doesn't hold up an update.

    A resumed run sends the rows after the last that its tracker has, so none is missed or repeated.
    tracker.json has the tracked run's id, and the folder's inode, which tells a copy from a move.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._rows: deque[Numbers] = deque()
        self._ending = threading.Event()
        self._thread: threading.Thread | None = None
        self._tracked: Tracked | None = None  # once the tracker has answered
        self._answers, self._is_failing = 0, False

    def on_start(self, run: Run) -> None:
        self._run, self._first_steps, self._queued = run, run.steps, 0
        self._home = Path.cwd()  # the user's code may change it
        self._is_in_set = is_set(run.dir.parent) or (run.dir.parent / STUDY).is_file()
        with self._tolerating("This run is not tracked."):
            earlier = self._recall() if run.steps else None
            group = str(run.dir.parent) if self._is_in_set else None
            about = About(env_label(run.config.subject), str(run.dir), group, run.shown_settings())
            tracker = TRACKERS[self._name](about, earlier)
            self._queue(run)
            serve = partial(contextvars.copy_context().run, self._serve, tracker)  # for the log
            self._thread = threading.Thread(target=serve, daemon=True)
            self._thread.start()

    def on_report(self, run: Run) -> None:
        if self._thread and run.status == "running":  # `on_end` may add to the last row
            self._queue(run)

    def on_end(self, run: Run) -> None:
        if not self._thread:
            return
        self._queue(run)
        self._ending.set()
        answers = -1
        while self._thread.is_alive() and answers != self._answers:
            answers = self._answers
            self._thread.join(PATIENCE_SECONDS)
        if self._thread.is_alive() or self._rows:
            notice(f"warning: {self._name} lacks the end of this run. --resume sends it.")
        if run.status == "failed" and not run.steps:  # such a run leaves no folder
            with contextlib.suppress(OSError):
                self._file.unlink()

    @property
    def _file(self) -> Path:
        return self._home / self._run.dir / TRACKED

    @property
    def _inode(self) -> int:
        return self._file.parent.stat().st_ino

    def _queue(self, run: Run) -> None:
        self._rows.extend(run.metrics[self._queued :])
        self._queued = len(run.metrics)

    def _serve(self, tracker: Tracker) -> None:
        while True:
            is_last = self._ending.is_set()
            with self._tolerating("" if is_last else "Training goes on, and it is tried again."):
                self._tracked = self._tracked or self._begin(tracker)
                self._send(tracker, self._tracked)
                self._is_failing = False
            if is_last:
                break
            self._ending.wait(RETRY_SECONDS if self._is_failing else SEND_SECONDS)
        if self._tracked:
            with self._tolerating("The policy is in the run's folder."):
                self._finish(tracker)
                self._note(self._tracked)  # only now are the rows surely out of its buffers

    def _begin(self, tracker: Tracker) -> Tracked:
        # Seeds side by side would each set out to make the same store and experiment.
        lock = filelock.FileLock(self._file.parents[1] / f".{TRACKED}.lock")
        with lock if self._is_in_set else contextlib.nullcontext():
            tracked = tracker.begin()
        self._answers += 1
        self._note(tracked)
        return tracked

    def _send(self, tracker: Tracker, tracked: Tracked) -> None:
        while self._rows and self._rows[0]["steps"] <= tracked.steps:
            self._rows.popleft()
        waiting = len(self._rows)  # those that come meanwhile wait for the next round
        while waiting:
            rows = [self._rows[k] for k in range(min(waiting, BATCH_ROWS))]
            tracker.send(rows)
            self._tracked = tracked._replace(steps=int(rows[-1]["steps"]))
            self._answers += 1
            for _ in rows:
                self._rows.popleft()
            waiting -= len(rows)

    def _finish(self, tracker: Tracker) -> None:
        from ppo.storage.checkpoint import save  # torch loads only after the workers have started

        run = self._run
        is_news = run.steps > self._first_steps or not run.steps or self._answers > 1
        with tempfile.TemporaryDirectory(prefix="ppo-tracked-") as folder:
            policy = None
            if run.status != "failed":
                save(run.policy, policy := Path(folder, POLICY))
            tracker.finish(run.status, run.steps, run.eval_return if is_news else None, policy)

    def _recall(self) -> Tracked | None:
        """The tracked run to go on with, if there is one."""
        try:
            noted = json.loads(self._file.read_bytes())
            if noted["format_version"] > FORMAT_VERSION:
                raise ValueError("it is from a newer release")
            if noted["tracker"] != self._name:
                return None
            if noted.get("inode", self._inode) == self._inode:
                return Tracked(str(noted["id"]), int(noted["steps"]), is_ours="inode" in noted)
            notice(f"note: {self._run.dir} is a copy, so all its rows go into a new tracked run.")
        except FileNotFoundError:
            pass  # it wasn't tracked so far
        except (OSError, ValueError, LookupError, TypeError) as error:
            notice(f"warning: can't read {self._file} ({error}), so a new tracked run begins.")
        return None

    def _note(self, tracked: Tracked) -> None:
        noted = {"format_version": FORMAT_VERSION, "tracker": self._name, "inode": self._inode}
        noted |= {"id": tracked.id, "steps": tracked.steps}
        write_atomically(self._file, json.dumps(noted).encode())

    @contextlib.contextmanager
    def _tolerating(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._is_failing:
                cause = f"{describe(error):.1000}".rstrip(". \n")
                notice(f"warning: {self._name} failed: {cause}. {outcome}".rstrip())
            self._is_failing = True
