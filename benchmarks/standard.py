"""The standard tasks beside tuned PPO: python -m benchmarks.standard [TASK ...]

Each finished run is kept in results/standard.json with its settings, and is run again only if
those have changed. No setting was chosen on a task's reported seeds.
"""

import argparse
import functools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

import numpy as np

from benchmarks.common import ROOT, keep, load_kept, print_header, print_row, run_timed
from ppo.config.files import record
from ppo.config.settings import DEFAULTS, LEARNING, NETWORK, SETTINGS, Config
from ppo.report.chart import add_legend, draw_series, new_chart
from ppo.report.series import combine, read_columns
from ppo.runs.spec import new_run_spec
from ppo.storage.settings_file import read_settings
from ppo.utils.machine import available_cores
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

CHART = ROOT / "docs/standard.png"
TEXTBOOK = ROOT / "examples/textbook.toml"
FLAGS = {
    "default": ["--no-preset"],
    "preset": [],
    "textbook": ["--no-preset", "--config", TEXTBOOK],
}
CURVE_POINTS, OTHER_SEEDS = 40, 3  # for any variant beside the default


class Task(NamedTuple):
    steps: int
    bar: float | None  # RL Baselines3 Zoo's tuned PPO
    seeds: int
    episodes: int = 100
    variants: tuple[str, ...] = "default", "preset"
    eval_every: int | None = None  # to see whether the final policy has kept what it learned
    first_seed: int = 11  # move it on if a score on these seeds leads to new settings
    has_rare_rewards: bool = False  # without them, the bonus for novelty never acts
    is_staggered: bool = False  # whether its episodes are long, and all end together
    textbook_seed: int = 41

    def seed_for(self, variant: str) -> int:
        return self.textbook_seed if variant == "textbook" else self.first_seed


def mujoco(bar: float | None, *others: str, **more: Any) -> Task:
    return Task(10**6, bar, 5, 20, ("default", *others), 250_000, 36)._replace(**more)


TASKS = {
    "CartPole-v1": Task(10**5, 500, 5, variants=("default",)),
    "Pendulum-v1": Task(10**5, -172, 5, variants=("default",)),
    "Acrobot-v1": Task(10**6, -73.5, 3, first_seed=21, has_rare_rewards=True, is_staggered=True),
    "MountainCar-v0": Task(10**6, -110.4, 3, has_rare_rewards=True),
    "MountainCarContinuous-v0": Task(
        10**5, 88.3, 5, variants=("default",), has_rare_rewards=True, is_staggered=True
    ),
    "LunarLander-v3": Task(10**6, 242, 3),
    "BipedalWalker-v3": Task(5 * 10**6, 288, 1, 20, ("preset",)),
    "HalfCheetah-v5": mujoco(5819, "textbook", is_staggered=True),
    "Hopper-v5": mujoco(2410, "textbook", first_seed=46, textbook_seed=31),
    "Walker2d-v5": mujoco(3479, "textbook"),
    "Ant-v5": mujoco(1327),
    "Swimmer-v5": mujoco(282, "preset", first_seed=46, is_staggered=True),
    "InvertedDoublePendulum-v5": mujoco(None, first_seed=46, episodes=200),  # for rare falls
}


@functools.cache
def config_of(env: str, variant: str) -> Config:
    given = read_settings(TEXTBOOK) if variant == "textbook" else {}
    spec = new_run_spec(
        given | {"env": env, "steps": TASKS[env].steps}, use_preset=variant == "preset"
    )
    with parallelEnv(env, spec.config.num_envs, workers=0) as envs:
        spec.settle(envs, ProcessGroup())
    return spec.config


def settings_of(env: str, variant: str, seed: int) -> dict[str, Any]:
    """All that decides a run's result. A preset that sets only the steps is the default."""
    config, plain = record(config_of(env, variant)), record(DEFAULTS)
    names = [name for name in SETTINGS if SETTINGS[name]["group"] in (LEARNING, NETWORK)]
    names.remove("free_novelty")  # which each of these tasks ends in its first rollout
    if not TASKS[env].has_rare_rewards:
        names.remove("novelty_until_reward")
    if not TASKS[env].is_staggered:
        names.remove("stagger")
    chosen = {"env": env, "seed": seed, "steps": TASKS[env].steps}
    return chosen | {k: config[k] for k in ("num_envs", *names) if config[k] != plain[k]}


def measure(settings: dict[str, Any], variant: str) -> dict[str, Any]:
    task = TASKS[settings["env"]]
    flags = [word for name in ("env", "seed", "steps") for word in (f"--{name}", settings[name])]
    flags += ["--eval-episodes", task.episodes, "--json", "--quiet", *FLAGS[variant]]
    is_watched = task.eval_every and variant == "default"
    flags += ["--eval-every", task.eval_every] if is_watched else []
    with tempfile.TemporaryDirectory() as folder:
        # The result doesn't depend on the workers, so runs go side by side without any.
        result, seconds = run_timed("train.py", *flags, "--workers", 0, "--out", folder)
        curve = combine([read_columns(Path(folder), "steps", "episode_return")], 1)
        scores = read_columns(Path(folder), "steps", "eval_return")[1] if is_watched else []
    parts = np.array_split(np.column_stack([curve.x, curve.y]), CURVE_POINTS)
    points = [part.mean(axis=0).round(1).tolist() for part in parts if len(part)]
    figures = {"score": result["eval_return"], "seconds": round(seconds, 1)}
    on_the_way = [round(float(score), 1) for score in scores if np.isfinite(score)]
    return {"settings": settings, **figures, "evaluations": on_the_way, "curve": points}


def planned(envs: list[str]) -> dict[tuple[str, str], list[dict[str, Any]]]:
    return {
        (env, variant): [
            settings_of(env, variant, k + task.seed_for(variant))
            for k in range(task.seeds if variant == "default" else min(task.seeds, OTHER_SEEDS))
        ]
        for env, task in TASKS.items()
        if env in envs
        for variant in task.variants
    }


def key(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


def load_results() -> dict[str, dict[str, Any]]:
    """Those that today's settings would give."""
    current = {key(settings) for runs in planned(list(TASKS)).values() for settings in runs}
    stored = load_kept("standard")
    return {key(run["settings"]): run for run in stored if key(run["settings"]) in current}


def run_missing(envs: list[str], variants: list[str]) -> None:
    done = load_results()
    missing = {
        key(settings): (settings, variant)
        for (_, variant), runs in planned(envs).items()
        for settings in runs
        if variant in variants and key(settings) not in done
    }
    with ThreadPoolExecutor(available_cores()) as pool:
        for future in as_completed([pool.submit(measure, *job) for job in missing.values()]):
            done = load_results() | {key(future.result()["settings"]): future.result()}
            keep("standard", [done[name] for name in sorted(done)])


def report() -> None:
    done, groups = load_results(), {}
    for (env, variant), wanted in planned(list(TASKS)).items():
        runs = [done[key(settings)] for settings in wanted if key(settings) in done]
        if len(runs) == len(wanted):
            same = variant == "preset" and groups.get(env, {}).get("default") == runs
            groups.setdefault(env, {})["default" if same else variant] = runs
    print_header(
        "Task", "Steps", "Reference", "Settings", "Mean", "Std", "Worst", "Each seed", "Seconds"
    )
    for env, variants in groups.items():
        for variant, runs in variants.items():
            scores, task = [run["score"] for run in runs], TASKS[env]
            spread = number(stdev(scores)) if len(scores) > 1 else ""
            figures = number(mean(scores)), spread, number(min(scores))
            seconds = round(mean(run["seconds"] for run in runs))
            each = ", ".join(map(number, scores))
            print_row(env, f"{task.steps:,}", task.bar or "", variant, *figures, each, seconds)
    draw(groups)


def number(value: float) -> str:
    return f"{value:.{0 if abs(value) >= 200 else 1 if abs(value) >= 1 else 2}f}"


def draw(groups: dict[str, dict[str, Any]]) -> None:
    figure, panels = new_chart(-(-len(groups) // 4), 4, size=(3.3, 2.5))
    for axes, (env, variants) in zip(panels, groups.items(), strict=False):
        curves = [
            [tuple(np.array(run["curve"]).T) for run in variants.get(variant, [])]
            for variant in ("default", "preset")
        ]
        series = [combine(runs, 1) for runs in curves]
        lines = draw_series(axes, series, "steps", "episode_return", env)
        lines.append(axes.axhline(TASKS[env].bar or np.nan, color="gray", ls="--", lw=1))
    for axes in panels[len(groups) :]:
        axes.remove()
    labels = "default", "preset", "RL Baselines3 Zoo's final score"
    add_legend(figure, lines, labels, loc="outside lower center", ncols=3)
    figure.write(CHART, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--variants", nargs="*", default=list(FLAGS))
    arguments = parser.parse_args()
    run_missing(arguments.tasks, arguments.variants)
    report()
