"""Long-lived processes that take turns, so that a machine's drift falls on all of them alike."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from typing import Self

from benchmarks.common import ROOT, python

TURN_SECONDS = 1.0
PREFIX = "turn:"


class Clock:
    """In a contender. Call it after each update; it waits there between turns."""

    def __init__(self, steps_per_update: int) -> None:
        self.steps, self.began = steps_per_update, time.perf_counter()
        self.updates: int | None = None

    def __call__(self, *_: object) -> None:
        seconds = time.perf_counter() - self.began
        if self.updates is None:
            return self._report(seconds)
        self.updates += 1
        if seconds >= TURN_SECONDS:
            self._report(self.updates * self.steps / seconds)

    def _report(self, figure: float) -> None:
        print(f"\n{PREFIX}{figure}", flush=True)
        if not sys.stdin.readline():
            os.killpg(os.getpid(), signal.SIGKILL)
        self.updates, self.began = 0, time.perf_counter()


class Contender:
    """The driver's handle on one. It starts with empty caches, so that compiling can be timed."""

    def __init__(
        self, case: str, who: str, *options: str, module: str = "benchmarks.contenders"
    ) -> None:
        self.who, self.options = who, options
        self.rates: list[float] = []
        self._scratch = tempfile.TemporaryDirectory()
        caches = dict.fromkeys(["NUMBA_CACHE_DIR", "TMPDIR"], self._scratch.name)
        self.process = subprocess.Popen(
            python("-m", module, case, who, *options),
            cwd=ROOT,
            env=os.environ | caches,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.first_update = self._read()

    def take_turn(self) -> float:
        """Steps per second."""
        print(file=self.process.stdin, flush=True)
        self.rates.append(self._read())
        return self.rates[-1]

    def _read(self) -> float:
        for line in self.process.stdout:
            if line.startswith(PREFIX):
                return float(line.removeprefix(PREFIX))
        raise SystemExit(f"{self.who} {' '.join(self.options)} failed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.stdin.close()
        self.process.wait()
        self._scratch.cleanup()
