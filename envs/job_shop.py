"""A flexible job shop, whose observation varies in size, for examples/job_shop.py."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MACHINES, OPERATIONS, LONGEST = 3, 3, 9
Observation = dict[str, np.ndarray]


class JobShop(gym.Env):
    """Schedule `fewest` to `most` jobs, so that the last one ends soon.

    A job is a series of operations. Each can run on some of the machines, and takes its own time on
    each. An action is an unfinished job, by its index in the observation, and then a machine that
    can do its next operation. That begins once both are free. The return is minus the makespan.

    A row of `jobs` has, for each machine, the time that the operation takes there (0 if it can't),
    and for each the time at which it would end; then the job's remaining work and operations.
    `machines` has when each is free. All times count from when the first one is.
    """

    def __init__(self, fewest: int = 5, most: int = 10, capacity: int = 20) -> None:
        self.sizes = fewest, most + 1
        job = spaces.Box(0, np.inf, (2 * MACHINES + 2,), np.float32)
        machines = spaces.Box(0, np.inf, (MACHINES,), np.float32)
        self.observation_space = spaces.Dict(
            jobs=spaces.Sequence(job, stack=True), machines=machines
        )
        self.choices = [max(capacity, most), MACHINES]
        self.action_space = spaces.MultiDiscrete(self.choices)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        shape = rng.integers(*self.sizes), OPERATIONS, MACHINES
        draws = rng.random(shape)
        can_run = (draws < 0.5) | (draws == draws.min(axis=2, keepdims=True))
        self.times = rng.integers(1, LONGEST + 1, shape) * can_run
        least = np.where(can_run, self.times, LONGEST).min(axis=2)
        self.work = least[:, ::-1].cumsum(axis=1)[:, ::-1]  # from each operation on
        self.done, self.ready = np.zeros((2, shape[0]), int)  # each job's operations, and its time
        self.free = np.zeros(MACHINES, int)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not self.action_masks()[tuple(action)]:
            raise ValueError(f"machine {action[1]} can't do the next operation of job {action[0]}")
        job, machine, before = self.waiting[action[0]], action[1], self.free.max()
        end = max(self.ready[job], self.free[machine]) + self.times[job, self.done[job], machine]
        self.ready[job] = self.free[machine] = end
        self.done[job] += 1
        return self._observe(), float(before - self.free.max()), not len(self.waiting), False, {}

    def action_masks(self) -> np.ndarray:
        """(jobs, machines): the pairs that are allowed."""
        mask = np.zeros(self.choices, bool)
        mask[: len(self.waiting)] = self.times[self.waiting, self.done[self.waiting]] > 0
        return mask

    def _observe(self) -> Observation:
        self.waiting = jobs = np.flatnonzero(self.done < OPERATIONS)
        done, now = self.done[jobs], self.free.min()
        times = self.times[jobs, done]
        ends = (np.maximum(self.ready[jobs, None], self.free) - now + times) * (times > 0)
        rows = np.column_stack([times, ends, self.work[jobs, done], OPERATIONS - done])
        return {"jobs": rows.astype(np.float32), "machines": (self.free - now).astype(np.float32)}
