"""What each part of the default is worth: python -m benchmarks.ablation [SUITE ...]

Each finished run is kept in results/ablation.json. Delete that file to measure again. dm_control's
tasks are EnvPool's builds of them, and need the `envpool` extra.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from statistics import mean
from typing import Any, NamedTuple

import ppo
from benchmarks.common import PLAIN_DEFAULTS, keep, load_kept, print_header, print_row
from benchmarks.standard import number
from ppo.config.presets import preset_for
from ppo.config.resolve import continuous_defaults, long_run_defaults
from ppo.config.settings import DEFAULTS
from ppo.utils.machine import available_cores

Settings = dict[str, Any]
DM_CONTROL = {"steps": "300k", "backend": "envpool"}
SHORT_DEFAULTS = dict(DEFAULTS) | continuous_defaults(1, 1)
# The critic's width is left out, since in a short run it depends on the task.
SHORT_RUN = {k: SHORT_DEFAULTS[k] for k in long_run_defaults(1, 1, 1) if k != "critic_hidden"}


class Suite(NamedTuple):
    tasks: dict[str, Settings]
    variants: dict[str, Settings]  # a variant's entry for a task holds settings for that one alone
    seeds: range


SUITES = {
    "discrete": Suite(
        {
            "CartPole-v1": {"steps": "49152"},
            "Acrobot-v1": {"steps": "100k"},
            "MountainCar-v0": {"steps": "300k"},
            "LunarLander-v3": {"steps": "200k"},
            "FrozenLake-v1": {"steps": "100k", "eval_episodes": 500},
            "Taxi-v4": {"steps": "200k", "eval_episodes": 100},
        },
        {
            "default": {},
            "no bonus for novelty": {"novelty_until_reward": 0},
        },
        range(31, 34),
    ),
    "continuous": Suite(
        {
            "LunarLanderContinuous-v3": {"steps": "300k"},
            "BallInCupCatch-v1": DM_CONTROL,
            "CartpoleSwingup-v1": DM_CONTROL | {"eval_episodes": 8},
            "CheetahRun-v1": DM_CONTROL | {"eval_episodes": 8},
            "ReacherEasy-v1": DM_CONTROL,
        },
        {
            "default": {},
            "plain defaults": {"config": PLAIN_DEFAULTS},
            "Adam": {"muon": False},
            "no free noise": {"free_std": 0},
            "no stagger": {"stagger": False},
        },
        range(61, 63),
    ),
    "long": Suite(
        {
            "BipedalWalker-v3": {"steps": "400k", "eval_episodes": 8},
            "Pusher-v5": {"steps": "400k"},
            "AcrobotSwingup-v1": DM_CONTROL | {"steps": "400k", "eval_episodes": 8},
            "CheetahRun-v1": DM_CONTROL | {"steps": "400k", "eval_episodes": 8},
            "FingerTurnEasy-v1": DM_CONTROL | {"steps": "400k"},
        },
        {"default": {}, "a short run's": SHORT_RUN},
        range(16, 18),
    ),
    "novelty": Suite(
        {
            f"{task}-v1": DM_CONTROL | {"steps": "400k", "eval_episodes": 8}
            for task in ("WalkerRun", "WalkerStand", "CheetahRun", "AcrobotSwingup", "FishUpright")
        },
        {"default": {}, "no free novelty": {"free_novelty": 0}},
        range(16, 18),
    ),
    "images": Suite(
        {"envs/small_pong.py:SmallPong": preset_for("ALE/Pong-v5") | {"steps": "600k"}},
        {
            "Atari's preset": {},
            "no sticky actions": {"env_kwargs": {"sticky": 0}},
            "Muon": {"muon": True, "lr": 7e-4},
        },
        range(61, 63),
    ),
}


def measure(suite: str, task: str, variant: str, seed: int) -> dict[str, Any]:
    changes = SUITES[suite].variants[variant]
    settings = {"eval_episodes": 32} | SUITES[suite].tasks[task] | changes.get(task, changes)
    if "backend" not in settings:
        settings["workers"] = 0  # which changes no result, so runs go side by side
    with tempfile.TemporaryDirectory() as folder:
        run = ppo.train(task, seed=seed, out=folder, no_preset=True, quiet=True, **settings)
    return {"run": [task, variant, seed], "score": run.eval_return}


def run_missing(name: str) -> None:
    suite, kept = SUITES[name], load_kept("ablation")
    wanted = [[t, v, s] for s in suite.seeds for v in suite.variants for t in suite.tasks]
    missing = [run for run in wanted if run not in [result["run"] for result in kept]]
    with ProcessPoolExecutor(available_cores(), multiprocessing.get_context("spawn")) as pool:
        for future in as_completed([pool.submit(measure, name, *run) for run in missing]):
            kept.append(future.result())
            keep("ablation", sorted(kept, key=lambda result: result["run"]))


def report(suite: Suite) -> None:
    scores = {tuple(result["run"]): result["score"] for result in load_kept("ablation")}
    print_header("Task", *suite.variants)
    for task in suite.tasks:
        cells = [
            [scores[task, variant, seed] for seed in suite.seeds] for variant in suite.variants
        ]
        print_row(task, *(f"{number(mean(c))} ({', '.join(map(number, c))})" for c in cells))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    for chosen in parser.parse_args().suites:
        run_missing(chosen)
        report(SUITES[chosen])
