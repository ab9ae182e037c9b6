"""Run jobs side by side, each in a process whose crash takes no other job with it."""

import contextlib
import pickle
import queue
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

from ppo.errors import InputError, RunError
from ppo.utils.machine import available_cores
from ppo.utils.processes import start_child
from ppo.vector.workers.messages import dumps_by_value

Item = TypeVar("Item")
# A job gets a function through which it reports to its caller, and hears the answer.
Job = Callable[[Callable[[Any], Any]], Any]


class StoppedError(Exception):
    """The pool was told to stop before this job had finished."""


class JobProcess:
    """A process that runs one job after another. When its input closes, it saves and ends."""

    def __init__(self, threads: int) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = start_child("ppo.studies.job_process", (), threads, **pipes)

    def run(self, job: bytes, answer: Callable[[Any], Any]) -> Any:
        """The job's result. Raises EOFError if the process has ended."""
        message: Any = job
        while True:
            with contextlib.suppress(OSError, ValueError):  # an ended process shows in the read
                self.process.stdin.write(pickle.dumps(message))
                self.process.stdin.flush()
            kind, value = pickle.load(self.process.stdout)
            if kind == "error":
                raise value
            if kind == "result":
                return value
            message = answer(value)

    def dismiss(self) -> None:
        with contextlib.suppress(OSError):
            self.process.stdin.close()


class JobPool:
    """As many processes as there are cores, or `most`. `cores` is the share of each."""

    def __init__(self, most: int) -> None:
        self.size = max(1, min(most, available_cores()))
        self.cores = available_cores() // self.size
        self._hands: list[JobProcess] = []
        self._idle: queue.SimpleQueue[JobProcess] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(self.size)
        self._lock, self._stopping = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._stopping = True
        for hand in self._hands:
            hand.dismiss()
        try:
            self._threads.shutdown(cancel_futures=True)
        finally:  # by now every job has saved, unless a second Ctrl-C came
            for hand in self._hands:
                hand.process.kill()
                hand.process.wait()
                hand.process.stdout.close()

    def each(
        self,
        function: Callable[[Item], Any],
        items: Iterable[Item],
        tick: Callable[[], Any] = lambda: None,
    ) -> Iterator[tuple[Item, Any]]:
        """Yield (item, result) as they come. `function` runs in a thread, and may call `run`."""
        pending = {self._threads.submit(function, item): item for item in items}
        while pending:
            done = wait(pending, timeout=0.1, return_when=FIRST_COMPLETED).done
            tick()
            for future in done:
                yield pending.pop(future), future.result()

    def run(self, job: Job, answer: Callable[[Any], Any]) -> Any:
        """Run a job in a process, and answer its reports. Its errors are raised here."""
        request, hand = _pickled(job), self._hire()
        try:
            result = hand.run(request, answer)
        except (EOFError, pickle.UnpicklingError):
            if self._stopping:
                raise StoppedError from None
            code = hand.process.wait()
            how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"
            raise RunError(f"its process {how}.") from None
        except (InputError, RunError):
            self._idle.put(hand)
            raise
        self._idle.put(hand)
        return result

    def _hire(self) -> JobProcess:
        with self._lock:
            if self._stopping:
                raise StoppedError
            if self._idle.empty():
                self._hands.append(JobProcess(self.cores))
                return self._hands[-1]
            return self._idle.get()


def _pickled(job: Job) -> bytes:
    refusal = "the environment, settings or callback can't be sent to another process"
    return dumps_by_value(job, refusal, "Name the environment, or pass a function that makes one.")
