"""A child process's own side, for workers and jobs alike: how it starts, replies and ends."""

import atexit
import builtins
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ppo.errors import InputError, RunError, blame, notice
from ppo.utils.processes import POSIX, Channel, dumps

THREAD_SECONDS = 0.2  # that a user's threads get to end, once the child's work is done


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
    if POSIX:  # now, so that it runs after the user's own handlers
        atexit.register(_end_descendants, os.getpid())
    return channel


def reply_of(work: Callable[[], bytes], who: str) -> bytes:
    """The reply that `work` makes, or the error that it ended in, for the parent to raise."""
    try:
        return work()
    except (InputError, RunError) as error:
        return dumps(error)
    except Exception as error:
        return dumps(RunError(blame(error, f"{who} raised")))


def exit_child(status: int = 0) -> NoReturn:
    """Python's own exit, which runs `atexit` and closes files, with no long wait for threads."""
    hold_modules()
    if POSIX:
        _limit_wait_for_threads()
    sys.exit(status)


def hold_modules() -> None:
    """At exit, Python empties the modules that are still held, which closes the files in them.

    It leaves the others to the garbage collector, which spares all that a stuck thread can reach.
    """
    vars(sys)["held_modules"] = list(sys.modules.values())


def _limit_wait_for_threads() -> None:
    """Python joins all threads before `atexit`. If a signal interrupts that, it goes on."""
    waiting = [True]
    atexit.register(waiting.clear)  # the last one registered is the first to run

    def interrupt(*_: object) -> None:
        if waiting:
            raise SystemExit

    def keep_signalling(main_thread: int) -> None:
        while waiting:
            time.sleep(THREAD_SECONDS)
            signal.pthread_kill(main_thread, signal.SIGUSR2)

    signal.signal(signal.SIGUSR2, interrupt)
    report = sys.unraisablehook
    sys.unraisablehook = lambda event: event.exc_type is SystemExit or report(event)
    threading.Thread(target=keep_signalling, args=[threading.get_ident()], daemon=True).start()


def _end_descendants(child: int) -> None:
    """End any process that the child started. Its parent may no longer be there to do it."""
    if os.getpid() == child:  # a fork inherits this handler
        # No program catches this signal, and unlike SIGKILL it can spare the sender.
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        os.killpg(0, signal.SIGVTALRM)


def end_group() -> NoReturn:
    """Kill this process and any that it started, when it is out of time."""
    if POSIX:
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
