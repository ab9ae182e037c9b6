"""Steps per second beside the peers: python -m benchmarks.speed [CASE ...]

Each peer first tries all its set-ups, and keeps its best. Then all take turns, which are
compared round by round. Results are kept in results/speed.json. Nothing else should be running.
"""

import argparse
import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from benchmarks.common import CASES, ROOT, UNEVEN, keep, load_kept, print_header, print_row
from benchmarks.turns import Contender
from ppo.report.chart import COLORS, new_chart
from ppo.report.estimates import iqm_estimate
from ppo.utils.machine import available_cores

NAMES = {
    "ours": "brisk-ppo",
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "rejax": "Rejax, own environment",
    "rltools": "RLtools",
    "ceiling": "Environment alone",
}
VECTORS = "dummy", "fork"  # DummyVecEnv, and SubprocVecEnv


def setups(name: str) -> list[tuple[str, ...]]:
    """RLtools has only continuous actions, and Rejax no MuJoCo. Neither takes a vector class."""
    case, threads = CASES[name], map(str, sorted({1, available_cores()}))
    vectors = VECTORS if case.num_envs > 1 else VECTORS[:1]
    found = [("ours",), ("ceiling",)]
    if case.env == UNEVEN:  # in turn, its copies' sleeps would add up
        vectors = VECTORS[1:]
    is_stock = not (case.policy or case.recurrent)
    if case.env in ("CartPole-v1", "Pendulum-v1") and is_stock:
        found.append(("rejax",))
    if case.backend == "native":
        return found
    found += [("sb3", vector, count) for count in threads for vector in vectors]
    if case.hidden and is_stock:
        found += [("sbx", vector) for vector in vectors]
    if case.env in ("HalfCheetah-v5", "Pendulum-v1") and is_stock:
        found += [("rltools", blas) for blas in ("mkl", "openblas", "no-blas")]
    return found


def best_setup(rivals: list[Contender]) -> Contender:
    """Those near the lead get more turns: on a noisy machine one can't tell them apart."""
    for _ in range(3):
        if len(rivals) > 1:
            for rival in rivals:
                rival.take_turn()
            lead = max(median(rival.rates) for rival in rivals)
            rivals = [rival for rival in rivals if median(rival.rates) > 0.75 * lead]
    return max(rivals, key=lambda rival: median(rival.rates or [0]))


def measure(name: str, rounds: int, only: list[str]) -> list[dict[str, Any]]:
    wanted = [setup for setup in setups(name) if setup[0] in only]
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(available_cores()) as pool:
            started = list(pool.map(lambda s: stack.enter_context(Contender(name, *s)), wanted))
        groups = [[one for one in started if one.who == who] for who in NAMES]
        finalists = [best_setup(group) for group in groups if group]
        for one in finalists:  # a first turn may still load things
            one.take_turn()
        turns = [[one.take_turn() for one in finalists] for _ in range(rounds)]
    return [
        {
            "case": name,
            "who": one.who,
            "setup": " ".join(one.options),
            "first_update": round(one.first_update, 1),
            "rates": [round(rate) for rate in rates],
        }
        for one, rates in zip(finalists, zip(*turns, strict=True), strict=True)
    ]


def report(results: list[dict[str, Any]]) -> None:
    print_header("Case", "Trainer", "Best set-up", "Start, s", "Steps/s", "Ours / it")
    for result in results:
        ours = next(r["rates"] for r in results if r["case"] == result["case"])
        start = result["case"], NAMES[result["who"]], result["setup"], result["first_update"]
        compared = "" if result["who"] == "ours" else ratio(ours, result["rates"])
        print_row(*start, f"{median(result['rates']):,.0f}", compared)


def ratio(ours: list[float], theirs: list[float]) -> str:
    """The interquartile mean of the rounds' ratios, taken on logarithms, and its 95% interval."""
    found = iqm_estimate([math.log(a / b) for a, b in zip(ours, theirs, strict=True)])
    middle, low, high = map(math.exp, (found.value, *found.interval))
    return f"{middle:.3g} ({low:.3g} to {high:.3g})"


def draw(results: list[dict[str, Any]]) -> None:
    cases = list(dict.fromkeys(result["case"] for result in results))
    figure, panels = new_chart(-(-len(cases) // 2), 2, size=(5.0, 1.9))
    for axes, name in zip(panels, cases, strict=False):
        rates = {r["who"]: median(r["rates"]) for r in results if r["case"] == name}
        colors = [{"ours": COLORS[0], "ceiling": "0.85"}.get(who, "0.55") for who in rates]
        bars = axes.barh([NAMES[who] for who in rates], list(rates.values()), color=colors)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.25 * max(rates.values())), ylim=(len(rates) - 0.4, -0.6))
        env = CASES[name].env.rpartition(":")[2]
        axes.set_title(f"{name}: {env}, steps per second", loc="left", fontsize=10)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    for axes in panels[len(cases) :]:
        axes.remove()
    figure.write(ROOT / "docs/speed.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=NAMES, help="these alone, and keep nothing")
    arguments = parser.parse_args()
    results = [] if arguments.only else load_kept("speed")
    for name in arguments.cases:
        new = measure(name, arguments.rounds, ["ours", *(arguments.only or NAMES)])
        results = [result for result in results if result["case"] != name] + new
        results.sort(key=lambda result: list(CASES).index(result["case"]))
        if not arguments.only:
            keep("speed", results)
            draw(results)
    report(results)


if __name__ == "__main__":
    main()
