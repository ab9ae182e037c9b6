"""Child processes, for workers and jobs alike: the parent's handle, and the child's side of it."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, cast

from ppo.errors import InputError, RunError, blame
from ppo.utils.messages import Channel, dumps

# Left alone, every maths library would take every core in every process.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
PR_SET_PDEATHSIG = 1
POSIX = os.name == "posix"


class Child:
    """Runs `main(*args)` of a module. Unlike multiprocessing, it doesn't import the user's script.

    The channel is a socket on the child's input. Windows, which can't pass one, uses two pipes.
    """

    def __init__(
        self, module: str, threads: int, args: tuple[int, ...] = (), files: Sequence[int] = ()
    ) -> None:
        path = [os.path.abspath(entry) for entry in sys.path]
        program = f"import sys; sys.path[:] = {path!a}; from {module} import main; main(*{args})"
        start = partial(
            subprocess.Popen[bytes],
            [sys.executable, "-u", "-c", program],
            start_new_session=True,  # Ctrl-C is for the parent
            env=dict.fromkeys(THREAD_VARIABLES, str(threads)) | dict(os.environ),
        )
        if POSIX:
            ours, theirs = multiprocessing.Pipe()
            with ours, theirs:
                self.process = start(stdin=theirs.fileno(), stdout=2, pass_fds=files)
                self.channel = _channel_on(ours.fileno(), ours.fileno())
        else:
            self.process = process = start(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.channel = Channel(cast(IO[bytes], process.stdout), cast(IO[bytes], process.stdin))

    def dismiss(self) -> None:
        """Ask it to end in good order."""
        self.channel.send(b"")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.kill()
        code = self.process.returncode
        if code >= 0:
            return f"its process exited with status {code}"
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        name = {s.value: s.name for s in signal.Signals}.get(-code, f"signal {-code}")
        return f"its process was killed by {name} ({signal.strsignal(-code)}){hint}"


def _channel_on(source: int, sink: int) -> Channel:
    """On copies of two descriptors. No program that this process starts inherits the copies."""
    return Channel(os.fdopen(os.dup(source), "rb"), os.fdopen(os.dup(sink), "wb"))


def connect_to_parent() -> Channel:
    """Take the channel off the standard streams: an environment may print, or read its input."""
    channel = _channel_on(0, 0 if POSIX else 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return channel


def reply_of(work: Callable[[], bytes], who: str) -> bytes:
    """The reply that `work` makes, or the error that it ended in, for the parent to raise."""
    try:
        return work()
    except (InputError, RunError) as error:
        return dumps(error)
    except Exception as error:
        return dumps(RunError(blame(error, f"{who} raised")))


def die_with_parent(parent: int, from_main_thread: bool) -> None:
    """End even while stuck in a user's code, where the channel's end would go unseen."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    # That thread needs the GIL, which C code may hold. The kernel doesn't, but it signals when
    # the starting *thread* ends, so it serves only if that is the main one.
    if sys.platform == "linux" and from_main_thread:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
