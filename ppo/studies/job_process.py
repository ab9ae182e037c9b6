"""The program that a pool's process runs: one job after another."""

import contextlib
import os
import pickle
import queue
import signal
import threading
import time
from typing import NamedTuple

from ppo.runs.signals import SignalGuard
from ppo.utils.child import connect_to_parent, end_group, reply_of, wind_up
from ppo.utils.messages import Channel, dumps

# How long a job may take to save and to close its environments, once it is told to stop.
GRACE_SECONDS = 120


class Report(NamedTuple):
    """What a job says on its way. Any other reply is its result or its error."""

    value: object


def listen(channel: Channel, inbox: queue.SimpleQueue[bytes], dismissed: threading.Event) -> None:
    """Pass on the parent's messages. When it dismisses us or dies, stop as on a signal."""
    with contextlib.suppress(EOFError):
        while True:
            inbox.put(channel.receive())
    dismissed.set()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS + 1)  # a parent that lives is first, and says so
    end_group()


def main() -> None:
    channel = connect_to_parent("train a single seed, with --workers 0")
    inbox, dismissed = queue.SimpleQueue[bytes](), threading.Event()

    def receive(is_idle: bool) -> bytes:
        # A run that was about to finish has swallowed the signal.
        while not (is_idle and dismissed.is_set()):
            # In slices, since a signal may land on another thread and not wake this one.
            with contextlib.suppress(queue.Empty):
                return inbox.get(timeout=0.02)
        raise KeyboardInterrupt

    def report(value: object) -> object:
        channel.send(dumps(Report(value)))
        return pickle.loads(receive(is_idle=False))

    def run_job() -> bytes:
        return dumps(pickle.loads(job)(report))

    with SignalGuard() as guard:
        with contextlib.suppress(KeyboardInterrupt, SystemExit), guard.interruptible():
            threading.Thread(target=listen, args=(channel, inbox, dismissed), daemon=True).start()
            while True:
                job = receive(is_idle=True)
                channel.send(reply_of(run_job, "it"))
        wind_up()
        if dismissed.is_set():
            end_group()
        os._exit(128 + signal.SIGTERM)  # Python's own exit would trip over the listener's lock
