"""The cases, and how the benchmarks start a trainer."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ppo.utils.files import write_atomically

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
PLAIN_DEFAULTS = str(ROOT / "examples/plain.toml")
OWN_POLICY, UNEVEN = "benchmarks.own_policy:OwnPolicy", "benchmarks.uneven:Uneven"


class Case(NamedTuple):
    env: str
    num_envs: int
    rollout_length: int
    minibatch_size: int
    epochs: int
    hidden: tuple[int, ...] = 64, 64
    backend: str = "subprocess"
    policy: str | None = None
    recurrent: bool = False
    bfloat16: bool = False  # ours alone
    device: str = "cpu"

    @property
    def rollout_size(self) -> int:
        return self.num_envs * self.rollout_length


CASES = {
    "A": Case("CartPole-v1", 1, 2048, 64, 10),
    "B": Case("CartPole-v1", 8, 128, 256, 4),
    "C": Case("CartPole-v1", 64, 128, 2048, 4),
    "C-native": Case("CartPole-v1", 64, 128, 2048, 4, backend="native"),
    "D": Case("HalfCheetah-v5", 16, 128, 256, 10),
    "D-wide": Case("HalfCheetah-v5", 16, 128, 256, 10, hidden=(256, 256)),
    "E": Case("Pendulum-v1", 4, 1024, 256, 2),
    "F": Case("HalfCheetah-v5", 8, 256, 128, 10, policy=OWN_POLICY),
    "G": Case("CartPole-v1", 8, 128, 256, 4, recurrent=True),
    "U": Case(UNEVEN, 16, 128, 256, 4, policy=OWN_POLICY),
    "Pong": Case("ALE/Pong-v5", 8, 128, 256, 4, hidden=()),
    "Pong-bf16": Case("ALE/Pong-v5", 8, 128, 256, 4, hidden=(), bfloat16=True),
}


def python(*words: object) -> list[str]:
    return [sys.executable, *map(str, words)]


def run_json(*words: object) -> Any:
    """Run Python in a new process, and read the JSON on its last line of output."""
    done = subprocess.run(python(*words), cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def run_timed(*words: object) -> tuple[Any, float]:
    """The JSON that Python prints in a new process, and the processor time that it took."""
    with subprocess.Popen(python(*words), cwd=ROOT, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{words} failed")
    return json.loads(output), usage.ru_utime + usage.ru_stime


def load_kept(name: str) -> Any:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else []


def keep(name: str, results: list[Any]) -> None:
    """One result a line, so that a new measurement makes a small change."""
    lines = ",\n".join(map(json.dumps, results))
    RESULTS.mkdir(exist_ok=True)
    write_atomically(RESULTS / f"{name}.json", f"[\n{lines}\n]\n".encode())


def ratio_cells(ratios: list[float]) -> tuple[str, str]:
    """The median of the rounds, and their range."""
    return f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
