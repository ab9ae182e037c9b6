"""The cases, and how the benchmarks start a trainer."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Case(NamedTuple):
    env: str
    num_envs: int
    rollout_length: int
    minibatch_size: int
    epochs: int
    # Updates to time, so that each side runs for some seconds.
    updates: int
    peer_updates: int


CASES = {
    "A": Case("CartPole-v1", 1, 2048, 64, 10, 60, 3),
    "B": Case("CartPole-v1", 8, 128, 256, 4, 300, 30),
    "C": Case("CartPole-v1", 64, 128, 2048, 4, 50, 12),
    "D": Case("HalfCheetah-v5", 16, 128, 256, 10, 30, 6),
    "E": Case("Pendulum-v1", 4, 1024, 256, 2, 50, 6),
    "Pong": Case("ALE/Pong-v5", 8, 128, 256, 4, 2, 2),
}


def python(*words: object) -> list[str]:
    return [sys.executable, *map(str, words)]


def run_json(*words: object) -> Any:
    """Run Python in a new process, and read the JSON on its last line of output."""
    done = subprocess.run(python(*words), cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
