"""The final policy's score on fresh episodes: python -m benchmarks.learning [TASK ...]

Settings were chosen on seeds under 10, and from 100 up.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import mean

from benchmarks.common import print_header, print_row, run_json
from ppo.utils.machine import available_cores

DM_CONTROL = "--backend envpool --steps 1M --eval-episodes 16"
OWN_POLICY = "--policy benchmarks/own_policy.py:OwnPolicy --compile off"
OWN_DISCRETE = "--policy benchmarks/own_policy.py:OwnDiscretePolicy --compile off"
# The flags of each task, and the score that every seed should reach.
TASKS = {
    "CartPole": ("--env CartPole-v1 --steps 49152", 475),
    "Acrobot": ("--env Acrobot-v1 --no-preset --steps 98304", -100),
    "Blackjack": ("--env Blackjack-v1 --eval-episodes 10000", -0.08),
    "FrozenLake": ("--env FrozenLake-v1 --eval-episodes 1000", 0.65),
    "Taxi": ("--env Taxi-v4 --eval-episodes 1000", 7),
    "DoorKey": ("--env MiniGrid-DoorKey-5x5-v0", 0.9),
    "Memory": (
        "--env CartPole-v1 --wrapper benchmarks/hidden_velocity.py:PositionsOnly --recurrent "
        "--no-preset --steps 150k --minibatch-size 512 --epochs 5 --lr 2e-3",
        450,
    ),
    "Unlock": ("--env MiniGrid-Unlock-v0", 0.9),
    "KeyCorridor": ("--env MiniGrid-KeyCorridorS3R1-v0 --steps 500k", 0.9),
    "BlindPendulum": (
        """--env envs/pendulum.py:KeyedPendulum --env-kwargs {"velocity":false} --recurrent""",
        -218,
    ),
    "OwnPendulum": (f"--env Pendulum-v1 {OWN_POLICY}", -200),
    "OwnCartPole": (f"--env CartPole-v1 --steps 49152 {OWN_DISCRETE}", 475),
    "OwnAcrobot": (f"--env Acrobot-v1 --no-preset --steps 98304 {OWN_DISCRETE}", -100),
    "OwnMountainCar": (f"--env MountainCarContinuous-v0 {OWN_POLICY}", 88.3),
    # The scores of RPO (Rahman and Xue, 2022) after 8M steps.
    "FingerSpin": (f"--env FingerSpin-v1 {DM_CONTROL}", 849),
    "WalkerWalk": (f"--env WalkerWalk-v1 {DM_CONTROL}", 787),
    "HopperStand": (f"--env HopperStand-v1 {DM_CONTROL}", 404),
    "PendulumSwingup": (f"--env PendulumSwingup-v1 {DM_CONTROL}", 774),
    "CartpoleSwingupSparse": (f"--env CartpoleSwingupSparse-v1 {DM_CONTROL}", 525),
    "ReacherHard": (f"--env ReacherHard-v1 {DM_CONTROL}", 577),
}


def score(flags: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # The result doesn't depend on the workers, so seeds run side by side without any.
        fixed = "--eval-episodes", 100, "--seed", seed, "--out", folder, "--json"
        workers = () if "--backend" in flags else ("--workers", 0)
        return run_json("train.py", *fixed, *workers, *flags.split())["eval_return"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13, 14, 15])
    arguments = parser.parse_args()
    print_header("Task", "Target", "Mean", "Each seed", "Seeds that reach it")
    with ThreadPoolExecutor(available_cores()) as pool:
        pending = {
            task: pool.map(partial(score, TASKS[task][0]), arguments.seeds)
            for task in arguments.tasks
        }
        for task, results in pending.items():
            scores, target = list(results), TASKS[task][1]
            each = ", ".join(f"{value:.3g}" for value in scores)
            reached = f"{sum(value >= target for value in scores)} of {len(scores)}"
            print_row(task, target, f"{mean(scores):.3g}", each, reached)


if __name__ == "__main__":
    main()
