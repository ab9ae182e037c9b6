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

EPISODES, FIRST_EPISODE = 100, 10**6
GOAL, TEACHER_STEPS, MOST_STEPS, SCORE_EVERY = -200, 100_000, 300_000, 4096


def train(env: Any, seed: int, **settings: Any) -> ppo.Run:
    with tempfile.TemporaryDirectory() as folder:
        return ppo.train(env, seed=seed, out=folder, workers=0, quiet=True, **settings)


def score(policy: Any, env: Any) -> float:
    return ppo.evaluate(policy, env, EPISODES, seed=FIRST_EPISODE).mean


def steps_to_goal(seed: int, **settings: Any) -> str:
    """Until the policy, with no velocity in its environment, first scores the goal."""
    blind = ppo.parallelEnv(lambda: KeyedPendulum(velocity=False), EPISODES, workers=0)

    def goes_on(run: ppo.Run) -> bool:
        return not (run.is_due(SCORE_EVERY) and score(run.policy, blind) >= GOAL)

    with blind:
        settings |= {"recurrent": True, "steps": MOST_STEPS, "compile": "off", "eval_episodes": 0}
        run = train(KeyedPendulum, seed, callback=goes_on, **settings)
        fresh = ppo.evaluate(run.policy, blind, EPISODES, seed=2 * FIRST_EPISODE).mean
    return f"{'over ' * (run.status != 'stopped')}{run.steps:,} ({fresh:.0f})"


def teacher(seeds: list[int]) -> None:
    print_header("Seed", "Teacher's return", "Student", "PPO with memory")
    for seed in seeds:
        expert = train(KeyedPendulum, seed, steps=TEACHER_STEPS).policy
        student = steps_to_goal(seed, teacher=expert, critic_only="velocity")
        alone = steps_to_goal(seed, env_kwargs={"velocity": False})
        print_row(seed, f"{score(expert, KeyedPendulum):.0f}", student, alone)


def whisper(seeds: list[int]) -> None:
    print_header("Policy", "Return, by seed")
    cases = {"No memory": (False, False), "Memory": (True, False), "Memory, deaf": (True, True)}
    for name, (recurrent, deaf) in cases.items():
        settings = {"recurrent": recurrent, "env_kwargs": {"deaf": deaf}, "steps": 50_000}
        runs = [train(Whisper, seed, **settings) for seed in seeds]
        print_row(name, ", ".join(f"{score(run.policy, Whisper):.2f}" for run in runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["teacher", "whisper"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103, 104, 105])
    args = parser.parse_args()
    {"teacher": teacher, "whisper": whisper}[args.case](args.seeds)


if __name__ == "__main__":
    main()
