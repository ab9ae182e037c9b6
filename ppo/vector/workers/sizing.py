"""Tell from a worker's first steps whether its environments mostly wait, as for a socket."""

import math
import sys
import time
from functools import partial
from typing import Any

from ppo.errors import RunError
from ppo.utils.machine import total_memory
from ppo.vector.status import Status
from ppo.vector.stepper import Stepper

WATCHED_STEPS, LEAST_STEPS, LEAST_SECONDS = 256, 4, 0.25
MOST_WORKERS, SHARE_OF_MEMORY = 64, 0.25
LEAST_GAIN = 2  # which repays making the copies again


class TooFewWorkersError(RunError):
    """Ends a worker's rollout. Its pool starts again with `Status.wanted_workers`."""


class WaitMeter:
    """Stands in for a group's `step` until it knows."""

    def __init__(self, group: Any, status: Status, workers: int) -> None:
        self._group, self._status, self._workers = group, status, workers
        self._step, self._stepping = group.step, group.stepping
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0
        self.ends_rollout = False
        group.step, group.stepping = self._timed_step, partial(Stepper.stepping, group)

    def stop(self) -> None:
        self._group.step, self._group.stepping = self._step, self._stepping

    def _timed_step(self, *args: object) -> None:
        began, used, sleeps = time.perf_counter(), time.process_time(), _usage().ru_nvcsw
        self._step(*args)
        seconds, self._steps = time.perf_counter() - began, self._steps + 1
        if self._steps == 1:  # which may load things
            return
        self._seconds += seconds
        if _usage().ru_nvcsw > sleeps:  # or else it only lost its core to another process
            self._waited += seconds - (time.process_time() - used)
        if self._steps > LEAST_STEPS and self._seconds >= LEAST_SECONDS:
            self._decide()
        elif self._steps == WATCHED_STEPS:
            self.stop()

    def _decide(self) -> None:
        self.stop()
        busy = max(1 - self._waited / self._seconds, 1e-3)
        size = _usage().ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        limits = self._group.total_envs, MOST_WORKERS, SHARE_OF_MEMORY * total_memory() / size
        wanted = math.floor(min(self._workers / busy, *limits))
        if wanted >= LEAST_GAIN * self._workers:
            self._status.wanted_workers = wanted
            if self.ends_rollout:
                raise TooFewWorkersError


def _usage() -> Any:
    import resource  # which Windows lacks, as it does workers

    return resource.getrusage(resource.RUSAGE_SELF)
