"""The CUDA tests and the speeds on a GPU, within ten minutes: python -m benchmarks.gpu [PART ...]

A peer that isn't installed, or a part that runs out of its time, is named and leaves its rows out.
With --device cpu, the same code runs where there is no GPU.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median
from typing import Any

import ppo
from benchmarks.common import ROOT, print_header, print_row, python, ratio_cells
from benchmarks.turns import Contender
from ppo.utils.machine import available_cores

SECONDS = {"tests": 140, "H": 90, "Pong-64": 130, "Pong": 240}
PEERS = {"H": {"rsl_rl": "rsl_rl", "rejax": "rejax"}, "Pong-64": {"sb3": "sb3_contrib"}}
CONTENDERS = "benchmarks.gpu_contenders"
ROUNDS, GOAL, GAMES = 10, 18, 100
# Until then few games have ended, and a reset holds up all the copies.
WARM_STEPS = 64 * 1200


def speeds(name: str, device: str) -> None:
    """All stay alive and take turns, as in `benchmarks.speed`."""
    names = ["ours", *filter(lambda who: is_installed(PEERS[name][who]), PEERS[name])]
    names += ["alone"] if name == "Pong-64" else []
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(who: str) -> Contender:
            return stack.enter_context(Contender(name, who, device, module=CONTENDERS))

        started = list(pool.map(start, names))
        list(pool.map(warm_up, started))
        turns = [[one.take_turn() for one in started] for _ in range(ROUNDS)]
    print_header("Case", "Trainer", "Steps/s", "Ours / it", "By round")
    for who, rates in zip(names, zip(*turns, strict=True), strict=True):
        ratios = [turn[0] / rate for turn, rate in zip(turns, rates, strict=True)]
        compared = ratio_cells(ratios)
        print_row(name, who, f"{median(rates):,.0f}", *compared)


def warm_up(one: Contender) -> None:
    steps = 0.0
    while steps < WARM_STEPS:
        began = time.perf_counter()
        steps += one.take_turn() * (time.perf_counter() - began)


def is_installed(module: str) -> bool:
    if not (found := importlib.util.find_spec(module)):
        print(f"{module} is not installed, so its row is left out.", flush=True)
    return bool(found)


def pong(device: str, seconds: float) -> None:
    """The Atari preset, timed from the call to a mean of 18 over 100 training games."""
    began, scores = time.perf_counter(), []

    class Goal(ppo.Callback):
        def on_rollout(self, run: Any, rollout: Any) -> None:
            scores.extend(rollout.episode_returns)
            is_late = time.perf_counter() - began > 0.9 * seconds
            if is_late or (len(scores) >= GAMES and mean(scores[-GAMES:]) >= GOAL):
                run.stop()

    with tempfile.TemporaryDirectory() as folder:
        run = ppo.train(
            "ALE/Pong-v5",
            env_kwargs={"repeat_action_probability": 0},  # as for the published time
            **{"device": device, "backend": "native", "seed": 1},
            **{"eval_episodes": 0, "quiet": True, "out": folder, "callback": Goal()},
        )
    score = f"{mean(scores[-GAMES:]):.1f}" if scores else ""
    print_header("Case", "Steps", "Seconds", f"Mean of the last {GAMES} games")
    print_row("Pong", f"{run.steps:,}", f"{time.perf_counter() - began:.0f}", score)


def measure(part: str, device: str, seconds: float) -> None:
    if part == "tests":
        spread = "--numprocesses=auto", "--maxprocesses=12", "--dist=worksteal"
        sys.exit(subprocess.call(python("-m", "pytest", "-q", "-m", "cuda", *spread), cwd=ROOT))
    elif part == "Pong":
        pong(device, seconds)
    else:
        speeds(part, device)


def run_part(part: str, device: str, seconds: float) -> bool:
    command = python("-m", "benchmarks.gpu", part, "--device", device, "--inside", seconds)
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"{part} did not end within {seconds:.0f} s.", flush=True)
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(SECONDS), help=", ".join(SECONDS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--patience", type=float, default=1, help="a factor on the time limits")
    parser.add_argument("--inside", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    parts, device = arguments.parts, arguments.device
    if unknown := [part for part in parts if part not in SECONDS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(SECONDS)}")
    if arguments.inside:
        return measure(*parts, device, arguments.inside)
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", end=", ")
    print(f"{available_cores()} cores, torch {torch.__version__}", flush=True)
    ended = [run_part(part, device, arguments.patience * SECONDS[part]) for part in parts]
    sys.exit(not all(ended))


if __name__ == "__main__":
    main()
