"""`--track`: a run's settings, rows and final policy, sent to a tracker beside the training."""

import contextlib
import json
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import filelock

from ppo.config.files import record
from ppo.errors import describe, notice
from ppo.interfaces import Numbers
from ppo.interop.trackers import TRACKERS, About, Tracker
from ppo.runs.callbacks import Callback
from ppo.runs.run import Run
from ppo.storage.locations import POLICY, STUDY, TRACKED, env_label, is_set
from ppo.utils.files import write_atomically

FORMAT_VERSION = 1
BATCH_ROWS = 50
SEND_SECONDS, RETRY_SECONDS = 2.0, 30.0
# At its end a run waits for as long as the tracker keeps answering within this time.
PATIENCE_SECONDS = 60.0


class Tracking(Callback):
    """A thread does the sending, so that a slow or dead server doesn't hold up an update.

    tracker.json has the tracked run's id and its last row's steps. A run that a kill has set back
    therefore repeats no row, and the rows that a tracker has missed follow when it resumes.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._rows: deque[Numbers] = deque()
        self._ending = threading.Event()
        self._thread: threading.Thread | None = None
        self._id: str | None = None
        self._sent_steps, self._answers = 0, 0
        self._has_begun = self._is_failing = False

    def on_start(self, run: Run) -> None:
        self._run, self._first_steps, self._queued = run, run.steps, 0
        self._home = Path.cwd()  # the user's code may change it
        self._is_in_set = is_set(run.dir.parent) or (run.dir.parent / STUDY).is_file()
        with self._tolerating("This run is not tracked."):
            if run.steps:
                self._recall()
            group = str(run.dir.parent) if self._is_in_set else None
            about = About(env_label(run.config.subject), str(run.dir), group, record(run.config))
            tracker = TRACKERS[self._name](about, self._id)
            self._queue(run)
            self._thread = threading.Thread(target=self._serve, args=[tracker], daemon=True)
            self._thread.start()

    def on_update(self, run: Run) -> None:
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

    def _queue(self, run: Run) -> None:
        self._rows.extend(run.metrics[self._queued :])
        self._queued = len(run.metrics)

    def _serve(self, tracker: Tracker) -> None:
        while True:
            is_last = self._ending.is_set()
            with self._tolerating("" if is_last else "Training goes on, and it is tried again."):
                self._begin(tracker)
                self._send(tracker)
                self._is_failing = False
            if is_last:
                break
            self._ending.wait(RETRY_SECONDS if self._is_failing else SEND_SECONDS)
        if self._has_begun:
            with self._tolerating("The policy is in the run's folder."):
                self._finish(tracker)

    def _begin(self, tracker: Tracker) -> None:
        if self._has_begun:
            return
        # Seeds side by side would each set out to make the same store and experiment.
        lock = filelock.FileLock(self._file.parents[1] / f".{TRACKED}.lock")
        with lock if self._is_in_set else contextlib.nullcontext():
            run_id = tracker.begin()
        if run_id != self._id:
            self._id, self._sent_steps = run_id, 0
        self._has_begun, self._answers = True, self._answers + 1
        self._note(self._sent_steps)

    def _send(self, tracker: Tracker) -> None:
        while self._rows and self._rows[0]["steps"] <= self._sent_steps:
            self._rows.popleft()
        waiting = len(self._rows)  # those that come meanwhile wait for the next round
        while waiting:
            rows = [self._rows[k] for k in range(min(waiting, BATCH_ROWS))]
            steps = int(rows[-1]["steps"])
            self._note(steps)  # first, so that a kill can't lead to a row twice
            try:
                tracker.send(rows)
            except Exception:
                self._note(self._sent_steps)
                raise
            self._sent_steps, self._answers = steps, self._answers + 1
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

    def _recall(self) -> None:
        try:
            noted = json.loads(self._file.read_bytes())
            if noted["format_version"] > FORMAT_VERSION:
                raise ValueError("it is from a newer release")
            if noted["tracker"] == self._name:
                self._id, self._sent_steps = str(noted["id"]), int(noted["steps"])
        except FileNotFoundError:
            pass  # it wasn't tracked so far
        except (OSError, ValueError, LookupError, TypeError) as error:
            notice(f"warning: can't read {self._file} ({error}), so a new tracked run begins.")

    def _note(self, steps: int) -> None:
        noted = {"format_version": FORMAT_VERSION, "tracker": self._name, "id": self._id}
        write_atomically(self._file, json.dumps(noted | {"steps": steps}).encode())

    @contextlib.contextmanager
    def _tolerating(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._is_failing:
                cause = f"{describe(error):.1000}".rstrip(". \n")
                notice(f"warning: {self._name} failed: {cause}. {outcome}".rstrip())
            self._is_failing = True
