"""The parent's handle on a child process, for workers and jobs alike."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import IO, TypeVar, cast

from ppo.errors import InputError, notice
from ppo.utils.messages import Channel

# Left alone, every maths library would take every core in every process.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
POSIX = os.name == "posix"
QUIET_SECONDS = 1.0  # a longer wait for children to end is explained
LIMITS = {
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
    errno.ENFILE: "close other programs",
    errno.EAGAIN: "raise the limit on processes (ulimit -u)",
    errno.ENOMEM: "free some memory",
}

SomeChild = TypeVar("SomeChild", bound="Child")
_awaited: set["Child"] = set()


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
        self._killed = False
        if POSIX:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                for end in (ours, theirs):  # whatever the user's socket.setdefaulttimeout says
                    end.setblocking(True)
                self.process = start(stdin=theirs.fileno(), stdout=2, pass_fds=files)
                file = ours.detach()
            self.channel = Channel(os.fdopen(file, "rb"), os.fdopen(file, "wb", closefd=False))
        else:
            self.process = process = start(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self.channel = Channel(cast(IO[bytes], process.stdout), cast(IO[bytes], process.stdin))

    def kill(self) -> None:
        """End it, and any process that it started."""
        self.signal_kill()
        self.process.wait()

    def signal_kill(self) -> None:
        """The same without waiting, which in a signal's handler could deadlock."""
        if not self._killed:  # afterwards, its number may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if POSIX:
                    os.killpg(self.process.pid, signal.SIGKILL)
                else:
                    self.process.kill()
            self._killed = True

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


@contextlib.contextmanager
def within_limits(what: str, other_way: str) -> Iterator[None]:
    """Explain a failure to start `what` that is due to one of the system's limits."""
    try:
        yield
    except OSError as error:
        if error.errno not in LIMITS:
            raise
        ways = f"{other_way}, or {LIMITS[error.errno]}"
        raise InputError(f"can't start {what}: {error.strerror}.\n{ways}.") from None


def await_ends(
    out_of_time: Mapping[SomeChild, Callable[[], bool]],
    name: Callable[[list[SomeChild]], str],
    allowance: str,
) -> None:
    """Wait for children that were told to end. However this ends, none of them is left."""
    left, quiet_until = list(out_of_time), time.monotonic() + QUIET_SECONDS
    _awaited.update(left)
    try:
        while left := [child for child in left if child.process.poll() is None]:
            if late := [child for child in left if out_of_time[child]()]:
                for child in late:
                    child.kill()
                notice(f"warning: killed {name(late)}, which did not end in time.")
            elif time.monotonic() > quiet_until:
                quiet_until = float("inf")
                notice(f"waiting for {name(left)} to {allowance}. A second Ctrl-C kills them.")
            time.sleep(0.002)
    finally:
        for child in out_of_time:
            child.kill()
            _awaited.discard(child)


def kill_awaited() -> None:
    """For an exit that can't wait. Any other child sees that its parent has gone, and follows."""
    for child in list(_awaited):
        child.signal_kill()
