"""A child process's own side, for workers and jobs alike: how it starts, replies and ends."""

import atexit
import builtins
import contextlib
import ctypes
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from ppo.errors import InputError, RunError, blame, notice
from ppo.utils.messages import Channel, dumps
from ppo.utils.processes import POSIX

FILE = io.IOBase.__mro__[1]  # the concrete base of all files, which is far quicker to test for


def connect_to_parent(way_to_terminal: str) -> Channel:
    """Take the channel off the standard streams: an environment may print, or read its input."""
    # No program that this process starts inherits the copies.
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0 if POSIX else 1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        reason = f"input() and breakpoint() have no terminal in this process: {way_to_terminal}."
        notice(f"note: {reason}")  # a debugger swallows the error
        raise EOFError(reason)

    builtins.input = refuse
    if not os.environ.get("PYTHONBREAKPOINT"):  # which turns it off, or names a remote debugger
        sys.breakpointhook = refuse
    return channel


def reply_of(work: Callable[[], bytes], who: str) -> bytes:
    """The reply that `work` makes, or the error that it ended in, for the parent to raise."""
    try:
        return work()
    except (InputError, RunError) as error:
        return dumps(error)
    except Exception as error:
        return dumps(RunError(blame(error, f"{who} raised")))


def wind_up() -> None:
    """Do what a user's code counts on at exit: run `atexit`, and write out the files left open.

    Python's own exit would also wait for threads that may never end, and take long to free numba.
    """
    atexit._run_exitfuncs()  # noqa: SLF001 (there is no public way)
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, FILE)}
    for file in sorted((one for one in objects if type(one) in kinds), key=_layer):
        with contextlib.suppress(Exception):
            if file.writable():  # a thread may be stuck in a reader, holding its lock
                file.close()
    if POSIX:
        ctypes.CDLL(None).fflush(None)


def _layer(file: object) -> int:
    """Text is written into compression, that into a buffer, and that into the file."""
    if isinstance(file, io.TextIOBase):
        return 0
    if isinstance(file, io.BufferedWriter | io.BufferedRandom):
        return 2
    return 3 if isinstance(file, io.RawIOBase) else 1


def end_group() -> NoReturn:
    """End this process and any that it started. The parent may no longer be there to do it."""
    if POSIX:
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
