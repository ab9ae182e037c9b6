"""What the guards cost on case B: python -m benchmarks.guards

It takes turns between the trainer as it is and one with its guards cut out: the checks of types,
shapes and values, the workers' status, the records for replay, the probe for divergence, and all
saving. Short turns in one process keep the machine's drift out of the ratio.
"""

from contextlib import ExitStack
from statistics import median, quantiles
from typing import Any
from unittest.mock import patch

import gymnasium as gym

from benchmarks.common import CASES
from benchmarks.contenders import time_ours
from ppo.vector.group import EnvGroup
from ppo.vector.tape import Ending, Tape

ROUNDS = 11


def bare_step(self: EnvGroup, actions: Any, tape: Tape, t: int, infos: bool) -> None:
    each = self.description.actions.to_list(actions)
    for i, copy in enumerate(self.copies):
        obs, tape.rewards[t, i], terminated, truncated, _ = copy.env.step(each[i])
        if terminated or truncated:
            tape.terminated[t, i], tape.truncated[t, i] = terminated, truncated
            tape.events.endings.append(Ending(t, i, [obs], {}))
            obs, _ = copy.env.reset()
        tape.obs[0][t + 1, i] = obs


def unguarded_env() -> gym.Env:
    """Called in each worker, where it cuts that worker's guards out."""
    EnvGroup.step, EnvGroup.check = bare_step, lambda *_: None
    return guarded_env()


def guarded_env() -> gym.Env:
    return gym.make(CASES["B"].env, disable_env_checker=True)


def time_unguarded() -> float:
    with ExitStack() as stack:
        for name in (
            "runs.keeper.Keeper.note_update",
            "runs.keeper.Keeper.keep_up",
            "engines.compiled.CompiledEngine.is_healthy",
            "rollout.check_fit",
            "rollout.check_rollout_fits",
        ):
            stack.enter_context(patch(f"ppo.{name}", lambda *_: True))
        stack.enter_context(patch("ppo.vector.carry.Carry._history", lambda *_: None))
        return time_ours(CASES["B"], "benchmarks.guards:unguarded_env")


if __name__ == "__main__":
    costs = [
        1 - time_ours(CASES["B"], "benchmarks.guards:guarded_env") / time_unguarded()
        for _ in range(ROUNDS)
    ]
    low, _, high = quantiles(costs)
    print(f"The guards cost {median(costs):.1%} of the speed (quartiles {low:.1%} and {high:.1%}).")
