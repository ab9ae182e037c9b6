"""Time one trainer on one case: python -m benchmarks.contenders CASE ours|dummy|subproc [THREADS]

Both are timed by the wall clock from the end of their first update to the end of their last, with
the same networks and settings. Ours saves and logs as usual; the peer does neither.
"""

import sys
import tempfile
import time
from functools import partial
from typing import Any

from benchmarks.common import CASES, Case

SHARED = {"gamma": 0.99, "gae_lambda": 0.95, "max_grad_norm": 0.5}


def rate(case: Case, marks: list[float]) -> float:
    return (len(marks) - 1) * case.num_envs * case.rollout_length / (marks[-1] - marks[0])


def time_ours(case: Case) -> float:
    import ppo

    marks: list[float] = []
    # The peer shares its convolutions between actor and critic, and nothing else.
    network = {"hidden": []} if case.env.startswith("ALE/") else {"separate_critic": True}
    with tempfile.TemporaryDirectory() as folder:
        ppo.train(
            case.env,
            steps=(case.updates + 1) * case.num_envs * case.rollout_length,
            num_envs=case.num_envs,
            rollout_length=case.rollout_length,
            minibatch_size=case.minibatch_size,
            epochs=case.epochs,
            lr=3e-4,
            lr_schedule="constant",
            noise_correlation=0,
            callback=lambda run: marks.append(time.perf_counter()),
            **{"no_preset": True, "seed": 0, "eval_episodes": 0, "quiet": True, "out": folder},
            **network,
            **SHARED,
        )
    return rate(case, marks)


def make_env(name: str) -> Any:
    """The very environment that ours steps, with the same preprocessing and no checker."""
    from ppo.vector.recipe import Recipe

    return Recipe(name).build()


def time_peer(case: Case, vector: str, threads: int) -> float:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    marks: list[float] = []

    class Timed(PPO):
        def train(self) -> None:
            super().train()
            marks.append(time.perf_counter())

    factories = [partial(make_env, case.env)] * case.num_envs
    envs = DummyVecEnv(factories) if vector == "dummy" else SubprocVecEnv(factories, "fork")
    torch.set_num_threads(threads)
    Timed(
        "CnnPolicy" if case.env.startswith("ALE/") else "MlpPolicy",
        envs,
        n_steps=case.rollout_length,
        batch_size=case.minibatch_size,
        n_epochs=case.epochs,
        learning_rate=3e-4,
        seed=0,
        device="cpu",
        **SHARED,
    ).learn((case.peer_updates + 1) * case.num_envs * case.rollout_length)
    envs.close()
    return rate(case, marks)


if __name__ == "__main__":
    name, who, *threads = sys.argv[1:]
    print(time_ours(CASES[name]) if who == "ours" else time_peer(CASES[name], who, int(*threads)))
