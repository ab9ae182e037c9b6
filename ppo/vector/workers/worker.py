"""The program that a worker process runs: one group of environments, driven by its parent."""

import contextlib
import ctypes
import faulthandler
import importlib
import os
import pickle
import random
import select
import signal
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from ppo.errors import InputError, RunError, describe, user_traceback
from ppo.utils.machine import available_cores
from ppo.utils.seeds import derive_seed
from ppo.vector.buffer import Events, StepBuffer
from ppo.vector.group import EnvGroup, EnvShard
from ppo.vector.status import IDLE, PHASE, status_view
from ppo.vector.stepper import Actor, EnvInfo
from ppo.vector.workers.messages import dumps, dumps_reply, map_file
from ppo.vector.workers.spin_wait import SpinWait

PR_SET_PDEATHSIG = 1


class Service:
    """The commands that a parent can send."""

    def __init__(self, status: memoryview, buffer_file: int) -> None:
        self.status, self.buffer_file = status, buffer_file
        self.group: EnvGroup
        self.command = ""  # the latest

    def build(self, share: EnvShard) -> EnvInfo:
        # For an environment that first uses these too late to be given its own.
        np.random.seed(derive_seed(share.seed, "worker numpy", share.first))
        random.seed(derive_seed(share.seed, "worker random", share.first))
        self.group = EnvGroup(share, status=self.status)
        return self.group.env_info

    def attach(self) -> None:
        """Map the shared buffer, which the parent could size only once it knew the spaces."""
        group = self.group
        whole = StepBuffer.in_memory(
            map_file(self.buffer_file), *group.env_info[:2], group.total_envs
        )
        self.buffer = whole.columns(slice(group.first, group.first + group.num_envs))

    def warm_up(self, module: str) -> None:
        importlib.import_module(module).warm_up()

    def reset(self, seeds: Sequence[int | None], options: Any, only: Any) -> Events:
        self.buffer.events = Events()
        self.group.reset(self.buffer, seeds, options, only)
        return self.buffer.events

    def step(self, clock: tuple[int, int], infos: bool, only: Any) -> Events | None:
        self.group.ticks, self.group.max_restarts = clock
        events = self.buffer.events = Events()
        self.group.step(self.buffer.actions[0], self.buffer, 0, infos, only)
        eventful = only is not None or events.starts or events.masked or any(events.infos.values())
        return events if eventful else None

    def run(
        self,
        clock: tuple[int, int],
        states: list[np.ndarray],
        playing: np.ndarray | None,
        actor: Actor,
        noise: np.ndarray,
        infos: bool,
    ) -> tuple[list[np.ndarray], Events]:
        self.group.ticks, self.group.max_restarts = clock
        buffer = self.group.next_buffer(states, len(noise))
        buffer.playing = playing
        self.group.run(buffer, actor, noise, infos)
        return buffer.arrays, buffer.events

    def replay(self, episodes: Sequence[Any]) -> tuple[list[float | None], Events]:
        self.buffer.events = Events()
        return self.group.replay(self.buffer, episodes), self.buffer.events

    def call(self, name: str, args: Any, kwargs: Any) -> list[Any]:
        return self.group.call(name, args, kwargs)

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        self.group.set_attr(name, values)

    def answer(self, request: bytes) -> bytes:
        """The pickled result of a command, or the error that it ended in."""
        try:
            self.command, *args = pickle.loads(request)
            return dumps_reply(getattr(self, self.command)(*args))
        except (InputError, RunError) as error:
            return dumps(error)
        except Exception as error:
            return dumps(RunError(f"{user_traceback(error)}\na worker raised {describe(error)}"))
        finally:
            self.status[PHASE] = IDLE


def die_with_parent(parent: int, from_main_thread: bool) -> None:
    """End even while stuck in an environment, where the closed socket would go unseen."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    # That thread needs the GIL, which C code may hold. The kernel doesn't, but it signals when
    # the starting *thread* ends, so it serves only if that is the main one.
    if sys.platform == "linux" and from_main_thread:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def main(
    parent: int, from_main_thread: bool, index: int, socket: int, status_file: int, buffer_file: int
) -> None:
    die_with_parent(parent, from_main_thread)
    if hasattr(os, "SCHED_BATCH"):
        # Otherwise the first worker to be woken takes its parent's core, and the rest start late.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # A scheduler signals every process of a job; the parent saves, and then ends its workers.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    os.set_inheritable(socket, False)  # an environment's own children must not hold it open
    service = Service(status_view(map_file(status_file), index), buffer_file)
    connection, patience, poller = Connection(socket), SpinWait(), select.poll()
    poller.register(socket, select.POLLIN)
    # One that stayed awake on its parent's core would hold the parent up.
    has_own_core = index < available_cores() - 1
    with contextlib.suppress(EOFError, OSError):
        while True:
            connection.send_bytes(service.answer(connection.recv_bytes()))
            if service.command == "step" and has_own_core:
                patience.watch(poller)
    if hasattr(service, "group"):
        service.group.close()
    connection.close()
