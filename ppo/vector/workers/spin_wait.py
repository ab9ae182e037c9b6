"""Stay awake for a message that is about to come."""

import os
import select
import time

AWAKE_SECONDS = 0.001
MOST_SKIPPED = 256


class SpinWait:
    """Waking a sleeping core can take longer than stepping a cheap environment.

    Staying awake does harm where the wait is long or the machine is busy. So each time that it
    doesn't pay, twice as many waits are slept through.
    """

    def __init__(self) -> None:
        self._penalty = self._skips = 0

    def watch(self, poller: "select.poll") -> None:
        """Return once the poller has something ready, or after a moment."""
        if self._skips:
            self._skips -= 1
            return
        deadline = time.perf_counter() + AWAKE_SECONDS
        while time.perf_counter() < deadline:
            if poller.poll(0):
                self._penalty //= 2
                return
            os.sched_yield()  # the sender may need this very core
        self._skips, self._penalty = self._penalty, min(2 * self._penalty + 1, MOST_SKIPPED)
