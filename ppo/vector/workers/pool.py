"""Groups of environments in worker processes, driven as one."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ppo.errors import InputError, RunError, notice
from ppo.utils.seeds import derive_seed
from ppo.vector.buffer import Events, StepBuffer, buffer_bytes
from ppo.vector.build.factory import EnvFactory
from ppo.vector.group import CrashError, EnvShard, agreed
from ppo.vector.status import IDLE, PHASE, RESTARTS, STATUS_BYTES, STOP, status_view
from ppo.vector.stepper import Actor, Stepper
from ppo.vector.workers.messages import dumps, dumps_by_value, map_file, shared_file
from ppo.vector.workers.process import WorkerProcess, close_workers
from ppo.vector.workers.waiting import Watch, WorkerLostError, await_replies

# How long an interrupted command may take to stop before its worker is replaced.
SETTLE_SECONDS = 5.0


class WorkerPool(Stepper):
    def __init__(
        self,
        factory: EnvFactory,
        num_envs: int,
        seed: int | None,
        workers: int,
        step_timeout: float | None,
        max_restarts: int,
    ) -> None:
        self.num_envs = self.total_envs = num_envs
        self.workers, self.seed = workers, seed
        self.step_timeout, self.max_restarts = step_timeout, max_restarts
        edges = [num_envs * w // workers for w in range(workers + 1)]
        self._slices = [slice(edges[w], edges[w + 1]) for w in range(workers)]
        self._builds = [
            _pickled(("build", EnvShard(factory, s.start, s.stop - s.start, num_envs, seed)))
            for s in self._slices
        ]
        self._attributes: dict[str, Sequence[Any]] = {}
        self._files = shared_file(STATUS_BYTES * workers), shared_file(0)
        statuses = map_file(self._files[0])
        self._statuses = [status_view(statuses, w) for w in range(workers)]
        self.processes: list[WorkerProcess] = []
        self._finalize = weakref.finalize(self, _release, self.processes, self._files, os.getpid())
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        for w in range(self.workers):
            self.processes.append(WorkerProcess(w, *self._files))
        self.env_info = agreed(self._exchange(self._builds))
        layouts = self.env_info[:2]
        os.ftruncate(self._files[1], buffer_bytes(*layouts, 1, self.num_envs))
        self._shared = StepBuffer.in_memory(map_file(self._files[1]), *layouts, self.num_envs)
        self._shared.masks[:] = True
        self._exchange([dumps(("attach",))] * self.workers)

    def warm_up(self, module: str) -> None:
        for process in self.processes:
            process.send(dumps(("warm_up", module)))

    def reset(
        self, buffer: StepBuffer, seeds: Sequence[int | None], options: Any = None, only: Any = None
    ) -> None:
        requests = [_pickled(("reset", seeds[s], options, _part(only, s))) for s in self._slices]
        for s, events in zip(self._slices, self._exchange(requests), strict=True):
            buffer.events.merge(events, 0, s.start)
        self._copy_states(0, buffer, 0, slice(None) if only is None else only)

    def step(
        self, actions: np.ndarray, buffer: StepBuffer, t: int, infos: bool = False, only: Any = None
    ) -> None:
        self.begin_step(actions, infos, only)(buffer, t)

    def begin_step(
        self, actions: np.ndarray, infos: bool, only: Any
    ) -> Callable[[StepBuffer, int], None]:
        self.settle()
        self._shared.actions[0] = actions
        for flags in self._shared.outcomes:
            flags.fill(0)
        for w, s in enumerate(self._slices):
            self.processes[w].send(dumps(("step", self._clock(w), infos, _part(only, s))))
        self.ticks += 1
        return partial(self._finish_step, slice(None) if only is None else only)

    def _finish_step(self, envs: Any, buffer: StepBuffer, t: int) -> None:
        replies = self._gather(range(self.workers), recover=True)
        self._copy_states(1, buffer, t + 1, envs)
        for mine, shared in zip(buffer.outcomes, self._shared.outcomes, strict=True):
            mine[t] = shared[0]
        for w, events in enumerate(replies):
            if isinstance(events, WorkerLostError):
                self._recover(w, events, buffer, slice(t, t + 1))
            elif events:
                buffer.events.merge(events, t, self._slices[w].start)
        self._check_restarts()

    def run(self, buffer: StepBuffer, actor: Actor, noise: np.ndarray, infos: bool = False) -> None:
        """Let each worker run its whole share, when the actor can travel."""
        if not actor.portable:
            return super().run(buffer, actor, noise, infos)
        self.settle()
        for w, s in enumerate(self._slices):
            states = [array[0, s] for array in buffer.states]
            share = np.ascontiguousarray(noise[:, s])
            request = "run", self._clock(w), states, _part(buffer.playing, s), actor, share, infos
            self.processes[w].send(dumps(request))
        replies = self._gather(range(self.workers), recover=True)
        self.ticks += buffer.length
        for w, (s, reply) in enumerate(zip(self._slices, replies, strict=True)):
            if isinstance(reply, WorkerLostError):
                self._recover(w, reply, buffer, slice(0, buffer.length))
                continue
            for mine, theirs in zip(buffer.arrays, reply[0], strict=True):
                mine[:, s] = theirs
            buffer.events.merge(reply[1], 0, s.start)
        self._check_restarts()

    def replay(self, buffer: StepBuffer, episodes: Sequence[Any]) -> list[float | None]:
        replies = self._exchange([dumps(("replay", episodes[s])) for s in self._slices])
        self._copy_states(0, buffer, 0, slice(None))
        buffer.events.masked = any(events.masked for _, events in replies)
        return [score for scores, _ in replies for score in scores]

    def call(self, name: str, args: Any, kwargs: Any) -> list[Any]:
        replies = self._exchange([_pickled(("call", name, args, kwargs))] * self.workers)
        return [result for results in replies for result in results]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self._exchange([_pickled(("set_attr", name, values[s])) for s in self._slices])
        self._attributes[name] = values

    def close(self) -> None:
        self._finalize()

    def _copy_states(self, shared_row: int, buffer: StepBuffer, row: int, envs: Any) -> None:
        for mine, shared in zip(buffer.states, self._shared.states, strict=True):
            mine[row, envs] = shared[shared_row, envs]

    def _exchange(self, requests: Sequence[bytes]) -> list[Any]:
        self.settle()
        for process, request in zip(self.processes, requests, strict=True):
            process.send(request)
        return self._gather(range(self.workers))

    def _ask(self, w: int, request: bytes) -> Any:
        self.processes[w].send(request)
        return self._gather([w])[0]

    def _gather(self, workers: Iterable[int], recover: bool = False) -> list[Any]:
        """Wait for each worker's reply. With `recover`, a lost worker's reply is the error."""
        replies = {}
        for w, reply in await_replies({w: self.processes[w] for w in workers}, self._watch):
            curable = recover and self.max_restarts and isinstance(reply, WorkerLostError)
            if isinstance(reply, InputError | RunError) and not curable:
                raise reply
            replies[w] = reply
        return [replies[w] for w in sorted(replies)]

    def _watch(self, w: int) -> Watch:
        return Watch(self._statuses[w], self._slices[w], self.moment, self.step_timeout)

    def settle(self) -> None:
        """Clear up after a command that an error or an interrupt left unanswered."""
        if not self.processes:
            raise RunError("the environments are closed.")
        unsettled = [w for w, p in enumerate(self.processes) if p.owed or not p.intact]
        for w in unsettled:
            self._statuses[w][STOP] = 1
        for w in unsettled:
            process = self.processes[w]
            while process.intact and process.owed:
                if process.connection.poll(SETTLE_SECONDS):
                    with contextlib.suppress(EOFError):
                        process.receive()
                elif self._statuses[w][PHASE] != IDLE:
                    process.kill()
            self._statuses[w][STOP] = 0
            if not process.intact:
                self._replace(w)

    def _replace(self, w: int) -> Events:
        """Start a worker in place of a lost one. Its first states land in the shared row 0."""
        s = self._slices[w]
        self.processes[w].kill()
        self._statuses[w][PHASE] = IDLE
        self.processes[w] = WorkerProcess(w, *self._files)
        self._ask(w, self._builds[w])
        self._ask(w, dumps(("attach",)))
        for name, values in self._attributes.items():
            self._ask(w, _pickled(("set_attr", name, values[s])))
        seeds = [derive_seed(self.seed, "restart", i, self.ticks) for i in range(s.start, s.stop)]
        return self._ask(w, dumps(("reset", seeds, None, None)))

    def _recover(self, w: int, loss: CrashError, buffer: StepBuffer, steps: slice) -> None:
        """Replace a lost worker, and void the steps that were lost with it."""
        if self._restarts() >= self.max_restarts:
            raise loss
        self._statuses[w][RESTARTS] += 1
        s = self._slices[w]
        notice(
            f"{loss}\nwarning: rebuilding environments {s.start} to {s.stop - 1}, which shared "
            "that process; their episodes are dropped."
        )
        try:
            events = self._replace(w)
        except CrashError as again:
            return self._recover(w, again, buffer, steps)
        buffer.events.merge(events, 0, s.start)
        for row in range(steps.start + 1, steps.stop + 1):
            self._copy_states(0, buffer, row, s)
        buffer.void(steps, s)

    def _restarts(self) -> int:
        return sum(status[RESTARTS] for status in self._statuses)

    def _clock(self, w: int) -> tuple[int, int]:
        """The steps taken so far, and the count at which a worker must stop restarting."""
        if not self.max_restarts:
            return self.ticks, 0
        return self.ticks, self._statuses[w][RESTARTS] + self.max_restarts - self._restarts()

    def _check_restarts(self) -> None:
        # Workers restart their environments without asking, so together they can overspend.
        if self.max_restarts and self._restarts() > self.max_restarts:
            raise CrashError(
                f"the environments failed {self._restarts()} times by {self.moment(self.ticks)}, "
                f"as shown above, and --max-restarts is {self.max_restarts}."
            )


def _part(only: Any, envs: slice) -> Any:
    return None if only is None else only[envs]


def _pickled(request: Any) -> bytes:
    refusal = "the environment or its arguments can't be sent to a worker"
    advice = "Create such objects inside the environment, or use workers=0."
    return dumps_by_value(request, refusal, advice)


def _release(processes: list[WorkerProcess], files: Sequence[int], owner: int) -> None:
    close_workers(processes, owner)
    for file in files:
        os.close(file)
