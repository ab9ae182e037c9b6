"""What a learned model gives: python -m benchmarks.world [TASK ... | offline]

Rewards are learned, and every score is the final policy's in the real environment.
Settings were chosen on seeds from 100 up.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.common import PLAIN_DEFAULTS, print_header, print_row, run_json
from ppo.utils.machine import available_cores

PLAIN = "--no-preset --config examples/plain.toml --num-envs 1 --rollout-length 500"
PLAIN += " --minibatch-size 64 --steps 10k"
TASKS = {
    "plan-Pendulum": "plan Pendulum-v1 --steps 3000 --eval-episodes 20",
    "plan-CartPole": "plan CartPole-v1 --steps 5000 --eval-episodes 10",
    "model-Pendulum": "train Pendulum-v1 --model-based --eval-episodes 100",
    "plain-Pendulum": f"train Pendulum-v1 {PLAIN} --eval-episodes 100",
    "model-InvertedPendulum": "train InvertedPendulum-v5 --model-based",
    "plain-InvertedPendulum": f"train InvertedPendulum-v5 {PLAIN}",
    "model-HalfCheetah": "train HalfCheetah-v5 --model-based",
    "plain-HalfCheetah": f"train HalfCheetah-v5 {PLAIN}",
}
PENALTY = 1


def ppo(*words: object) -> Any:
    # The result doesn't depend on the workers, so seeds run side by side without any.
    workers = () if words[0] == "evaluate" else ("--workers", 0)
    return run_json("-m", "ppo", *words, *workers, "--json")


def online(task: str, seed: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder:
        result = ppo(*TASKS[task].split(), "--seed", seed, "--out", folder)
    return {task: (result["eval_return"], result["seconds"])}


def offline(_: str, seed: int) -> dict[str, tuple[float, float]]:
    """A policy that is stopped early records 100 episodes, of 200 steps each."""
    with tempfile.TemporaryDirectory() as name:
        teacher, episodes = Path(name, "teacher"), Path(name, "episodes")
        scored = "--seed", seed, "--eval-episodes", 100, "--config", PLAIN_DEFAULTS
        made = ppo("train", "Pendulum-v1", "--pause-at", "24k", *scored, "--out", teacher)
        recording = "--episodes", 100, "--stochastic", "--seed", 1000 * seed, "--out", episodes
        results = {
            "offline: the recorded episodes": (ppo("record", teacher, *recording)["mean"], 0.0),
            "offline: their policy's likeliest actions": (made["eval_return"], 0.0),
        }
        for penalty in (0, PENALTY):
            flags = "--offline", episodes, "--penalty", penalty, "--out", Path(name, str(penalty))
            result = ppo("train", *flags, *scored)
            results[f"offline: --penalty {penalty}"] = result["eval_return"], result["seconds"]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*TASKS, "offline"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13, 14, 15])
    arguments = parser.parse_args()
    print_header("Task", "Mean", "Each seed", "Seconds a run")
    with ThreadPoolExecutor(available_cores()) as pool:
        pending = [
            pool.map(partial(offline if task == "offline" else online, task), arguments.seeds)
            for task in arguments.tasks
        ]
        for results in map(list, pending):
            for name in results[0]:
                scores, seconds = zip(*(result[name] for result in results), strict=True)
                each = ", ".join(f"{score:.0f}" for score in scores)
                print_row(name, f"{mean(scores):.0f}", each, f"{mean(seconds):.0f}")


if __name__ == "__main__":
    main()
