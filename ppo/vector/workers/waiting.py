"""Wait for messages, and say which environment is to blame when a worker dies or falls silent."""

import os
import select
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ppo.errors import notice
from ppo.utils.backoff import Backoff
from ppo.vector.group import CrashError
from ppo.vector.status import BUILD, CALL, CLOSING, IDLE, RESET, STEP
from ppo.vector.workers.process import WorkerProcess, end_workers

POLL_SECONDS = 0.1
SILENCE_SECONDS = 20.0

# One that shares its parent's core holds the parent up, which only a tight loop makes up for.
SPIN_SECONDS, SPIN_SECONDS_BESIDE_PARENT = 0.001, 0.00025
MAX_SKIPPED = 256


class WorkerLostError(CrashError):
    """A worker died or was killed, and its environments with it."""


@dataclass
class Watch:
    """Follows one worker through a wait. Time is counted in polls: a sleeping laptop adds none."""

    worker: WorkerProcess
    describe_step: Callable[[int], str]
    timeout: float | None
    place: tuple[int, ...] = ()  # where it was last seen

    def death(self) -> WorkerLostError:
        cause = self.worker.cause_of_death()
        return WorkerLostError(f"{self._sentence('crashed')}: {cause}.")

    def check(self) -> WorkerLostError | None:
        """Called after each silent poll. Returns an error if the worker is dead or out of time."""
        process, status = self.worker.process, self.worker.status
        if process.poll() is not None:  # a forked child may hold its socket open
            return self.death()
        if (place := (status.env, status.phase, status.step)) != self.place:
            self.place, self.seconds, self.tell_at = place, 0.0, SILENCE_SECONDS
            return None
        self.seconds += POLL_SECONDS
        if self.timeout and self.seconds >= self.timeout and status.phase not in (IDLE, BUILD):
            what = self._sentence("timed out")  # first, since the signal below may wake it
            process.send_signal(signal.SIGUSR1)  # it shows its stack
            time.sleep(0.1)
            end_workers([self.worker], are_hung=True)
            return WorkerLostError(f"{what}: no answer in {self.timeout:g} s (--step-timeout).")
        if self.seconds >= self.tell_at:
            self.tell_at *= 3
            hint = "" if self.timeout else " --step-timeout sets a limit."
            notice(f"waiting: {self._sentence(f'has been silent for {self.seconds:.0f} s')}.{hint}")
        return None

    def _sentence(self, verb: str) -> str:
        envs, status = self.worker.envs, self.worker.status
        if (phase := status.phase) in (IDLE, CLOSING):
            return f"the worker of environments {envs.start} to {envs.stop - 1} {verb}"
        after = f" after {self.describe_step(status.step)}" if status.step else ""
        when = {
            BUILD: "while being built",
            RESET: f"in reset(){after}",
            STEP: f"at {self.describe_step(status.step)}",
            CALL: f"in a method call{after}",
        }
        return f"environment {envs.start + status.env} {verb} {when[phase]}"


def await_replies(watches: Iterable[Watch]) -> Iterator[tuple[WorkerProcess, Any]]:
    """Yield (worker, reply) as they come. A lost worker's reply is a `WorkerLostError`."""
    waiting = {watch.worker.socket: watch for watch in watches}
    poller = select.poll()
    for socket in waiting:
        poller.register(socket, select.POLLIN)
    while waiting:
        ready = [socket for socket, _ in poller.poll(POLL_SECONDS * 1000)]
        for socket in ready or list(waiting):
            watch = waiting[socket]
            try:
                reply = watch.worker.receive() if ready else watch.check()
            except EOFError:
                reply = watch.death()
            if ready or reply:
                poller.unregister(socket)
                del waiting[socket]
                yield watch.worker, reply


class SpinWait:
    """Waking a sleeping core can take longer than stepping a cheap environment.

    Staying awake does harm where the wait is long or the machine is busy.
    """

    def __init__(self, has_own_core: bool) -> None:
        self._seconds = SPIN_SECONDS if has_own_core else SPIN_SECONDS_BESIDE_PARENT
        self._backoff = Backoff(MAX_SKIPPED)

    def watch(self, poller: "select.poll") -> None:
        """Return once the poller has something ready, or its time is up."""
        if self._backoff.skips_turn():
            return
        deadline = time.perf_counter() + self._seconds
        while not poller.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()  # the sender may need this very core
        self._backoff.note(time.perf_counter() < deadline)
