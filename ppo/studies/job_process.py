"""The program that a pool's process runs."""

import contextlib
import os
import pickle
import queue
import signal
import threading
import time
from typing import Any, BinaryIO

from ppo.errors import InputError, RunError, describe, user_traceback

# How long a job may take to save once the parent has gone.
GRACE_SECONDS = 60


def listen(source: BinaryIO, inbox: "queue.SimpleQueue[Any]") -> None:
    """Pass on the parent's messages. When it closes the pipe or dies, stop as on a signal."""
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            inbox.put(pickle.load(source))
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def main() -> None:
    # The pipes are ours alone: an environment may print, or read its input.
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=listen, args=(source, inbox), daemon=True).start()

    def send(kind: str, value: Any) -> Any:
        with contextlib.suppress(OSError):
            sink.write(pickle.dumps((kind, value)))
            sink.flush()
        while True:  # in slices, since a signal may land on another thread and not wake this one
            with contextlib.suppress(queue.Empty):
                return inbox.get(timeout=0.1)

    job = inbox.get()
    while True:
        try:
            outcome = "result", pickle.loads(job)(lambda value: send("report", value))
        except (InputError, RunError) as error:
            outcome = "error", error
        except Exception as error:
            outcome = "error", RunError(f"{user_traceback(error)}\nit raised {describe(error)}")
        except (KeyboardInterrupt, SystemExit):
            os._exit(128 + signal.SIGTERM)  # saved by now, and the listener holds a file's lock
        job = send(*outcome)
