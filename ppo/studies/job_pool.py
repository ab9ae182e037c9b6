"""Run jobs side by side, each in a process whose crash takes no other job with it."""

import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Self, TypeVar, cast

from ppo.errors import InputError, RunError
from ppo.studies import job_process
from ppo.utils.machine import available_cores
from ppo.utils.messages import dumps, dumps_by_value
from ppo.utils.processes import Child, await_ends, within_limits

Item = TypeVar("Item")
News = TypeVar("News")
Answer = TypeVar("Answer")
Result = TypeVar("Result")
# A job gets a function through which it reports to its caller, and hears the answer.
Job = Callable[[Callable[[News], Answer]], Result]


class StoppedError(Exception):
    """The pool was told to stop before this job had finished."""


class JobPool:
    """As many processes as there are cores, or `most`. Each may use `cores` of them."""

    def __init__(self, most: int) -> None:
        self.size = max(1, min(most, available_cores()))
        self.cores = available_cores() // self.size
        self._children: list[Child] = []
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(self.size)
        self._lock, self._stopping = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._stopping = True
        for child in self._children:
            child.channel.send(b"")
        seconds = job_process.GRACE_SECONDS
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
        message, child = dumps_by_value(job, refusal, advice), self._free_child()
        while True:
            child.channel.send(message)
            try:
                reply = pickle.loads(child.channel.receive())
            except EOFError:
                if self._stopping:
                    raise StoppedError from None
                raise RunError(f"{child.cause_of_death()}.") from None
            if not isinstance(reply, job_process.Report):
                break
            message = dumps(answer(cast(News, reply.value)))
        self._idle.put(child)
        if isinstance(reply, InputError | RunError):
            raise reply
        return reply

    def _free_child(self) -> Child:
        with self._lock:
            if self._stopping:
                raise StoppedError
            if self._idle.empty():
                with within_limits("a process for a run", "Train one run at a time"):
                    self._children.append(Child(job_process.__name__, self.cores))
                return self._children[-1]
            return self._idle.get()
