"""The parent's handle on one worker process."""

import contextlib
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

from ppo.utils.processes import Child
from ppo.vector.status import Status

CLOSE_SECONDS = 3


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
        reply = self.channel.receive()
        self.owes_reply, self.intact = False, True
        return pickle.loads(reply)

    def kill(self) -> None:
        """End the worker, and any process that its environments started."""
        self.intact = self.owes_reply = False
        if self.socket >= 0:
            self.socket = -1
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.channel.close()


def shared_file(size: int) -> int:
    """A descriptor for shared memory. It has no name, so that no kill can leave it behind."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("ppo")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def close_workers(workers: list[WorkerProcess], files: Sequence[int], owner: int) -> None:
    """Let idle workers close their environments, and then end them all."""
    for file in files:
        os.close(file)
    if os.getpid() != owner:  # a forked child inherits this finalizer
        return
    deadline = time.monotonic() + CLOSE_SECONDS
    idle = [worker for worker in workers if worker.intact and not worker.owes_reply]
    try:
        for worker in idle:
            worker.dismiss()
        for worker in idle:  # each closes its own end once its environments are closed
            wait([worker.socket], max(0, deadline - time.monotonic()))
    finally:
        while workers:
            workers.pop().kill()
