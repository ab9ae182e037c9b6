"""Steps per second beside Stable-Baselines3: python -m benchmarks.speed [CASE ...]

The peer first tries each vector environment and thread count, and keeps its best. Then the two
take turns, and the medians are compared. Nothing else should be running.
"""

import argparse
from statistics import median

from benchmarks.common import CASES, print_header, print_row, run_json
from ppo.machine import available_cores


def measure(case: str, *who: object) -> float:
    return run_json("-m", "benchmarks.contenders", case, *who)


def best_peer(case: str) -> tuple[str, int]:
    options = [(v, t) for v in ("dummy", "subproc") for t in sorted({1, available_cores()})]
    speeds = {option: measure(case, *option) for option in options}
    # On a noisy machine one try can't tell the best two apart.
    finalists = sorted(options, key=speeds.get)[-2:]
    return max(finalists, key=lambda option: speeds[option] + measure(case, *option))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_header("Case", "Ours", "Stable-Baselines3", "Its best setup", "Ratio", "Each round")
    for case in arguments.cases:
        peer = best_peer(case)
        rounds = [(measure(case, "ours"), measure(case, *peer)) for _ in range(arguments.rounds)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        each = ", ".join(f"{a / b:.1f}" for a, b in rounds)
        setup = f"{peer[0]}, threads: {peer[1]}"
        print_row(case, f"{ours:,.0f}", f"{theirs:,.0f}", setup, f"{ours / theirs:.1f}x", each)


if __name__ == "__main__":
    main()
