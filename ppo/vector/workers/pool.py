"""Groups of environments in worker processes, driven as one."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppo.errors import InputError, RunError, notice
from ppo.interfaces import Actor, Info
from ppo.utils.processes import dumps, within_limits
from ppo.vector.buffer import Flags, History, StepBuffer
from ppo.vector.group import CrashError, EnvShard
from ppo.vector.stepper import FinishStep, Seeds, Stepper, bind
from ppo.vector.workers.crew import Crew, pickled
from ppo.vector.workers.sharing import Ran, SharedRollout, shared_step
from ppo.vector.workers.sizing import WATCHED_STEPS, TooFewWorkersError
from ppo.vector.workers.waiting import WorkerLostError
from ppo.vector.workers.worker import Request, Service, request


@cache
def _whole_step(infos: bool, keeps_starts: bool) -> bytes:
    return dumps(request(Service.step, infos=infos, only=None, keeps_starts=keeps_starts))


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
        self._crew = Crew(whole, step_timeout, max_restarts)
        self.processes = self._crew.processes
        # While it may grow: all that new copies must go through to be as these are.
        self._so_far: list[Callable[[], object]] | None = [] if may_grow else None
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
        self.workers = workers
        with within_limits(f"{workers} workers", "Use fewer --workers"):
            self.env_info = self._crew.start(workers, may_grow=self._so_far is not None)
            self._shared = shared_step(self, self._crew.step_file, is_new=True)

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
        self.begin_step(actions, infos, only, buffer.keeps_starts)(buffer, t)

    def begin_step(
        self, actions: NDArray, infos: bool, only: Flags, keeps_starts: bool = False
    ) -> FinishStep:
        self.settle()
        if only is not None:  # an evaluation, which is too short to repay new workers
            self._so_far = None
        elif self._so_far is not None:
            self._note(partial(self._step_again, actions.copy()))
        self._shared.actions[0] = actions
        for flags in self._shared.outcomes:
            flags.fill(0)
        self._crew.set_clocks(self.step_count)
        for worker in self.processes:
            worker.send(
                _whole_step(infos, keeps_starts)
                if only is None
                else dumps(request(Service.step, infos=infos, only=only[worker.envs]))
            )
        self.step_count += 1
        return partial(self._finish_step, only)

    def _finish_step(self, only: Flags, buffer: StepBuffer, t: int) -> None:
        replies = self._crew.gather(self.processes, recover=True)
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
        self._crew.check_restarts(self.step_count)
        if self._may_grow() and self._wanted_workers():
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
        self._crew.check_restarts(self.step_count)

    def _run_in_workers(
        self, buffer: StepBuffer, actor: Actor[StepBuffer], noise: NDArray, infos: bool
    ) -> tuple[SharedRollout, list[Ran | WorkerLostError]]:
        self._crew.set_clocks(self.step_count)
        parts = [worker.envs for worker in self.processes]
        shared = SharedRollout(self, self._crew.rollout_file, buffer, actor, parts)
        for worker, offset in zip(self.processes, shared.offsets, strict=False):
            rollout = request(
                Service.run,
                offset=offset,
                noise=np.ascontiguousarray(noise[:, worker.envs]),
                playing=_part(buffer.playing, worker.envs),
                infos=infos,
                may_give_up=self._may_grow() and buffer.playing is None,
            )
            worker.send(dumps(rollout))
        return shared, self._crew.gather(self.processes, recover=True)

    def cut(self, buffer: StepBuffer, only: np.ndarray) -> None:
        self._so_far, t, events = None, buffer.length - 1, buffer.events
        self._crew.set_clocks(self.step_count)
        for worker in self.processes:
            worker.send(dumps(request(Service.cut, only=only[worker.envs])))
        replies = self._crew.gather(self.processes, recover=True)
        self._copy_states(1, buffer, t + 1, only)
        buffer.void(t, only)
        for worker, reply in zip(self.processes, replies, strict=True):
            if isinstance(reply, WorkerLostError):
                self._recover(worker.index, reply, buffer, slice(t, t + 1))
            else:
                events.starts |= {i + worker.envs.start: s for i, s in reply.starts.items()}
        events.endings = [e for e in events.endings if not buffer.invalid[e.t, e.env]]
        self._crew.check_restarts(self.step_count)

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
        self._crew.attributes[name] = values

    def close(self) -> None:
        self._crew.close()

    # Growing

    def _note(self, command: Callable[[], object]) -> None:
        if self._so_far is not None:
            self._so_far = [*self._so_far, command] if len(self._so_far) < WATCHED_STEPS else None

    def _may_grow(self) -> bool:
        """Not once a worker has been replaced, since its copies have left the common course."""
        return bool(self._so_far) and not self._crew.has_replaced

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
        messages = [pickled(request_for(worker.envs)) for worker in self.processes]
        self.settle()
        self._note(partial(self._ask_all, request_for))
        return self._crew.ask(self.processes, messages)

    def settle(self) -> None:
        self._crew.settle(self.step_count)

    def _recover(self, w: int, loss: CrashError, buffer: StepBuffer, steps: slice) -> None:
        """Replace a lost worker, and void the steps that were lost with it."""
        events, s = self._crew.restart(w, loss, self.step_count), self.processes[w].envs
        buffer.events.merge(events, 0, s.start)
        for row in range(steps.start + 1, steps.stop + 1):
            self._copy_states(0, buffer, row, s)
        buffer.void(steps, s)


def _take_times(buffer: StepBuffer, replies: Sequence[object], waited: float) -> None:
    """The wait was for the slowest worker, so it is split as that one's own time was."""
    if rans := [reply for reply in replies if isinstance(reply, Ran)]:
        slowest = max(rans, key=lambda ran: ran.seconds)
        buffer.step_seconds = [step * waited / slowest.seconds for step in slowest.step_seconds]
        buffer.events.reset_seconds = slowest.events.reset_seconds * waited / slowest.seconds


def _part(only: Flags, envs: slice) -> Flags:
    return None if only is None else only[envs]
