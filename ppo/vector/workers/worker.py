"""The program that a worker process runs: one group of environments, driven by its parent."""

import contextlib
import faulthandler
import gc
import importlib
import itertools
import mmap
import os
import pickle
import random
import select
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from ctypes import sizeof
from functools import cached_property, partial
from typing import Concatenate, ParamSpec

import numpy as np

from ppo.errors import transcribing, transcript
from ppo.interfaces import Info
from ppo.utils.child import connect_to_parent, exit_child, reply_of
from ppo.utils.importing import exit_on_import, loading_libraries
from ppo.utils.machine import available_cores
from ppo.utils.processes import Channel, dumps
from ppo.utils.seeds import derive_seed
from ppo.vector.buffer import Events, Flags, History, StepBuffer
from ppo.vector.env_info import EnvInfo
from ppo.vector.group import EnvGroup, EnvShard
from ppo.vector.status import CLOSING, IDLE, Status
from ppo.vector.stepper import Seeds
from ppo.vector.workers.ending import end_with_parent, heed_countdown, sparing_collections
from ppo.vector.workers.process import Told
from ppo.vector.workers.sharing import Ran, open_part, shared_step
from ppo.vector.workers.sizing import WaitMeter
from ppo.vector.workers.waiting import SpinWait

P = ParamSpec("P")
Request = tuple[str, Mapping[str, object]]  # a method of `Service`, and its arguments


def request(
    command: Callable[Concatenate["Service", P], object], /, *_: P.args, **kwargs: P.kwargs
) -> Request:
    """Arguments go by name, and a type checker holds them to the command's signature."""
    return command.__name__, kwargs


class Service:
    """The commands that a parent can send."""

    group: EnvGroup

    def __init__(self, status: Status, step_file: int, rollout_file: int) -> None:
        self.status, self.step_file, self.rollout_file = status, step_file, rollout_file
        self.command, self.events = "", Events()  # the latest
        self.meter: WaitMeter | None = None

    @cached_property
    def _columns(self) -> StepBuffer:
        """Ours of the shared step, which the parent sizes once it knows the spaces."""
        return shared_step(self.group, self.step_file).columns(self.group.shard.envs)

    def _buffer(self, keeps_starts: bool = True) -> StepBuffer:
        self._columns.events, self._columns.keeps_starts = self.events, keeps_starts
        return self._columns

    def build(self, shard: EnvShard, open_count: int) -> EnvInfo:
        """`open_count` is the number of workers if that may yet grow, and else 0."""
        # For an environment that first uses these too late to be given its own.
        np.random.seed(derive_seed(shard.seed, "worker numpy", shard.envs.start))
        random.seed(derive_seed(shard.seed, "worker random", shard.envs.start))
        self.group = EnvGroup(shard, self.status)
        if open_count:
            self.meter = WaitMeter(self.group, self.status, open_count)
        return self.group.env_info

    def warm_up(self, module: str) -> None:
        with sparing_collections(), loading_libraries():
            importlib.import_module(module).warm_up()

    def reset(self, seeds: Seeds, options: Info | None = None, only: Flags = None) -> Events:
        self.group.reset(self._buffer(), seeds, options, only)
        return self.events

    def step(self, infos: bool, only: Flags, keeps_starts: bool = True) -> Events | None:
        self.group.step_count = self.status.step
        buffer, events = self._buffer(keeps_starts), self.events
        self.group.step(buffer.actions[0], buffer, 0, infos, only)
        eventful = only is not None or events.starts or events.masked or events.infos
        return events if eventful else None

    def run(
        self, offset: int, noise: np.ndarray, playing: Flags, infos: bool, may_give_up: bool
    ) -> Ran:
        self.group.step_count, began = self.status.step, time.perf_counter()
        actor, buffer = open_part(self.group, self.rollout_file, offset, len(noise))
        buffer.playing, buffer.events = playing, self.events
        if self.meter:
            self.meter.ends_rollout = may_give_up
        self.group.run(buffer, actor, noise, infos)
        if self.meter:
            self.meter.stop()
        return Ran.of(buffer, time.perf_counter() - began)

    def cut(self, only: np.ndarray) -> Events:
        self.group.cut(self._buffer(), only)
        return self.events

    def replay(self, episodes: Sequence[History | None]) -> tuple[list[float | None], Events]:
        return self.group.replay(self._buffer(), episodes), self.events

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        return self.group.call(name, args, kwargs)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        self.group.set_attr(name, values)

    def answer(self, message: bytes) -> bytes:
        """The pickled result of a request. An info's values that can't be pickled go as text."""
        try:
            self.command, arguments = pickle.loads(message)
        except SystemExit as error:
            raise exit_on_import("the environment's module in a worker", error) from None
        self.events = Events()
        result = getattr(self, self.command)(**arguments)
        with contextlib.suppress(Exception):
            return dumps(result)
        for info in itertools.chain(self.events.infos.values(), *self.events.step_infos.values()):
            for key, value in info.items():
                try:
                    dumps(value)
                except Exception:
                    info[key] = repr(value)
        return dumps(result)


def main(parent: int, from_main_thread: bool, index: int, status_file: int, *files: int) -> None:
    status = Status.from_buffer(mmap.mmap(status_file, 0), index * sizeof(Status))
    heed_countdown(status)
    end_with_parent(status, parent, from_main_thread)
    if hasattr(os, "SCHED_BATCH"):
        # Otherwise the first worker to be woken takes its parent's core, and the rest start late.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.freeze()  # all so far is ours, and need not be collected at the end
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    service, channel = Service(status, *files), connect_to_parent("use --workers 0")
    try:
        _serve(service, channel, SpinWait(has_own_core=index < available_cores() - 1))
    except KeyboardInterrupt:
        if not status.stop:  # the environment's own
            raise
    finally:
        status.phase = CLOSING
        if hasattr(service, "group"):
            # Garbage is finalized oldest first, which would close a file before its buffer is
            # written. Collecting it while it is in use puts it after what holds it.
            gc.collect()
            service.group.close()
    exit_child()


def _serve(service: Service, channel: Channel, spin_wait: SpinWait) -> None:
    """Answer requests until the parent hangs up or dies."""
    poller, status = select.poll(), service.status
    poller.register(channel.source, select.POLLIN)
    with contextlib.suppress(EOFError), transcribing():
        said = transcript()
        while True:
            reply = reply_of(partial(service.answer, channel.receive()), "a worker")
            status.phase = IDLE
            channel.send(dumps(Told(said.take(), reply)) if said.lines else reply)
            if service.command == "step":
                spin_wait.watch(poller)
