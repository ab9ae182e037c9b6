"""The processes of a pool: start them, ask them, and replace those that are lost."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Sequence
from ctypes import sizeof
from dataclasses import replace
from functools import partial
from itertools import pairwise
from multiprocessing.connection import wait
from typing import Any

from ppo.errors import InputError, RunError, notice
from ppo.utils.processes import dumps, dumps_by_value, within_limits
from ppo.vector.buffer import Events
from ppo.vector.env_info import EnvInfo, agreed
from ppo.vector.group import CrashError, EnvShard
from ppo.vector.status import IDLE, Status
from ppo.vector.stepper import step_name
from ppo.vector.workers.process import WorkerProcess, close_workers, end_workers, shared_file
from ppo.vector.workers.waiting import Watch, WorkerLostError, await_replies
from ppo.vector.workers.worker import Request, Service, request

# How long an interrupted command may take to stop before its worker is replaced.
SETTLE_SECONDS = 5.0


class Crew:
    """A `step` is the count of steps so far, from which a new worker's copies get their seeds."""

    def __init__(self, whole: EnvShard, step_timeout: float | None, max_restarts: int) -> None:
        self._whole, self._step_timeout, self._max_restarts = whole, step_timeout, max_restarts
        self._describe_step = partial(step_name, copies=whole.total)
        self.attributes: dict[str, Sequence[object]] = {}  # which a new worker is given too
        self.processes: list[WorkerProcess] = []
        self.has_replaced = False
        self._files: list[int] = []
        held = self.processes, self._files, os.getpid()
        self.close = weakref.finalize(self, close_workers, *held)

    def start(self, workers: int, may_grow: bool) -> EnvInfo:
        """In place of any that there are."""
        close_workers(self.processes, self._files, os.getpid())
        n, open_count = self._whole.total, workers * may_grow
        slices = [slice(*ends) for ends in pairwise(n * w // workers for w in range(workers + 1))]
        self._builds = [
            pickled(request(Service.build, shard=shard, open_count=open_count))
            for shard in (replace(self._whole, envs=envs) for envs in slices)
        ]
        for size in (sizeof(Status) * workers, 0, 0):
            self._files.append(shared_file(size))
        status_file, self.step_file, self.rollout_file = self._files
        statuses = (Status * workers).from_buffer(mmap.mmap(status_file, 0))
        for w, envs in enumerate(slices):
            self.processes.append(WorkerProcess(w, envs, statuses[w], self._files))
        # What turns out to be a simulator that can exist only once must not be made twice.
        alone = int(self._whole.factory.may_be_whole)
        infos = self.ask(self.processes[:alone], self._builds[:alone])
        return agreed(infos + self.ask(self.processes[alone:], self._builds[alone:]))

    def ask(self, workers: Sequence[WorkerProcess], messages: Sequence[bytes]) -> list[Any]:
        for worker, message in zip(workers, messages, strict=True):
            worker.send(message)
        return self.gather(workers)

    def gather(self, workers: Sequence[WorkerProcess], recover: bool = False) -> list[Any]:
        """Wait for each worker's reply. With `recover`, a lost worker's reply is the error."""
        replies = {}
        watches = [Watch(worker, self._describe_step, self._step_timeout) for worker in workers]
        for worker, reply in await_replies(watches):
            curable = recover and self._max_restarts and isinstance(reply, WorkerLostError)
            if isinstance(reply, InputError | RunError) and not curable:
                raise reply
            replies[worker] = reply
        return [replies[worker] for worker in workers]

    def settle(self, step: int) -> None:
        """Clear up after a command that an error or an interrupt left unanswered."""
        if not self.processes:
            raise RunError("the environments are closed.")
        unsettled = [worker for worker in self.processes if worker.owes_reply or not worker.intact]
        for worker in unsettled:
            worker.status.stop = True
        for worker in unsettled:
            while worker.intact and worker.owes_reply:
                if wait([worker.socket], SETTLE_SECONDS):
                    with contextlib.suppress(EOFError):
                        worker.receive()
                elif worker.status.phase != IDLE:
                    end_workers([worker], are_hung=True)
            worker.status.stop = False
            if not worker.intact:
                self._replace(worker.index, step)

    def restart(self, w: int, loss: CrashError, step: int) -> Events:
        """Replace a lost worker, as often as the run may. Its first states land in shared row 0."""
        if self._restarts() >= self._max_restarts:
            raise loss
        self.processes[w].status.restarts += 1
        s = self.processes[w].envs
        notice(
            f"{loss}\nwarning: rebuilding environments {s.start} to {s.stop - 1}, which shared "
            "that process; their episodes are dropped."
        )
        try:
            return self._replace(w, step)
        except CrashError as again:
            return self.restart(w, again, step)

    def set_clocks(self, step: int) -> None:
        """Tell each worker the steps so far, and the count at which it must stop restarting."""
        left = self._max_restarts and self._max_restarts - self._restarts()
        for worker in self.processes:
            worker.status.step = step
            worker.status.max_restarts = worker.status.restarts + left

    def check_restarts(self, step: int) -> None:
        # Workers restart their environments without asking, so together they can overspend.
        if self._max_restarts and self._restarts() > self._max_restarts:
            raise CrashError(
                f"the environments failed {self._restarts()} times by "
                f"{self._describe_step(step)}, as shown above, and "
                f"--max-restarts is {self._max_restarts}."
            )

    def _replace(self, w: int, step: int) -> Events:
        lost, s, self.has_replaced = self.processes[w], self.processes[w].envs, True
        end_workers([lost])
        lost.status.phase, lost.status.stop = IDLE, False
        with within_limits("a new worker", "Use fewer --workers"):
            self.processes[w] = worker = WorkerProcess(w, s, lost.status, self._files)
        seeds = [self._whole.restart_seed(i, step) for i in range(s.start, s.stop)]
        self.ask([worker], [self._builds[w]])
        for name, values in self.attributes.items():
            self.ask([worker], [pickled(request(Service.set_attr, name=name, values=values[s]))])
        return self.ask([worker], [dumps(request(Service.reset, seeds=seeds))])[0]

    def _restarts(self) -> int:
        return sum(worker.status.restarts for worker in self.processes)


def pickled(message: Request) -> bytes:
    refusal = "the environment or its arguments can't be sent to a worker"
    advice = "Create such objects inside the environment, or use workers=0."
    return dumps_by_value(message, refusal, advice)
