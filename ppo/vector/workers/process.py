"""The parent's handle on one worker process."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from ppo.utils.processes import start_child

CLOSE_SECONDS = 3


class WorkerProcess:
    def __init__(self, index: int, status_file: int, buffer_file: int) -> None:
        ours, theirs = socket.socketpair()
        from_main_thread = threading.current_thread() is threading.main_thread()
        files = (theirs.fileno(), status_file, buffer_file)
        with theirs:
            self.process = start_child(
                "ppo.vector.workers.worker",
                (os.getpid(), from_main_thread, index, *files),
                threads=1,
                stdin=subprocess.DEVNULL,
                stdout=2,  # what an environment prints must not mix with results
                pass_fds=files,
            )
        self.connection = Connection(ours.detach())
        self.socket = self.connection.fileno()
        self.owed = 0  # replies that have yet to be read
        self.intact = True  # false once dead, or if an interrupt cut a message in two

    def send(self, request: bytes) -> None:
        self.intact = False
        # A dead worker is noticed when its reply is read.
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(request)
        self.owed += 1
        self.intact = True

    def receive(self) -> Any:
        """The next reply. Raises EOFError if the worker has died."""
        self.intact = False
        try:
            reply = self.connection.recv_bytes()
        except OSError:
            raise EOFError from None
        self.owed -= 1
        self.intact = True
        return pickle.loads(reply)

    def cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.kill()
        code = self.process.returncode
        if code >= 0:
            return f"its process exited with status {code}"
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        name = getattr({s.value: s for s in signal.Signals}.get(-code), "name", f"signal {-code}")
        return f"its process was killed by {name} ({signal.strsignal(-code)}){hint}"

    def show_stack(self) -> None:
        self.process.send_signal(signal.SIGUSR1)
        time.sleep(0.1)

    def kill(self) -> None:
        """End the worker, and any process that its environments started."""
        self.intact, self.owed = False, 0
        if self.socket >= 0:
            self.socket = -1
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.connection.close()


def close_workers(workers: list[WorkerProcess], owner: int) -> None:
    """Let idle workers close their environments, and then end them all."""
    if os.getpid() != owner:  # a forked child inherits this finalizer
        return
    deadline = time.monotonic() + CLOSE_SECONDS
    idle = [worker for worker in workers if worker.intact and not worker.owed]
    try:
        for worker in idle:
            with socket.socket(fileno=os.dup(worker.socket)) as end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_WR)
        for worker in idle:  # each closes its own end once its environments are closed
            worker.connection.poll(max(0, deadline - time.monotonic()))
    finally:
        while workers:
            workers.pop().kill()
