"""The parent's handle on one worker process."""

import contextlib
import os
import pickle
import socket
import tempfile
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from ppo.errors import transcript
from ppo.utils.processes import Child, await_ends
from ppo.vector.status import Status
from ppo.vector.workers import ending


class Told(NamedTuple):
    """A reply, with what its worker has told the user meanwhile, for the run's log."""

    lines: list[str]
    reply: bytes


class WorkerProcess(Child):
    """It is sent one request at a time, so no reply can wait unseen in the channel's buffer."""

    def __init__(self, index: int, envs: slice, status: Status, files: Sequence[int]) -> None:
        from_main_thread = threading.current_thread() is threading.main_thread()
        args = os.getpid(), from_main_thread, index, *files
        super().__init__("ppo.vector.workers.worker", threads=1, args=args, files=files)
        self.index, self.envs, self.status = index, envs, status
        self.socket = self.channel.source.fileno()
        self.owes_reply = False
        self.intact = True  # false once dead, or if an interrupt cut a message in two

    def send(self, request: bytes) -> None:
        self.intact = False
        self.channel.send(request)
        self.owes_reply = self.intact = True

    def receive(self) -> Any:
        """The next reply. Raises EOFError if the worker has died."""
        self.intact = False
        message = self.channel.receive()
        self.owes_reply, self.intact = False, True
        if type(reply := pickle.loads(message)) is not Told:
            return reply
        transcript().lines += reply.lines
        return pickle.loads(reply.reply)

    def is_busy(self) -> bool:
        return self.status.env != ending.ALL_CLOSED

    def hang_up(self) -> None:
        """Tell it to end. This never blocks, and holds even if a forked child shares the socket."""
        self.intact = self.owes_reply = False
        ours = socket.socket(fileno=self.socket)
        with contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        ours.detach()
        self.channel.close()
        self.socket = -1


def end_workers(workers: Sequence[WorkerProcess], are_hung: bool = False) -> None:
    """Let workers close their environments, and then end whatever is left of them."""
    countdowns = {
        worker: ending.Countdown(worker.status, worker.process.pid, are_hung).is_over
        for worker in workers
        if worker.socket >= 0
    }
    for worker in countdowns:
        worker.hang_up()
    await_ends(countdowns, _name, f"close, for up to {ending.CLOSE_SECONDS:g} s each")


def _name(workers: list[WorkerProcess]) -> str:
    spans = [sorted({worker.envs.start, worker.envs.stop - 1}) for worker in workers]
    plural = "s" * (sum(map(len, spans)) > 1)
    return f"environment{plural} " + ", ".join(" to ".join(map(str, span)) for span in spans)


def shared_file(size: int) -> int:
    """A descriptor for shared memory. It has no name, so that no kill can leave it behind."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("ppo")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def close_workers(workers: list[WorkerProcess], files: list[int], owner: int) -> None:
    while files:
        os.close(files.pop())
    ending_now, workers[:] = list(workers), []
    if os.getpid() == owner:  # a forked child inherits this finalizer
        end_workers(ending_now)
