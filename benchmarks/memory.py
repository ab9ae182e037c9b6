"""What memory and a teacher are worth where part of the state is hidden.

python -m benchmarks.memory {teacher,whisper} [--seeds 101 102 103 104 105]
"""

import argparse
import tempfile
from typing import Any

import ppo
from benchmarks.common import print_header, print_row
from envs.pendulum import KeyedPendulum
from envs.whisper import Whisper
from ppo.config.resolve import STUDENT_LR

EPISODES, FIRST_EPISODE = 100, 10**6
GOAL, SCORE_EVERY, SCORED_EPISODES = -200, 2048, 50


def train(env: Any, seed: int, **settings: Any) -> ppo.Run:
    with tempfile.TemporaryDirectory() as folder:
        return ppo.train(
            env, seed=seed, out=folder, workers=0, quiet=True, eval_episodes=0, **settings
        )


def score(policy: Any, env: Any = None) -> float:
    return ppo.evaluate(policy, env, EPISODES, seed=FIRST_EPISODE).mean


def steps_to_goal(seed: int, **settings: Any) -> tuple[int, str]:
    """Until the policy, with no velocity in its environment, first scores the goal.

    The cell also has its return then, on other episodes than those that chose the moment.
    """
    blind = ppo.parallelEnv(lambda: KeyedPendulum(velocity=False), SCORED_EPISODES, workers=0)

    def goes_on(run: ppo.Run) -> bool:
        is_due = run.is_due(SCORE_EVERY)
        return not (
            is_due and ppo.evaluate(run.policy, blind, SCORED_EPISODES, seed=0).mean >= GOAL
        )

    with blind:
        run = train(KeyedPendulum, seed, callback=goes_on, recurrent=True, **settings)
        cell = (
            f"{'not by ' * (run.status != 'stopped')}{run.steps:,} ({score(run.policy, blind):.0f})"
        )
    return run.steps, cell


def teacher(seeds: list[int]) -> None:
    """PPO alone gets twice the student's steps, at its own rate and at the student's."""
    print_header(
        "Seed", "Teacher's return", "Student", "PPO alone", "The same at the student's rate"
    )
    for seed in seeds:
        expert = train(KeyedPendulum, seed).policy
        steps, student = steps_to_goal(seed, teacher=expert, critic_only="velocity")
        blind = {"env_kwargs": {"velocity": False}, "pause_at": 2 * steps}
        alone = [steps_to_goal(seed, **blind, **rate)[1] for rate in ({}, {"lr": STUDENT_LR})]
        print_row(seed, f"{score(expert):.0f}", student, *alone)


def whisper(seeds: list[int]) -> None:
    print_header("Policy", "Return, by seed")
    cases = {"No memory": (False, False), "Memory": (True, False), "Memory, deaf": (True, True)}
    for name, (recurrent, deaf) in cases.items():
        settings = {"recurrent": recurrent, "env_kwargs": {"deaf": deaf}, "steps": 20_480}
        runs = [train(Whisper, seed, **settings) for seed in seeds]
        print_row(name, ", ".join(f"{score(run.policy):.2f}" for run in runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["teacher", "whisper"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    args = parser.parse_args()
    {"teacher": teacher, "whisper": whisper}[args.case](args.seeds)


if __name__ == "__main__":
    main()
