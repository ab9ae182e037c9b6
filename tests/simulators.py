"""An environment that leaves a trace of each thing that must happen when it is shut down."""

import atexit
import ctypes
import gzip
import multiprocessing
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import toys

LEFT_OPEN = []


class Simulator(toys.Match):
    """Its files are in the working directory. `how` is what its steps do."""

    def __init__(self, how="step", closing=0, helpers=False):
        self.how, self.closing = how, closing
        self.name = f"{os.getpid()}-{os.urandom(4).hex()}"
        self.mark("built")
        atexit.register(self.mark, "atexit")
        for opener, suffix in ((open, "log"), (gzip.open, "gz")):
            LEFT_OPEN.append(opener(f"{self.name}.{suffix}", "wt"))
            LEFT_OPEN[-1].write("written")
        if helpers:
            forking = multiprocessing.get_context("fork")
            forking.Process(target=time.sleep, args=(600,), daemon=True).start()
            threading.Thread(target=lambda: time.sleep(600)).start()
            ThreadPoolExecutor().submit(time.sleep, 600)
            stubborn = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
            Path(f"{stubborn.pid}-helper.built").touch()

    def mark(self, what):
        Path(f"{self.name}.{what}").touch()

    def step(self, action):
        self.mark("stepped")
        match self.how:
            case "hang":
                time.sleep(600)
            case "hang in C":  # with the GIL held, and deaf to signals
                mutex = ctypes.create_string_buffer(64)
                ctypes.PyDLL(None).pthread_mutex_init(mutex, None)
                for _ in range(2):
                    ctypes.PyDLL(None).pthread_mutex_lock(mutex)
            case "segfault":
                ctypes.string_at(0)
            case "input":
                input()
            case "breakpoint":
                breakpoint()
            case "pdb":
                import pdb

                pdb.set_trace()
        time.sleep(0.01)
        return super().step(action)

    def close(self):
        self.mark("closing")
        time.sleep(self.closing)
        self.mark("closed")


class Logging(toys.Match):
    def __init__(self, holder):
        self.files = {"log": open(f"{holder}.txt", "w")}  # noqa: SIM115
        if holder == "cycle":
            self.me = self
        if holder == "thread":
            threading.Thread(target=lambda: time.sleep(60) or self, daemon=True).start()

    def step(self, action):
        self.files["log"].write("stepped")
        return super().step(action)


def count(what):
    return len(list(Path().glob(f"*.{what}")))


def pids():
    return {int(path.name.partition("-")[0]) for path in Path().glob("*.built")}


def shut_down():
    """How many copies were closed, ran their `atexit`, and had their files written out."""
    names = [path.stem for path in Path().glob("*.closed")]
    return sum(
        Path(f"{name}.atexit").exists()
        and Path(f"{name}.log").read_bytes() == b"written"
        and gzip.decompress(Path(f"{name}.gz").read_bytes()) == b"written"
        for name in names
    )
