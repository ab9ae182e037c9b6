"""Wait for workers, and say which environment is to blame when one dies or falls silent."""

import select
from collections.abc import Callable, Iterator
from typing import Any

from ppo.errors import notice
from ppo.vector.group import CrashError
from ppo.vector.status import BUILD, CALL, ENV, IDLE, PHASE, RESET, STEP, TICK
from ppo.vector.workers.process import WorkerProcess

POLL_SECONDS = 0.1
SILENCE_SECONDS = 20.0


class WorkerLostError(CrashError):
    """A worker died or was killed, and its environments with it."""


class Watch:
    """Follows one worker through a wait. Time is counted in polls: a sleeping laptop adds none."""

    def __init__(
        self, status: memoryview, envs: slice, moment: Callable[[int], str], timeout: float | None
    ) -> None:
        self.status, self.envs, self.moment, self.timeout = status, envs, moment, timeout
        self.place: Any = None
        self.seconds, self.tell_at = 0.0, SILENCE_SECONDS

    def death(self, process: WorkerProcess) -> WorkerLostError:
        cause = process.cause_of_death()
        return WorkerLostError(f"{self._sentence('crashed')}: {cause}.")

    def check(self, process: WorkerProcess) -> WorkerLostError | None:
        """Called after each silent poll. Returns an error if the worker is dead or out of time."""
        if process.process.poll() is not None:  # a forked child may hold its socket open
            return self.death(process)
        place = self.status[ENV], self.status[PHASE], self.status[TICK]
        if place != self.place:
            self.place, self.seconds, self.tell_at = place, 0.0, SILENCE_SECONDS
            return None
        self.seconds += POLL_SECONDS
        if self.timeout and self.seconds >= self.timeout and place[1] not in (IDLE, BUILD):
            what = self._sentence("timed out")  # first, since the signal below may wake it
            process.show_stack()
            process.kill()
            return WorkerLostError(f"{what}: no answer in {self.timeout:g} s (--step-timeout).")
        if self.seconds >= self.tell_at:
            self.tell_at *= 3
            hint = "" if self.timeout else " --step-timeout sets a limit."
            notice(f"waiting: {self._sentence(f'has been silent for {self.seconds:.0f} s')}.{hint}")
        return None

    def _sentence(self, verb: str) -> str:
        if self.status[PHASE] == IDLE:
            return f"the worker of environments {self.envs.start} to {self.envs.stop - 1} {verb}"
        tick = self.status[TICK]
        after = f" after {self.moment(tick)}" if tick else ""
        when = {
            BUILD: "while being built",
            RESET: f"in reset(){after}",
            STEP: f"at {self.moment(tick)}",
            CALL: f"in a method call{after}",
        }
        return f"environment {self.envs.start + self.status[ENV]} {verb} {when[self.status[PHASE]]}"


def await_replies(
    processes: dict[int, WorkerProcess], new_watch: Callable[[int], Watch]
) -> Iterator[tuple[int, Any]]:
    """Yield (worker, reply) as they come. A lost worker's reply is a `WorkerLostError`."""
    waiting = {process.socket: w for w, process in processes.items()}
    poller = select.poll()
    for socket in waiting:
        poller.register(socket, select.POLLIN)
    watches: dict[int, Watch] = {}
    while waiting:
        ready = [socket for socket, _ in poller.poll(POLL_SECONDS * 1000)]
        for socket in ready or list(waiting):
            w = waiting[socket]
            if ready:
                try:
                    reply = processes[w].receive()
                except EOFError:
                    reply = new_watch(w).death(processes[w])
            elif not (reply := watches.setdefault(w, new_watch(w)).check(processes[w])):
                continue
            poller.unregister(socket)
            del waiting[socket]
            yield w, reply
