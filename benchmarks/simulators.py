"""Simulators on tensors beside rsl_rl, on a CPU: python -m benchmarks.simulators {H,mjlab}

H compares steps per second. mjlab compares the time to train its cart-pole, and the return on fresh
episodes. Each run has a process of its own, and the two take turns. Needs mjlab, which has rsl_rl.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

import ppo
from benchmarks.common import PLAIN_DEFAULTS, print_header, print_row, ratio_cells, run_json
from envs import from_mjlab
from envs.cartpoles import CartPoles
from ppo.utils.machine import available_cores

COPIES, LENGTH, MINIBATCH, EPOCHS = 4096, 32, 32_768, 4
GAMMA, GAE_LAMBDA, LR, MAX_GRAD_NORM = 0.99, 0.95, 3e-4, 0.5
WARM_UPDATES, TIMED_UPDATES = 2, 6
TASK = "Mjlab-Cartpole-Balance"
EPISODES, SCORING_SEED = 16, 12_345
STAGE = 10  # updates between two of rsl_rl's scores


class Stage(NamedTuple):
    steps: int
    seconds: np.ndarray  # on the clock, and of the processor
    act: Callable[[Tensor], Tensor]


class Pushed(CartPoles):
    """With any force between the usual two, since rsl_rl has no discrete actions."""

    single_action_space = spaces.Box(-1, 1, (1,), np.float32)

    def step(self, actions: Tensor) -> tuple[Any, ...]:
        return super().step((actions[:, 0].clamp(-1, 1) + 1) / 2)


class PushedForRslRl:
    num_envs, num_actions, cfg = COPIES, 1, None

    def __init__(self, device: str) -> None:
        self.simulator, self.device = Pushed(COPIES, device), device
        self.simulator.reset(seed=0)

    def get_observations(self) -> Any:
        from tensordict import TensorDict

        return TensorDict({"policy": self.simulator.state.clone()}, [COPIES])

    def step(self, actions: Tensor) -> tuple[Any, ...]:
        _, rewards, terminated, truncated, _ = self.simulator.step(actions)
        return self.get_observations(), rewards, terminated | truncated, {"time_outs": truncated}


def train_ours(device: str, engine: str, steps: int, callback: Callable[..., None]) -> None:
    ppo.train(
        Pushed(COPIES, device),
        **{"rollout_length": LENGTH, "minibatch_size": MINIBATCH, "epochs": EPOCHS},
        **{"gamma": GAMMA, "gae_lambda": GAE_LAMBDA, "lr": LR, "max_grad_norm": MAX_GRAD_NORM},
        **{"separate_critic": True, "lr_schedule": "constant", "initial_std": 1, "engine": engine},
        **{"eval_episodes": 0, "seed": 0, "quiet": True, "out": tempfile.mkdtemp()},
        config=PLAIN_DEFAULTS,
        steps=steps,
        callback=callback,
    )


def ours_on_h(engine: str) -> float:
    marks, steps = [], (WARM_UPDATES + TIMED_UPDATES) * COPIES * LENGTH
    train_ours("cpu", engine, steps, lambda run: marks.append(time.perf_counter()))
    return TIMED_UPDATES * COPIES * LENGTH / (marks[-1] - marks[WARM_UPDATES - 1])


def rsl_rl_runner(device: str) -> Any:
    from rsl_rl.runners import OnPolicyRunner

    network = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "tanh"}
    network |= {"obs_normalization": True}
    noise = {"class_name": "GaussianDistribution", "init_std": 1.0, "std_type": "log"}
    algorithm = {"class_name": "PPO", "rnd_cfg": None, "symmetry_cfg": None, "schedule": "fixed"}
    algorithm |= {"num_learning_epochs": EPOCHS, "num_mini_batches": COPIES * LENGTH // MINIBATCH}
    algorithm |= {"gamma": GAMMA, "lam": GAE_LAMBDA, "learning_rate": LR, "entropy_coef": 0}
    algorithm |= {"max_grad_norm": MAX_GRAD_NORM, "use_clipped_value_loss": False}
    settings = {"actor": network | {"distribution_cfg": noise}, "critic": dict(network)}
    settings |= {"algorithm": algorithm | {"value_loss_coef": 0.5}, "num_steps_per_env": LENGTH}
    settings |= {"obs_groups": {"actor": ["policy"], "critic": ["policy"]}}
    return OnPolicyRunner(PushedForRslRl(device), settings, device=device)


def rsl_rl_on_h(threads: str) -> float:
    torch.set_num_threads(int(threads))
    runner = rsl_rl_runner("cpu")
    runner.learn(WARM_UPDATES)
    began = time.perf_counter()
    runner.learn(TIMED_UPDATES)
    return TIMED_UPDATES * COPIES * LENGTH / (time.perf_counter() - began)


def ours_on_mjlab(copies: str, seed: str, updates: str) -> list[dict[str, float]]:
    """At the defaults. Its learning rate falls to zero, so only the final policy counts."""
    simulator, began = _warm_mjlab(int(copies), int(seed)), _clocks()
    run = ppo.train(
        simulator,
        **{"steps": int(updates) * LENGTH * int(copies), "seed": seed, "critic_only": ["critic"]},
        **{"eval_episodes": 0, "quiet": True, "out": tempfile.mkdtemp()},
    )

    def act(obs: Tensor) -> Tensor:
        return torch.from_numpy(run.policy.predict({"actor": obs.numpy()}))

    return _scored([Stage(run.steps, _clocks() - began, act)])


def rsl_rl_on_mjlab(copies: str, seed: str, updates: str) -> list[dict[str, float]]:
    """As mjlab's own command trains it, but with no logs or files. Its rate follows the KL, so
    the policy at each stage is that of a shorter run.
    """
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_rl_cfg

    simulator, settings = _warm_mjlab(int(copies), int(seed)), load_rl_cfg(TASK)
    began, stages = _clocks(), []
    wrapped = RslRlVecEnvWrapper(simulator, settings.clip_actions)
    runner = MjlabOnPolicyRunner(wrapped, asdict(settings))
    for done in range(STAGE, int(updates) + 1, STAGE):
        runner.learn(STAGE, init_at_random_ep_len=not stages)
        steps = done * settings.num_steps_per_env * int(copies)
        stages.append(Stage(steps, _clocks() - began, runner.alg.get_policy().as_jit()))
    return _scored(stages)


def _warm_mjlab(copies: int, seed: int) -> Any:
    """Its first step loads Warp's kernels, which neither trainer is timed for."""
    torch.set_num_threads(1)  # as Warp has, so that processor time is a fair measure
    simulator = from_mjlab.make(copies, TASK, seed=seed)
    simulator.reset()
    simulator.step(torch.zeros(copies, 1))
    return simulator


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


@torch.no_grad()
def _scored(stages: list[Stage]) -> list[dict[str, float]]:
    """One loop scores both trainers, each stage in copies of its own. No episode ends early."""
    simulator = from_mjlab.make(EPISODES * len(stages), TASK, seed=SCORING_SEED)
    obs, earned = simulator.reset()[0], torch.zeros(len(stages))
    for _ in range(simulator.max_episode_length):
        pairs = zip(stages, obs["actor"].split(EPISODES), strict=True)
        obs, rewards, *_ = simulator.step(torch.cat([stage.act(rows) for stage, rows in pairs]))
        earned += rewards.view(-1, EPISODES).mean(1)
    return [
        {"steps": stage.steps, "seconds": stage.seconds.tolist(), "return": mean}
        for stage, mean in zip(stages, earned.tolist(), strict=True)
    ]


RUNS = {f.__name__: f for f in (ours_on_h, rsl_rl_on_h, ours_on_mjlab, rsl_rl_on_mjlab)}


def in_own_process(name: str, *words: object) -> Any:
    return run_json("-m", "benchmarks.simulators", "--run", name, *words)


def compare_speeds(rounds: int) -> None:
    cores = available_cores()
    setups = [("ours_on_h", "auto"), ("ours_on_h", "torch"), ("rsl_rl_on_h", cores)]
    turns = [[in_own_process(*setup) for setup in setups] for _ in range(rounds)]
    print_header("Trainer", "Set-up", "Steps/s", "Ours / it", "By round")
    for (name, *words), rates in zip(setups, zip(*turns, strict=True), strict=True):
        ratios = [turn[0] / rate for turn, rate in zip(turns, rates, strict=True)]
        compared = ratio_cells(ratios)
        print_row(name, " ".join(map(str, words)), f"{median(rates):,.0f}", *compared)


def compare_learning(copies: int, seeds: list[int], updates: list[int]) -> None:
    print_header("Trainer", "Seed", "Steps", "Seconds", "Of the processor", "Return")
    for seed in seeds:
        for name, total in zip(("ours_on_mjlab", "rsl_rl_on_mjlab"), updates, strict=True):
            for result in in_own_process(name, copies, seed, total):
                times = (f"{seconds:.0f}" for seconds in result["seconds"])
                print_row(name, seed, f"{result['steps']:,}", *times, f"{result['return']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=["H", "mjlab"], default="H")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--copies", type=int, default=256)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--updates", type=int, nargs=2, default=[30, 80], help="ours, its")
    parser.add_argument("--run", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        with contextlib.redirect_stdout(sys.stderr):
            result = RUNS[arguments.run[0]](*arguments.run[1:])
        print(json.dumps(result))
    elif arguments.case == "H":
        compare_speeds(arguments.rounds)
    else:
        compare_learning(arguments.copies, arguments.seeds, arguments.updates)


if __name__ == "__main__":
    main()
