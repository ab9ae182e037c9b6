"""Recording beside training, and what cloning gives: python -m benchmarks.episodes speed|cloning"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import ppo
from benchmarks.common import PLAIN_DEFAULTS, print_header, print_row
from ppo.episodes import record, save_episodes

QUIET = {"quiet": True, "eval_episodes": 0, "config": PLAIN_DEFAULTS}


def recording(run: ppo.Run, episodes: int, path: Path) -> tuple[int, float]:
    """Steps and seconds, the workers' start and the writing of the file included."""
    began = time.perf_counter()
    recorded = record(run.policy, episodes=episodes, seed=0)
    save_episodes(recorded, path)
    return sum(map(len, recorded)), time.perf_counter() - began


def speed(folder: Path) -> None:
    """Training's rate leaves its start-up out. So does that of the episodes beyond a tenth."""
    print_header("Environment", "Training", "Recording", "With start-up", "Time of 10x")
    for env, steps, episodes in [("CartPole-v1", 204_800, 96), ("HalfCheetah-v5", 51_200, 16)]:
        rounds = []
        for turn in range(5):
            run = ppo.train(env, steps=steps, seed=1, out=folder / f"{env}-{turn}", **QUIET)
            few, many = (recording(run, n, folder / "episodes") for n in (episodes, 10 * episodes))
            recorded = (many[0] - few[0]) / (many[1] - few[1]), many[0] / many[1]
            rounds.append((run.steps / run.seconds, *recorded, many[1] / few[1]))
        trained, *rates, growth = map(median, zip(*rounds, strict=True))
        cells = (f"{rate:,.0f} ({rate / trained:.2f}x)" for rate in rates)
        print_row(env, f"{trained:,.0f}", *cells, f"{growth:.1f}x")


def cloning(folder: Path) -> None:
    print_header(
        "Environment", "Seed", "Expert", "Cloned", "Worst in 10 updates", "After 50k steps"
    )
    for env in ("CartPole-v1", "Pendulum-v1"):
        expert = ppo.train(env, seed=0, out=folder / env, **QUIET).policy
        for seed in range(1, 6):
            scores: list[float] = []

            def score(run: ppo.Run, scores: list[float] = scores) -> None:
                if len(scores) <= 10 or run.status == "finished":
                    scores.append(ppo.evaluate(run.policy, episodes=32, seed=10**6).mean)

            save_episodes(record(expert, episodes=20, seed=100 * seed, workers=0), folder / "demos")
            settings = {"steps": 51_200, "seed": seed, "out": folder / f"{env}-{seed}", **QUIET}
            score(run := ppo.train(env, pretrain=folder / "demos", pause_at=0, **settings))
            ppo.train(resume=run.dir, callback=score, quiet=True)
            best = ppo.evaluate(expert, episodes=32, seed=10**6).mean
            figures = best, scores[0], min(scores[1:11]), scores[-1]
            print_row(env, seed, *(f"{figure:.0f}" for figure in figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {"speed": speed, "cloning": cloning}[sys.argv[1]](Path(name))
