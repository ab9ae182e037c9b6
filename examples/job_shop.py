"""Schedule a job shop: choose one of the waiting jobs, and then a machine that can take it.

The jobs are a Sequence, and the mask is over pairs of a job and a machine. `choose_from` tells the
stock network that the first choice is an index into the jobs. It learns from 5 to 10 of them, and
is then compared with a dispatching rule, also on 20.
"""

from pathlib import Path
from typing import Any

import numpy as np

import ppo

MACHINES = 3


class ShortestJobFirst:
    """The job whose next operation is shortest, on the machine where that would end first."""

    def predict(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        times, ends = obs["jobs"][:, :MACHINES], obs["jobs"][:, MACHINES : 2 * MACHINES]
        times, ends = (np.where(times > 0, values, np.inf) for values in (times, ends))
        job = self.rank(times.min(axis=1), work=obs["jobs"][:, -2]).argmin()
        return np.array([job, ends[job].argmin()])

    def rank(self, next_times: np.ndarray, work: np.ndarray) -> np.ndarray:
        return next_times


TASK: dict[str, Any] = {
    "env": f"{Path(__file__).resolve().parents[1]}/envs/job_shop.py:JobShop",
    "steps": 102_400,
    "num_envs": 32,
    "rollout_length": 64,
    "minibatch_size": 256,
    "epochs": 4,
    "lr": 2e-3,
    "gamma": 1.0,
    "max_elements": 20,
}
CHANGE: dict[str, Any] = {"choose_from": "jobs"}


def makespan(policy: object, fewest: int, most: int, episodes: int = 200) -> float:
    """The mean over instances that no run has seen, and that are the same for every policy."""
    sizes = {"fewest": fewest, "most": most}
    return -ppo.evaluate(policy, TASK["env"], episodes, seed=10**6, env_kwargs=sizes).mean


if __name__ == "__main__":
    trained = ppo.train(**TASK, **CHANGE).policy
    for sizes in [(5, 10), (20, 20)]:
        ours, rule = makespan(trained, *sizes), makespan(ShortestJobFirst(), *sizes)
        print(f"{sizes[0]} to {sizes[1]} jobs: makespan {ours:.1f}, and {rule:.1f} by the rule")
