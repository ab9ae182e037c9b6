"""`parallelEnv` alone beside Gymnasium's vector environments: python -m benchmarks.vector

All step the same environments with the same random actions, and return infos.
"""

import contextlib
import itertools
import time
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from benchmarks.common import print_header, print_row
from benchmarks.contenders import make_env
from ppo import parallelEnv

CASES = ("CartPole-v1", 8), ("CartPole-v1", 64), ("LunarLander-v3", 16), ("HalfCheetah-v5", 16)
ROUNDS, TURN_SECONDS = 15, 0.2


def rate(envs: Any, actions: list[Any]) -> float:
    began = time.perf_counter()
    for steps, batch in enumerate(itertools.cycle(actions), 1):
        envs.step(batch)
        if (seconds := time.perf_counter() - began) > TURN_SECONDS:
            return len(batch) * steps / seconds
    raise AssertionError


def compare(name: str, copies: int) -> np.ndarray:
    """(4, rounds): ours with and without workers, and then Gymnasium's."""
    factories = [partial(make_env, name)] * copies
    with contextlib.ExitStack() as stack:
        # In same-step mode, so that no reset counts as a step.
        theirs = [
            kind(factories, autoreset_mode=AutoresetMode.SAME_STEP)
            for kind in (AsyncVectorEnv, SyncVectorEnv)
        ]
        everyone = [parallelEnv(name, copies), parallelEnv(name, copies, workers=0), *theirs]
        for envs in everyone:
            stack.callback(envs.close)
            envs.reset(seed=0)
        actions = [theirs[0].action_space.sample() for _ in range(1000)]
        return np.transpose([[rate(envs, actions) for envs in everyone] for _ in range(ROUNDS)])


if __name__ == "__main__":
    against = "Against `AsyncVectorEnv`", "Against `SyncVectorEnv`", "The same with `workers=0`"
    print_header("Environment", "Copies", "Steps/s", *against)
    for case in CASES:
        ours, alone, apart, in_turn = compare(*case)
        ratios = ours / apart, ours / in_turn, alone / in_turn
        print_row(*case, f"{median(ours):,.0f}", *(f"{median(one):.2f}x" for one in ratios))
