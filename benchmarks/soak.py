"""Kill a run at random moments, resume it each time, and compare it with an unbroken one.

python -m benchmarks.soak [--env ID] [--steps N] [--kills 50]
"""

import argparse
import csv
import random
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import ROOT, python
from ppo.runs.checkpointer import SAVE_SECONDS
from ppo.storage.archive import read_archive


def start(*flags: object) -> subprocess.Popen[bytes]:
    words = python(ROOT / "train.py", *flags, "--quiet", "--eval-episodes", 0)
    return subprocess.Popen(words, stderr=subprocess.DEVNULL)


def wait_for_change(path: Path, process: subprocess.Popen[bytes]) -> None:
    def stamp() -> int:
        return path.stat().st_mtime_ns if path.exists() else 0

    before = stamp()
    while stamp() == before and process.poll() is None:
        time.sleep(0.001)


def kill_at_random(process: subprocess.Popen[bytes], folder: Path, rng: random.Random) -> str:
    """Kill in start-up, in training or while a save is being written. Returns which it was."""
    phase = rng.choices(["start-up", "training", "saving"], [2, 2, 1])[0]
    if phase != "start-up" or not (folder / "config.toml").exists():
        wait_for_change(folder / "metrics.csv", process)
    if phase == "saving":
        while not any(folder.glob(".*.safetensors.*")) and process.poll() is None:
            time.sleep(0.0002)
        time.sleep(rng.uniform(0, 0.005))
    else:
        time.sleep(rng.uniform(0, 1.5 * SAVE_SECONDS))
    if process.poll() is not None:
        raise SystemExit(f"The run ended with status {process.returncode}: give it more --steps.")
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    deadline = time.monotonic() + 3
    while any(map(is_alive, workers)):
        if time.monotonic() > deadline:
            raise SystemExit("A worker outlived the run.")
        time.sleep(0.01)
    return phase


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def outcome(folder: Path) -> list[object]:
    with (folder / "metrics.csv").open() as file:
        rows = [{k: v for k, v in r.items() if "seconds" not in k} for r in csv.DictReader(file)]
    files = [
        read_archive(folder / f"{name}.safetensors", "checkpoint") for name in ("last", "best")
    ]
    return [rows, *({k: v.tobytes() for k, v in file["weights"].items()} for file in files)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", default="3M")
    parser.add_argument("--kills", type=int, default=50)
    arguments = parser.parse_args()
    flags = "--env", arguments.env, "--steps", arguments.steps, "--seed", 0
    rng, phases, saves = random.Random(0), [], set()
    with tempfile.TemporaryDirectory() as root:
        broken, whole = Path(root, "broken"), Path(root, "whole")
        process = start(*flags, "--out", broken)
        for _ in range(arguments.kills):
            phases.append(kill_at_random(process, broken, rng))
            if (last := broken / "last.safetensors").exists():
                saves.add(read_archive(last, "checkpoint")["trained_steps"])
            process = start("--resume", broken, "--workers", rng.randrange(3))
        if process.wait() or start(*flags, "--out", whole).wait():
            raise SystemExit("A run failed.")
        same = outcome(broken) == outcome(whole)
    counts = {phase: phases.count(phase) for phase in sorted(set(phases))}
    print(f"{arguments.env}: kills {counts}; resumed from {len(saves)} different checkpoints")
    print("identical to the unbroken run" if same else "DIFFERENT from the unbroken run")
    raise SystemExit(not same)


if __name__ == "__main__":
    main()
