"""Each of examples/ beside stock PPO with the same settings and seeds.

python -m benchmarks.examples [NAME ...] [--seeds 101 102 103]
"""

import argparse
import importlib
import tempfile
from typing import Any

import ppo
from benchmarks.common import print_header, print_row

EPISODES, FIRST_EPISODE = 100, 10**6
# What is reported of each: the return, or a number in the episodes' last infos.
MEASURES = {
    "curiosity": ["return"],
    "attention": ["return"],
    "constraint": ["mean_cost", "return"],
    "privileged": ["gained"],
    "curriculum": ["return"],
}
# A policy that is to be deployed without the privileged key can't be trained with it as an input.
STOCK = {"privileged": {"wrapper": ["FilterObservation(['bearing'])"]}}


def settings(name: str, is_stock: bool = False) -> dict[str, Any]:
    example = importlib.import_module(f"examples.{name}")
    change = STOCK.get(name, {}) if is_stock else example.CHANGE
    return example.TASK | change | {"workers": 0, "quiet": True}


def scores(name: str, seed: int, is_stock: bool = False) -> dict[str, float]:
    """Of the final policy on fresh episodes, in the held-out environment if there is one."""
    given = settings(name, is_stock)
    with tempfile.TemporaryDirectory() as folder:
        run = ppo.train(**given, seed=seed, out=folder)
    held_out = given.get("eval_env_kwargs")
    result = ppo.evaluate(run.policy, episodes=EPISODES, seed=FIRST_EPISODE, env_kwargs=held_out)
    return result.infos | {"return": result.mean}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(MEASURES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    args = parser.parse_args()
    print_header("Example", "Steps", "Measure", "The example, by seed", "Stock PPO, by seed")
    for name in args.names:
        sides = [[scores(name, seed, stock) for seed in args.seeds] for stock in (False, True)]
        for measure in MEASURES[name]:
            cells = (", ".join(f"{one[measure]:.3g}" for one in side) for side in sides)
            print_row(name, f"{settings(name)['steps']:,}", measure, *cells)


if __name__ == "__main__":
    main()
