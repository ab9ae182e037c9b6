"""The parent's handle on a child process, and the channel to it, for workers and jobs alike."""

import contextlib
import copyreg
import errno
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, TypeVar, cast

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle

from ppo.errors import InputError, describe, notice

HEADER_BYTES = 8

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


@dataclass
class Channel:
    """Pickled messages, both ways. An empty one says that no more will come."""

    source: IO[bytes]
    sink: IO[bytes]

    def send(self, message: bytes) -> None:
        try:
            self.sink.write(len(message).to_bytes(HEADER_BYTES) + message)
            self.sink.flush()
        except OSError:
            pass  # the other end's death shows when its answer is read

    def receive(self) -> bytes:
        """The next message. Raises EOFError once the other end has finished or died."""
        try:
            size = int.from_bytes(self.source.read(HEADER_BYTES))
            if size and len(message := self.source.read(size)) == size:
                return message
        except OSError:
            pass
        raise EOFError

    def close(self) -> None:
        with contextlib.suppress(OSError), self.source:
            self.sink.close()


class _QuickPickler(pickle.Pickler):
    """Infos are full of numpy's scalars, whose own way to pickle is several times slower."""

    dispatch_table = copyreg.dispatch_table | dict.fromkeys(
        [np.float64, np.float32], lambda x: (type(x), (float(x),))
    )


def dumps(message: object) -> bytes:
    try:
        _QuickPickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
        return stream.getvalue()
    except Exception:  # the slower pickler also takes lambdas, and classes from a notebook
        return cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL)


class _WholePickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        if isinstance(value, EzPickle):  # as MuJoCo's, Box2D's and PettingZoo's environments are
            raise TypeError(f"a {type(value).__name__} would lose all changes since it was made")
        return super().reducer_override(value)


def dumps_by_value(message: object, refusal: str, advice: str, whole: bool = True) -> bytes:
    """For messages with the user's objects, which another process may be unable to import.

    `whole` refuses an object whose pickle holds only the arguments that it was made with.
    """
    try:
        (_WholePickler if whole else cloudpickle.Pickler)(stream := io.BytesIO()).dump(message)
    except Exception as error:
        raise InputError(f"{refusal}: {describe(error)}.\n{advice}") from None
    return stream.getvalue()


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

    def is_busy(self) -> bool:
        """False if only Python's own exit is left, which needs no explaining."""
        return True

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
            elif time.monotonic() > quiet_until and (busy := [c for c in left if c.is_busy()]):
                quiet_until = float("inf")
                notice(f"waiting for {name(busy)} to {allowance}. A second Ctrl-C kills them.")
            time.sleep(0.002)
    finally:
        for child in out_of_time:
            child.kill()
            _awaited.discard(child)


def kill_awaited() -> None:
    """For an exit that can't wait. Any other child sees that its parent has gone, and follows."""
    for child in list(_awaited):
        child.signal_kill()
