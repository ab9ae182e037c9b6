"""The time that a worker gets to end. Its parent keeps that time, or else the worker itself."""

import atexit
import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial

from ppo.utils.child import end_group
from ppo.vector.status import CLOSING, Status

FINISH_SECONDS = 2.0  # for the call under way, which is then interrupted
HUNG_SECONDS = 10.0  # for a call that ignores the interrupt
CLOSE_SECONDS = 60.0  # for a copy's close()
ALL_CLOSED = -1  # in place of the copy that is being closed
PR_SET_PDEATHSIG = 1


class Countdown:
    """Asks a worker to stop, and tells when it is out of time."""

    def __init__(self, status: Status, pid: int, is_hung: bool = False) -> None:
        status.stop = True
        self._status, self._pid = status, pid
        self._since = time.monotonic()
        self._finish = 0 if is_hung else FINISH_SECONDS
        self._limit = FINISH_SECONDS if is_hung else HUNG_SECONDS
        self._interrupted = False
        self._closing: int | None = None  # which copy

    def is_over(self) -> bool:
        now = time.monotonic()
        if self._status.phase == CLOSING:
            if self._status.env != self._closing:
                self._closing, self._since, self._limit = self._status.env, now, CLOSE_SECONDS
        elif now - self._since >= self._finish and not self._interrupted:
            self._interrupted = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGUSR2)
        return now - self._since > self._limit


def heed_countdown(status: Status) -> None:
    """In the worker: leave the call under way when the countdown says so."""

    def interrupt(*_: object) -> None:
        if status.stop and status.phase != CLOSING:
            status.phase = CLOSING
            raise KeyboardInterrupt

    signal.signal(signal.SIGUSR2, interrupt)
    atexit.register(setattr, status, "env", ALL_CLOSED)
    # A scheduler signals every process of a job; the parent saves, and then ends its workers.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        usual = signal.signal(number, lambda *_: None)
        # An environment must be able to terminate the processes that it forks.
        os.register_at_fork(after_in_child=partial(signal.signal, number, usual))


@contextlib.contextmanager
def sparing_collections() -> Iterator[None]:
    """What is made inside is never collected. For numba, that would take half a second at exit."""
    older = gc.get_objects()
    yield
    gc.freeze()
    # That takes every object. An environment's must come back, or its files would stay unwritten.
    for thing in map(ctypes.py_object, older):
        ctypes.pythonapi.PyObject_GC_UnTrack(thing)
        ctypes.pythonapi.PyObject_GC_Track(thing)


def end_with_parent(status: Status, parent: int, from_main_thread: bool) -> None:
    """In the worker: end even while stuck in a user's code, where the channel's end goes unseen."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        countdown = Countdown(status, os.getpid())
        while not countdown.is_over():
            signal.alarm(int(CLOSE_SECONDS if status.phase == CLOSING else HUNG_SECONDS) + 1)
            time.sleep(0.2)
        end_group()

    threading.Thread(target=watch, daemon=True).start()
    # That thread needs the GIL, which C code may hold for good, and so it keeps putting off a
    # fatal alarm. The first is set without Python: the kernel sends SIGQUIT, signal 3, whose
    # handler is C's alarm(3). It does so when the starting *thread* ends, hence only the main one.
    if sys.platform == "linux" and from_main_thread:
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGQUIT, libc.alarm)
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGQUIT)
