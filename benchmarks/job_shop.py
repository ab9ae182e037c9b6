"""The job shop of examples/ beside dispatching rules, by mean makespan on fresh instances.

python -m benchmarks.job_shop [--seeds 101 102]
"""

import argparse
import tempfile

import numpy as np

import ppo
from benchmarks.common import print_header, print_row
from examples.job_shop import CHANGE, MACHINES, TASK, ShortestJobFirst, makespan

SIZES = (5, 10), (20, 20)


class LeastWorkFirst(ShortestJobFirst):
    def rank(self, next_times: np.ndarray, work: np.ndarray) -> np.ndarray:
        return work


class MostWorkFirst(ShortestJobFirst):
    def rank(self, next_times: np.ndarray, work: np.ndarray) -> np.ndarray:
        return -work


class EarliestEnd:
    def predict(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        ends = obs["jobs"][:, MACHINES : 2 * MACHINES]
        return np.array(divmod(np.where(ends > 0, ends, np.inf).argmin(), MACHINES))


def report(name: str, policy: object) -> None:
    print_row(name, *(f"{makespan(policy, *sizes):.1f}" for sizes in SIZES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    seeds = parser.parse_args().seeds
    print_header("Policy", "5 to 10 jobs", "20 jobs")
    for rule in (ShortestJobFirst, LeastWorkFirst, MostWorkFirst, EarliestEnd):
        report(rule.__name__, rule())
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = ppo.train(**TASK | CHANGE, seed=seed, workers=0, quiet=True, out=folder)
        report(f"PPO, seed {seed}", run.policy)


if __name__ == "__main__":
    main()
