"""What the guards cost on case B: python -m benchmarks.guards

One run takes turns of a few updates with its guards and without them: the checks of types, shapes
and values, the workers' status, the records for replay, the probe for divergence, and all saving.
Turns this short keep the machine's drift out of the ratio.
"""

import tempfile
import time
from contextlib import ExitStack
from statistics import median, quantiles
from typing import Any
from unittest.mock import patch

import gymnasium as gym

import ppo
from benchmarks.common import CASES
from ppo.runs import checkpointer
from ppo.vector.buffer import Ending, StepBuffer
from ppo.vector.group import EnvGroup

TURNS, UPDATES_IN_TURN, RUNS = 100, 4, 4
GUARDED = EnvGroup.step, EnvGroup.check
PARENTS_GUARDS = (
    "runs.checkpointer.Checkpointer.on_report",
    "runs.best.Best.on_update",
    "accel.numba.engine.CompiledEngine.is_healthy",
)


def bare_step(self: EnvGroup, actions: Any, buffer: StepBuffer, t: int, *_: object) -> None:
    each = self.env_info.actions.to_list(actions)
    for i, copy in enumerate(self.copies):
        obs, buffer.rewards[t, i], terminated, truncated = copy.env.step(each[i])[:4]
        if terminated or truncated:
            buffer.terminated[t, i], buffer.truncated[t, i] = terminated, truncated
            buffer.events.endings.append(Ending(t, i, [obs], {}))
            obs = copy.env.reset()[0]
        buffer.obs[0][t + 1, i] = obs


def set_worker_guards(on: bool) -> None:
    EnvGroup.step, EnvGroup.check = GUARDED if on else (bare_step, lambda *_: None)


def make_env() -> gym.Env:
    env = gym.make(CASES["B"].env, disable_env_checker=True)
    env.unwrapped.set_guards = set_worker_guards
    return env


def one_run(seed: int) -> list[float]:
    """The seconds of each turn. The even ones have their guards."""
    case, turns, cuts, began = CASES["B"], [], ExitStack(), []

    def switch(run: ppo.Run) -> None:
        if len(run.metrics) % UPDATES_IN_TURN:
            return
        turns.extend(time.perf_counter() - moment for moment in began)
        guarded = len(turns) % 2 == 0
        run.envs.call("set_guards", guarded)
        cuts.close()
        if not guarded:
            for name in PARENTS_GUARDS:
                cuts.enter_context(patch(f"ppo.{name}", lambda *_: True))
            keep = (
                "ppo.vector.replay.episode_state.EpisodeState._history",
                lambda self, buffer, i, _: self.histories[i],
            )
            cuts.enter_context(patch(*keep))
        began[:] = [time.perf_counter()]

    steps = (TURNS + 1) * UPDATES_IN_TURN * case.num_envs * case.rollout_length
    shape = {name: getattr(case, name) for name in case._fields[1:5]}
    with tempfile.TemporaryDirectory() as folder, cuts:
        fixed = {"separate_critic": True, "lr": 3e-4, "eval_episodes": 0, "quiet": True}
        env = "benchmarks.guards:make_env"
        ppo.train(env, steps=steps, seed=seed, out=folder, callback=switch, **shape, **fixed)
    return turns


if __name__ == "__main__":
    # Writing goes by the clock, and all of it falls in the guarded half of the time. Doubled
    # intervals give those turns as many writes a second as an ordinary run has.
    checkpointer.SAVE_SECONDS *= 2
    checkpointer.SAVE_SHARE /= 2
    checkpointer.ROW_SECONDS *= 2
    turns = [seconds for seed in range(RUNS) for seconds in one_run(seed)]
    costs = [1 - bare / guarded for guarded, bare in zip(turns[::2], turns[1::2], strict=True)]
    low, _, high = quantiles(costs)
    print(f"The guards cost {1 - sum(turns[1::2]) / sum(turns[::2]):.1%} of the speed in all.")
    print(f"By pairs of turns: median {median(costs):.1%}, quartiles {low:.1%} and {high:.1%}.")
