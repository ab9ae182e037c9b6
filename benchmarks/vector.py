"""`parallelEnv` alone beside Gymnasium's vector environments: python -m benchmarks.vector

All three step the same 16 environments with the same random actions, and return infos.
"""

import contextlib
import itertools
import time
from functools import partial
from statistics import median
from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from benchmarks.common import print_header, print_row
from benchmarks.contenders import make_env
from ppo import parallelEnv

COPIES, ROUNDS, TURN_SECONDS = 16, 9, 0.4


def rate(envs: Any, actions: list[Any]) -> float:
    began = time.perf_counter()
    for steps, batch in enumerate(itertools.cycle(actions), 1):
        envs.step(batch)
        if (seconds := time.perf_counter() - began) > TURN_SECONDS:
            return COPIES * steps / seconds
    raise AssertionError


def compare(name: str) -> list[float]:
    factories = [partial(make_env, name)] * COPIES
    with contextlib.ExitStack() as stack:
        # In same-step mode, so that no reset counts as a step.
        theirs = [
            kind(factories, autoreset_mode=AutoresetMode.SAME_STEP)
            for kind in (AsyncVectorEnv, SyncVectorEnv)
        ]
        everyone = [parallelEnv(name, COPIES), *theirs]
        for envs in everyone:
            stack.callback(envs.close)
            envs.reset(seed=0)
        actions = [theirs[0].action_space.sample() for _ in range(1000)]
        rounds = [[rate(envs, actions) for envs in everyone] for _ in range(ROUNDS)]
    return list(map(median, zip(*rounds, strict=True)))


if __name__ == "__main__":
    print_header("Environment", "Steps/s", "Against `AsyncVectorEnv`", "Against `SyncVectorEnv`")
    for name in ("CartPole-v1", "LunarLander-v3", "HalfCheetah-v5"):
        ours, *others = compare(name)
        print_row(name, f"{ours:,.0f}", *(f"{ours / other:.2f}x" for other in others))
