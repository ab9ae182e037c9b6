"""Turn Ctrl-C and a scheduler's signals into a stop at a moment when the run can be saved."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, ClassVar, NoReturn, Self

from ppo.errors import notice
from ppo.utils.processes import kill_awaited

# `make`, `timeout` and the like pass on a signal that the process has just had from the terminal.
ECHO_SECONDS = 0.05


class SignalGuard:
    """Holds a signal back, except inside `interruptible`. A second Ctrl-C is never held."""

    # The command line sets this. A program or notebook that calls `train` must live on.
    owns_process: ClassVar[bool] = False

    def __init__(self) -> None:
        self.received: int | None = None
        self.forced = False
        self._open = False
        self._first_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # A closed terminal stops the run too, unless nohup has said otherwise.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Work that may be thrown away. Any of the signals raises KeyboardInterrupt in it."""
        try:
            self._open = True
            if self.received:
                raise KeyboardInterrupt
            yield
        finally:
            self._open = False

    def exit(self) -> NoReturn:
        """End as the signal that was received asks."""
        if self.received in (None, signal.SIGINT):
            raise KeyboardInterrupt from None
        raise SystemExit(128 + (self.received or 0)) from None

    def _handle(self, number: int, frame: object) -> None:
        if not self.received:
            self.received, self._first_at = number, time.monotonic()
            if self._open:
                raise KeyboardInterrupt
        elif number == signal.SIGINT and time.monotonic() - self._first_at > ECHO_SECONDS:
            if self.owns_process:
                kill_awaited()
                os._exit(128 + number)
            self.forced = True
            raise KeyboardInterrupt


@contextlib.contextmanager
def interruptible(last_words: str = "") -> Iterator[None]:
    """Any signal unwinds the block, so that what it has opened is closed, and ends the program."""
    with SignalGuard() as guard:
        try:
            with guard.interruptible():
                yield
        except KeyboardInterrupt:
            if last_words:
                notice(last_words)
            guard.exit()
