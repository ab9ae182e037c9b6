"""Sharing a machine: python -m benchmarks.footprint memory|overload

memory: the peak of all processes on case D, beside Stable-Baselines3 with SubprocVecEnv.
overload: workers against none, beside twice as many busy processes as there are cores.
"""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil

from benchmarks.common import print_header, print_row, python
from benchmarks.turns import Contender
from ppo.utils.machine import available_cores


def peak_megabytes(contender: Contender) -> float:
    """Proportional set sizes, which count a page that several processes share only once."""
    root, peak = psutil.Process(contender.process.pid), 0
    with ThreadPoolExecutor(1) as pool:
        turns = pool.submit(lambda: [contender.take_turn() for _ in range(3)])
        while not turns.done():
            family = root, *root.children(recursive=True)
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(0.1)
    return peak / 1e6


def memory() -> None:
    print_header("Trainer", "Peak MB")
    # The peer's default way to start its processes, and then its leanest.
    for setup in [("ours",), ("sb3", "forkserver", "1"), ("sb3", "fork", "1")]:
        with Contender("D", *setup) as contender:
            print_row(" ".join(setup[:2]), f"{peak_megabytes(contender):.0f}")


def overload() -> None:
    print_header("Case", "Steps/s with workers", "With none", "Ratio")
    for case in ("B", "D", "D-wide"):
        with contextlib.ExitStack() as stack:
            pair = [stack.enter_context(Contender(case, "ours", *more)) for more in ((), ("0",))]
            for _ in range(2 * available_cores()):
                # Linux may share the cores by session, and each contender has its own.
                busy = subprocess.Popen(python("-c", "while True: pass"), start_new_session=True)
                stack.enter_context(busy)
                stack.callback(busy.kill)
            turns = [[one.take_turn() for one in pair] for _ in range(5)]
        workers, none = map(median, zip(*turns, strict=True))
        print_row(case, f"{workers:,.0f}", f"{none:,.0f}", f"{workers / none:.2f}x")


if __name__ == "__main__":
    {"memory": memory, "overload": overload}[sys.argv[1]]()
