"""Groups of environments in worker processes, driven as one."""

import contextlib
import mmap
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import sizeof
from dataclasses import replace
from functools import partial
from itertools import pairwise
from multiprocessing.connection import wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppo.errors import InputError, RunError, notice
from ppo.interfaces import Actor, Info
from ppo.utils.processes import dumps, dumps_by_value, within_limits
from ppo.vector.buffer import Events, Flags, History, StepBuffer
from ppo.vector.env_info import agreed
from ppo.vector.group import CrashError, EnvShard
from ppo.vector.status import IDLE, Status
from ppo.vector.stepper import FinishStep, Seeds, Stepper, bind
from ppo.vector.workers.process import WorkerProcess, close_workers, end_workers, shared_file
from ppo.vector.workers.sharing import Ran, SharedRollout, shared_step
from ppo.vector.workers.sizing import WATCHED_STEPS, TooFewWorkersError
from ppo.vector.workers.waiting import Watch, WorkerLostError, await_replies
from ppo.vector.workers.worker import Request, Service, request

# How long an interrupted command may take to stop before its worker is replaced.
SETTLE_SECONDS = 5.0
WHOLE_STEPS = [dumps(request(Service.step, infos=infos, only=None)) for infos in (False, True)]


class WorkerPool(Stepper):
    def __init__(
        self,
        whole: EnvShard,
        workers: int,
        step_timeout: float | None,
        max_restarts: int,
        may_grow: bool = False,
    ) -> None:
        """With `may_grow`, environments that turn out to wait get more workers."""
        self.num_envs = self.total_envs = whole.total
        self.whole, self.step_timeout, self.max_restarts = whole, step_timeout, max_restarts
        self._attributes: dict[str, Sequence[object]] = {}
        # While it may grow: all that new copies must go through to be as these are.
        self._so_far: list[Callable[[], object]] | None = [] if may_grow else None
        self._files: list[int] = []
        self.processes: list[WorkerProcess] = []
        held = self.processes, self._files, os.getpid()
        self._finalize = weakref.finalize(self, close_workers, *held)
        with self._closed_on_error():
            self._start(workers)

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _start(self, workers: int) -> None:
        n, open_count = self.num_envs, 0 if self._so_far is None else workers
        slices = [slice(*ends) for ends in pairwise(n * w // workers for w in range(workers + 1))]
        self.workers, self._builds = (
            workers,
            [
                _pickled(request(Service.build, shard=shard, open_count=open_count))
                for shard in (replace(self.whole, envs=envs) for envs in slices)
            ],
        )
        with within_limits(f"{workers} workers", "Use fewer --workers"):
            for size in (sizeof(Status) * workers, 0, 0):
                self._files.append(shared_file(size))
            status_file, step_file, self._rollout_file = self._files
            statuses = (Status * workers).from_buffer(mmap.mmap(status_file, 0))
            for w, envs in enumerate(slices):
                self.processes.append(WorkerProcess(w, envs, statuses[w], self._files))
            # What turns out to be a simulator that can exist only once must not be made twice.
            alone = int(self.whole.factory.may_be_whole)
            infos = self._ask(self.processes[:alone], self._builds[:alone])
            self.env_info = agreed(infos + self._ask(self.processes[alone:], self._builds[alone:]))
            self._shared = shared_step(self, step_file, is_new=True)

    def warm_up(self, module: str) -> None:
        self.settle()
        for worker in self.processes:
            worker.send(dumps(request(Service.warm_up, module=module)))

    def reset(
        self, buffer: StepBuffer, seeds: Seeds, options: Info | None = None, only: Flags = None
    ) -> None:
        replies = self._ask_all(
            lambda s: request(Service.reset, seeds=seeds[s], options=options, only=_part(only, s))
        )
        for worker, events in zip(self.processes, replies, strict=True):
            buffer.events.merge(events, 0, worker.envs.start)
        self._copy_states(0, buffer, 0, only)

    def step(
        self, actions: NDArray, buffer: StepBuffer, t: int, infos: bool = False, only: Flags = None
    ) -> None:
        self.begin_step(actions, infos, only)(buffer, t)

    def begin_step(self, actions: NDArray, infos: bool, only: Flags) -> FinishStep:
        self.settle()
        if only is not None:  # an evaluation, which is too short to repay new workers
            self._so_far = None
        elif self._so_far is not None:
            self._note(partial(self._step_again, actions.copy()))
        self._shared.actions[0] = actions
        for flags in self._shared.outcomes:
            flags.fill(0)
        self._set_clocks()
        for worker in self.processes:
            worker.send(
                WHOLE_STEPS[infos]
                if only is None
                else dumps(request(Service.step, infos=infos, only=only[worker.envs]))
            )
        self.step_count += 1
        return partial(self._finish_step, only)

    def _finish_step(self, only: Flags, buffer: StepBuffer, t: int) -> None:
        replies = self._gather(self.processes, recover=True)
        self._copy_states(1, buffer, t + 1, only)
        for mine, shared in zip(buffer.outcomes, self._shared.outcomes, strict=True):
            mine[t] = shared[0]
        resets = 0.0  # workers reset side by side, so the step waits for the slowest alone
        for worker, events in zip(self.processes, replies, strict=True):
            if isinstance(events, WorkerLostError):
                self._recover(worker.index, events, buffer, slice(t, t + 1))
            elif events:
                buffer.events.merge(events, t, worker.envs.start)
                resets = max(resets, events.reset_seconds)
        buffer.events.reset_seconds += resets
        self._check_restarts()
        if self._so_far and self._wanted_workers():
            self._grow()
            self._take_up_new_copies(buffer, t)

    def run(
        self, buffer: StepBuffer, actor: Actor[StepBuffer], noise: NDArray, infos: bool = False
    ) -> None:
        """Let each worker run the whole rollout on its shard, when the actor can travel."""
        if not actor.portable:
            return super().run(buffer, actor, noise, infos)
        self.settle()
        began = time.perf_counter()
        try:
            shared, replies = self._run_in_workers(buffer, actor, noise, infos)
        except TooFewWorkersError:
            self._grow()
            self._copy_states(0, buffer, 0)  # the same, unless they ignore seeds
            shared, replies = self._run_in_workers(buffer, actor, noise, infos)
        self.step_count, self._so_far = self.step_count + buffer.length, None
        _take_times(buffer, replies, time.perf_counter() - began)
        if not any(isinstance(ran, Ran) for ran in replies):
            bind(actor, buffer, noise)  # which gives the buffer its memory and extras
        shared.take_parts([ran if isinstance(ran, Ran) else None for ran in replies])
        for w, ran in enumerate(replies):
            if isinstance(ran, WorkerLostError):
                self._recover(w, ran, buffer, slice(0, buffer.length))
        self._check_restarts()

    def _run_in_workers(
        self, buffer: StepBuffer, actor: Actor[StepBuffer], noise: NDArray, infos: bool
    ) -> tuple[SharedRollout, list[Ran | WorkerLostError]]:
        self._set_clocks()
        parts = [worker.envs for worker in self.processes]
        shared = SharedRollout(self, self._rollout_file, buffer, actor, parts)
        for worker, offset in zip(self.processes, shared.offsets, strict=False):
            rollout = request(
                Service.run,
                offset=offset,
                noise=np.ascontiguousarray(noise[:, worker.envs]),
                playing=_part(buffer.playing, worker.envs),
                infos=infos,
                may_give_up=bool(self._so_far) and buffer.playing is None,
            )
            worker.send(dumps(rollout))
        return shared, self._gather(self.processes, recover=True)

    def replay(self, buffer: StepBuffer, episodes: Sequence[History | None]) -> list[float | None]:
        replies = self._ask_all(lambda s: request(Service.replay, episodes=episodes[s]))
        self._copy_states(0, buffer, 0)
        for worker, (_, events) in zip(self.processes, replies, strict=True):
            buffer.events.merge(events, 0, worker.envs.start)
        return [score for scores, _ in replies for score in scores]

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        replies = self._ask_all(
            lambda _: request(Service.call, name=name, args=args, kwargs=kwargs)
        )
        return [result for results in replies for result in results]

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        self._ask_all(lambda s: request(Service.set_attr, name=name, values=values[s]))
        self._attributes[name] = values

    def close(self) -> None:
        self._finalize()

    # Growing

    def _note(self, command: Callable[[], object]) -> None:
        if self._so_far is not None:
            self._so_far = [*self._so_far, command] if len(self._so_far) < WATCHED_STEPS else None

    def _wanted_workers(self) -> int:
        return max(worker.status.wanted_workers for worker in self.processes)

    def _grow(self) -> None:
        """Copies can't move between processes, so new ones go through all that these have."""
        so_far, self._so_far, step_count = self._so_far or [], None, self.step_count
        wanted, before = self._wanted_workers(), self.workers
        notice(f"note: the environments mostly wait, so they start again on {wanted} workers.")
        with self._closed_on_error():
            try:
                self._start_again(wanted, so_far)
            except (InputError, RunError) as error:
                notice(f"{error}\nnote: going back to {before} workers.")
                self._start_again(before, so_far)
        self.step_count = step_count

    def _start_again(self, workers: int, so_far: Sequence[Callable[[], object]]) -> None:
        close_workers(self.processes, self._files, os.getpid())
        self._start(workers)
        self.step_count = 0
        for command in so_far:
            command()

    def _step_again(self, actions: NDArray) -> None:
        self.step(actions, self.new_buffer(1), 0)
        for states in self._shared.states:  # so that row 0 is the latest, as after a reset
            states[0] = states[1]

    def _take_up_new_copies(self, buffer: StepBuffer, t: int) -> None:
        """One that ignores its seed has come to another state, so its episode is cut at t."""
        for i in range(self.num_envs):
            pairs = zip(buffer.states, self._shared.states, strict=True)
            if not all(np.array_equal(old[t + 1, i], new[1, i]) for old, new in pairs):
                self._copy_states(1, buffer, t + 1, slice(i, i + 1))
                buffer.void(t, i)

    def _copy_states(
        self, shared_row: int, buffer: StepBuffer, row: int, only: Flags | slice = None
    ) -> None:
        envs = slice(None) if only is None else only
        for mine, shared in zip(buffer.states, self._shared.states, strict=True):
            mine[row, envs] = shared[shared_row, envs]

    def _ask_all(self, request_for: Callable[[slice], Request]) -> list[Any]:
        messages = [_pickled(request_for(worker.envs)) for worker in self.processes]
        self.settle()
        self._note(partial(self._ask_all, request_for))
        return self._ask(self.processes, messages)

    def _ask(self, workers: Sequence[WorkerProcess], messages: Sequence[bytes]) -> list[Any]:
        for worker, message in zip(workers, messages, strict=True):
            worker.send(message)
        return self._gather(workers)

    def _gather(self, workers: Sequence[WorkerProcess], recover: bool = False) -> list[Any]:
        """Wait for each worker's reply. With `recover`, a lost worker's reply is the error."""
        replies = {}
        watches = [Watch(worker, self.describe_step, self.step_timeout) for worker in workers]
        for worker, reply in await_replies(watches):
            curable = recover and self.max_restarts and isinstance(reply, WorkerLostError)
            if isinstance(reply, InputError | RunError) and not curable:
                raise reply
            replies[worker] = reply
        return [replies[worker] for worker in workers]

    def settle(self) -> None:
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
                self._replace(worker.index)

    def _replace(self, w: int) -> Events:
        """Start a worker in place of a lost one. Its first states land in the shared row 0."""
        lost, s, self._so_far = self.processes[w], self.processes[w].envs, None
        end_workers([lost])
        lost.status.phase, lost.status.stop = IDLE, False
        with within_limits("a new worker", "Use fewer --workers"):
            self.processes[w] = worker = WorkerProcess(w, s, lost.status, self._files)
        seeds = [self.whole.restart_seed(i, self.step_count) for i in range(s.start, s.stop)]
        self._ask([worker], [self._builds[w]])
        for name, values in self._attributes.items():
            self._ask([worker], [_pickled(request(Service.set_attr, name=name, values=values[s]))])
        return self._ask([worker], [dumps(request(Service.reset, seeds=seeds))])[0]

    def _recover(self, w: int, loss: CrashError, buffer: StepBuffer, steps: slice) -> None:
        """Replace a lost worker, and void the steps that were lost with it."""
        if self._restarts() >= self.max_restarts:
            raise loss
        self.processes[w].status.restarts += 1
        s = self.processes[w].envs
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
        return sum(worker.status.restarts for worker in self.processes)

    def _set_clocks(self) -> None:
        """Tell each worker the steps so far, and the count at which it must stop restarting."""
        left = self.max_restarts and self.max_restarts - self._restarts()
        for worker in self.processes:
            worker.status.step = self.step_count
            worker.status.max_restarts = worker.status.restarts + left

    def _check_restarts(self) -> None:
        # Workers restart their environments without asking, so together they can overspend.
        if self.max_restarts and self._restarts() > self.max_restarts:
            raise CrashError(
                f"the environments failed {self._restarts()} times by "
                f"{self.describe_step(self.step_count)}, as shown above, and "
                f"--max-restarts is {self.max_restarts}."
            )


def _take_times(buffer: StepBuffer, replies: Sequence[object], waited: float) -> None:
    """The wait was for the slowest worker, so it is split as that one's own time was."""
    if rans := [reply for reply in replies if isinstance(reply, Ran)]:
        slowest = max(rans, key=lambda ran: ran.seconds)
        buffer.step_seconds = [step * waited / slowest.seconds for step in slowest.step_seconds]
        buffer.events.reset_seconds = slowest.events.reset_seconds * waited / slowest.seconds


def _part(only: Flags, envs: slice) -> Flags:
    return None if only is None else only[envs]


def _pickled(message: Request) -> bytes:
    refusal = "the environment or its arguments can't be sent to a worker"
    advice = "Create such objects inside the environment, or use workers=0."
    return dumps_by_value(message, refusal, advice)
