"""The program that a pool's process runs: one job after another."""

import contextlib
import os
import pickle
import queue
import signal
import threading
import time
from typing import NamedTuple

from ppo.utils.messages import Channel, dumps
from ppo.utils.processes import connect_to_parent, reply_of

# How long a job may take to save once the parent has gone.
GRACE_SECONDS = 60


class Report(NamedTuple):
    """What a job says on its way. Any other reply is its result or its error."""

    value: object


def listen(channel: Channel, inbox: queue.SimpleQueue[bytes]) -> None:
    """Pass on the parent's messages. When it dismisses us or dies, stop as on a signal."""
    with contextlib.suppress(EOFError):
        while True:
            inbox.put(channel.receive())
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def main() -> None:
    channel, inbox = connect_to_parent(), queue.SimpleQueue[bytes]()
    threading.Thread(target=listen, args=(channel, inbox), daemon=True).start()

    def exchange(message: bytes) -> bytes:
        channel.send(message)
        while True:  # in slices, since a signal may land on another thread and not wake this one
            with contextlib.suppress(queue.Empty):
                return inbox.get(timeout=0.1)

    def run_job() -> bytes:
        return dumps(pickle.loads(job)(lambda value: pickle.loads(exchange(dumps(Report(value))))))

    job = inbox.get()
    try:
        while True:
            job = exchange(reply_of(run_job, "it"))
    except (KeyboardInterrupt, SystemExit):
        os._exit(128 + signal.SIGTERM)  # saved by now, and the listener holds a file's lock
