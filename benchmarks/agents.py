"""Many agents: python -m benchmarks.agents [TASK ...], or with --speed beside Stable-Baselines3.

Each task has its preset, which was chosen on seed 100. The score is the final policy's, in
fresh episodes. Results are kept in results/agents.json.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from functools import cache
from statistics import mean, median
from typing import Any

import numpy as np

import ppo
from benchmarks.common import keep, load_kept, print_header, print_row, ratio_cells
from benchmarks.speed import best_setup
from benchmarks.turns import Clock, Contender
from ppo.utils.machine import available_cores

# Whether it is learned by self-play, and the target of each score.
TASKS = {
    "simple_spread_v4": (False, {"return": "-18 or more"}),
    "simple_speaker_listener_v4": (False, {"return": "-17 or more"}),
    "tictactoe_v3": (True, {"% lost to random": "under 1"}),
    "connect_four_v3": (True, {"% won of random": "98 or more", "% won of one move": "60 or more"}),
}
EPISODES, GAMES, FIRST_SEED = 500, 2000, 10**6

# The speed case. Both sides have two networks of 64 x 64, which is SB3's default.
COPIES, AGENTS, CYCLES, MINIBATCH, EPOCHS = 8, 3, 128, 256, 10
ROLLOUT, ENDLESS = COPIES * CYCLES, 10**9  # rates are in steps of the environment


class OneMoveAhead:
    """Connect Four: wins if it can, else blocks if it must, and else moves at random."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def predict(self, obs: dict[str, np.ndarray]) -> int:
        board, legal = obs["observation"], np.flatnonzero(obs["action_mask"])
        landing = 5 - board.sum(axis=(0, 2))  # row 0 is the top
        for player in (0, 1):
            pieces = set(map(tuple, np.argwhere(board[..., player]).tolist()))
            if moves := [c for c in legal.tolist() if makes_four(pieces, int(landing[c]), c)]:
                return self.rng.choice(moves)
        return self.rng.choice(legal)


def makes_four(pieces: set[tuple[int, ...]], row: int, column: int) -> bool:
    def run(down: int, right: int) -> int:
        return next(
            k for k in range(7) if (row + (k + 1) * down, column + (k + 1) * right) not in pieces
        )

    return any(run(a, b) + run(-a, -b) >= 3 for a, b in ((0, 1), (1, 0), (1, 1), (1, -1)))


def scores(task: str, policy: Any) -> list[float]:
    if not TASKS[task][0]:
        return [ppo.evaluate(policy, episodes=EPISODES, seed=FIRST_SEED).mean]

    def match(opponent: Any) -> Any:
        return ppo.evaluate(policy, episodes=GAMES, seed=FIRST_SEED, opponent=opponent)

    if task == "tictactoe_v3":
        return [100 * match("random").losses / GAMES]
    return [100 * match(opponent).wins / GAMES for opponent in ("random", OneMoveAhead())]


def learn(task: str, seed: int, workers: str | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run = ppo.train(
            task, self_play=TASKS[task][0], seed=seed, workers=workers, out=folder, quiet=True
        )
    found = [round(score, 2) for score in scores(task, run.policy)]
    return {"task": task, "seed": seed, "steps": run.steps, "scores": found}


def report(results: list[dict[str, Any]]) -> None:
    print_header("Task", "Steps", "Score", "Target", "Mean", "Each seed")
    for task, (_, targets) in TASKS.items():
        runs = [result for result in results if result["task"] == task]
        for k, (name, target) in enumerate(targets.items() if runs else ()):
            each = [run["scores"][k] for run in runs]
            listed = ", ".join(f"{score:g}" for score in each)
            print_row(task, f"{runs[0]['steps']:,}", name, target, f"{mean(each):.2f}", listed)


def ours() -> None:
    import torch  # noqa: F401 (importing is not timed, for any contender)

    ppo.train(
        "mpe2.simple_spread_v4:parallel_env",
        **{"num_envs": COPIES, "rollout_length": CYCLES * AGENTS, "separate_critic": True},
        **{"minibatch_size": MINIBATCH, "epochs": EPOCHS, "noise_correlation": 0},
        **{"gamma": 0.99, "lr": 3e-4, "lr_schedule": "constant"},  # SB3's defaults
        **{"steps": ENDLESS, "seed": 0, "no_preset": True, "quiet": True},
        out=tempfile.mkdtemp(),
        callback=Clock(ROLLOUT),
    )


def sb3(processes: str, threads: str) -> None:
    import supersuit
    import torch
    from mpe2 import simple_spread_v4
    from stable_baselines3 import PPO

    torch.set_num_threads(int(threads))
    clock = Clock(ROLLOUT)

    class Timed(PPO):
        def train(self) -> None:
            super().train()
            clock()

    one = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    envs = supersuit.concat_vec_envs_v1(one, COPIES, int(processes), "stable_baselines3")
    learning = {"n_steps": CYCLES, "batch_size": MINIBATCH, "n_epochs": EPOCHS}
    Timed("MlpPolicy", envs, **learning, device="cpu").learn(ENDLESS)


def ceiling() -> None:
    """The environments alone under random actions, on every core."""
    cores, clock = min(available_cores(), COPIES), Clock(ROLLOUT)
    with multiprocessing.Pool(cores) as pool:
        while True:
            pool.map(_step_at_random, [ROLLOUT // cores] * cores, 1)
            clock()


def _step_at_random(steps: int) -> None:
    env, actions = _random_play(steps)
    for action in actions:
        env.step(action)
        if not env.agents:
            env.reset()


@cache
def _random_play(steps: int) -> tuple[Any, list[dict[str, int]]]:
    from mpe2 import simple_spread_v4

    env = simple_spread_v4.parallel_env()
    env.reset()
    return env, [{a: env.action_space(a).sample() for a in env.agents} for _ in range(steps)]


def speed(rounds: int) -> None:
    counts = [str(count) for count in sorted({1, available_cores()})]
    setups = [[("ours",)], [("sb3", p, t) for p in counts for t in counts], [("ceiling",)]]
    with contextlib.ExitStack() as stack:

        def start(setup: tuple[str, ...]) -> Contender:
            return stack.enter_context(Contender("--as", *setup, module="benchmarks.agents"))

        finalists = [best_setup(list(map(start, group))) for group in setups]
        turns = [[one.take_turn() for one in finalists] for _ in range(rounds)]
    print_header("Trainer", "Processes, threads", "Steps/s", "Ours / it", "By round")
    for k, one in enumerate(finalists):
        rate, ratios = median(turn[k] for turn in turns), [turn[0] / turn[k] for turn in turns]
        compared = ratio_cells(ratios)
        print_row(one.who, ", ".join(one.options), f"{rate:,.0f}", *compared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--workers", help="which change no result")
    parser.add_argument("--speed", action="store_true", help="nothing else should be running")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.speed:
        return speed(arguments.rounds)
    for task in arguments.tasks:
        for seed in arguments.seeds:
            new = learn(task, seed, arguments.workers)
            others = [r for r in load_kept("agents") if (r["task"], r["seed"]) != (task, seed)]
            keep("agents", sorted([*others, new], key=lambda r: (r["task"], r["seed"])))
    report(load_kept("agents"))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as"]:
        {one.__name__: one for one in (ours, sb3, ceiling)}[sys.argv[2]](*sys.argv[3:])
    else:
        main()
