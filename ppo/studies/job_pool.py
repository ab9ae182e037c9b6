"""Run jobs side by side, each in a process whose crash takes no other job with it."""

import contextlib
import os
import pickle
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple, Self, TypeVar, cast

from ppo.errors import InputError, RunError
from ppo.runs.signals import SignalGuard
from ppo.utils.child import connect_to_parent, end_group, exit_child, reply_of
from ppo.utils.machine import available_cores, limit_cores
from ppo.utils.processes import Channel, Child, await_ends, dumps, dumps_by_value, within_limits

Item = TypeVar("Item")
News = TypeVar("News")
Answer = TypeVar("Answer")
Result = TypeVar("Result")
# A job gets a function through which it reports to its caller, and hears the answer.
Job = Callable[[Callable[[News], Answer]], Result]

# How long a job may take to save and to close its environments, once it is told to stop.
GRACE_SECONDS = 120


class StoppedError(Exception):
    """The pool was told to stop before this job had finished."""


class JobProcess(Child):
    has_job = False

    def is_busy(self) -> bool:
        return self.has_job


class JobPool:
    """As many processes as there are cores, or `most`. Each may use `cores` of them."""

    def __init__(self, most: int) -> None:
        self.size = max(1, min(most, available_cores()))
        self.cores = available_cores() // self.size
        self._children: list[JobProcess] = []
        self._idle: queue.SimpleQueue[JobProcess] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(self.size)
        self._lock, self._stopping = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._stopping = True
        for child in self._children:
            child.channel.send(b"")
        seconds = GRACE_SECONDS
        deadline = time.monotonic() + seconds
        try:
            await_ends(
                dict.fromkeys(self._children, lambda: time.monotonic() > deadline),
                lambda left: f"{len(left)} run{'s' * (len(left) > 1)}",
                f"save and close the environments, for up to {seconds:g} s",
            )
        finally:
            self._threads.shutdown(cancel_futures=True)
            for child in self._children:
                child.channel.close()

    def each(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        tick: Callable[[], object] = lambda: None,
    ) -> Iterator[tuple[Item, Result]]:
        """Yield (item, result) as they come. `function` runs in a thread, and may call `run`."""
        pending = {self._threads.submit(function, item): item for item in items}
        while pending:
            done = wait(pending, timeout=0.1, return_when=FIRST_COMPLETED).done
            tick()
            for future in done:
                yield pending.pop(future), future.result()

    def run(self, job: Job[News, Answer, Result], answer: Callable[[News], Answer]) -> Result:
        """Run a job in a process, and answer its reports. Its errors are raised here."""
        refusal = "the environment, settings or callback can't be sent to another process"
        advice = "Name the environment, or pass a function that makes one."
        message, child = dumps_by_value(job, refusal, advice, whole=False), self._free_child()
        child.has_job = True
        while True:
            child.channel.send(message)
            try:
                reply = pickle.loads(child.channel.receive())
            except EOFError:
                if self._stopping:
                    raise StoppedError from None
                raise RunError(f"{child.cause_of_death()}.") from None
            if not isinstance(reply, Report):
                break
            message = dumps(answer(cast(News, reply.value)))
        child.has_job = False
        self._idle.put(child)
        if isinstance(reply, InputError | RunError):
            raise reply
        return reply

    def _free_child(self) -> JobProcess:
        with self._lock:
            if self._stopping:
                raise StoppedError
            if self._idle.empty():
                with within_limits("a process for a run", "Train one run at a time"):
                    self._children.append(JobProcess(__name__, self.cores, (self.cores,)))
                return self._children[-1]
            return self._idle.get()


class Report(NamedTuple):
    """What a job says on its way. Any other reply is its result or its error."""

    value: object


def _listen(channel: Channel, inbox: queue.SimpleQueue[bytes], dismissed: threading.Event) -> None:
    """Pass on the parent's messages. When it dismisses us or dies, stop as on a signal."""
    with contextlib.suppress(EOFError):
        while True:
            inbox.put(channel.receive())
    dismissed.set()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS + 1)  # a parent that lives is first, and says so
    end_group()


def main(cores: int) -> None:
    """The program that a pool's process runs: one job after another."""
    limit_cores(cores)
    channel = connect_to_parent("train a single seed, with --workers 0")
    inbox, dismissed = queue.SimpleQueue[bytes](), threading.Event()

    def receive() -> bytes | None:
        """None once the parent has dismissed us, since no more will come."""
        while not dismissed.is_set():
            # In slices, since a signal may land on another thread and not wake this one.
            with contextlib.suppress(queue.Empty):
                return inbox.get(timeout=0.02)
        return None

    def report(value: object) -> object:
        channel.send(dumps(Report(value)))
        return (answer := receive()) and pickle.loads(answer)

    def run_job(job: bytes) -> bytes:
        return dumps(pickle.loads(job)(report))

    with SignalGuard() as guard:
        with contextlib.suppress(KeyboardInterrupt, SystemExit), guard.interruptible():
            threading.Thread(target=_listen, args=(channel, inbox, dismissed), daemon=True).start()
            while job := receive():
                channel.send(reply_of(partial(run_job, job), "it"))
        exit_child(128 + signal.SIGTERM)
