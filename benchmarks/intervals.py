"""How often the 95% interval of a set of seeds holds the true interquartile mean."""

import numpy as np
from scipy import stats

from ppo.report.estimates import iqm_estimate

SEEDS, SETS = (2, 3, 5, 10), 2000
rng = np.random.default_rng(2024)
SCORES = {
    "Normal": lambda size: rng.normal(size=size),
    "Log-normal": lambda size: rng.lognormal(size=size),
    "Half of the seeds reach a ceiling": lambda size: rng.normal(size=size).clip(max=0),
    "30% of the seeds fail to learn": lambda size: rng.normal(rng.random(size) > 0.3, 0.05),
}

if __name__ == "__main__":
    print("| Scores |", " | ".join(f"{count} seeds" for count in SEEDS), "|")
    print("|---" * (len(SEEDS) + 1) + "|")
    for name, draw in SCORES.items():
        truth = stats.trim_mean(draw(10**6), 0.25)
        found = [list(map(iqm_estimate, draw((SETS, count)).tolist())) for count in SEEDS]
        held = [np.mean([abs(one.value - truth) <= one.margin for one in each]) for each in found]
        print(f"| {name} |", " | ".join(f"{share:.0%}" for share in held), "|")
