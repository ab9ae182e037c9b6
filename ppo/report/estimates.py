"""What a few seeds or episodes can tell, with 95% intervals that hold for so few."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from ppo.report.metrics import margin_of, mean
from ppo.report.progress import with_margin

QUANTILE, RESAMPLES = 0.975, 2000


class Estimate(NamedTuple):
    """A number, and half the width of its interval, which is NaN for a single value."""

    value: float
    margin: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.value - self.margin, self.value + self.margin

    def __str__(self) -> str:
        return with_margin(*self)


def mean_estimate(values: Sequence[float]) -> Estimate:
    return Estimate(mean(values), margin_of(values))


def iqm_estimate(values: Sequence[float]) -> Estimate:
    """The interquartile mean, with Student's interval on its bootstrap standard error.

    The bootstrap's own percentiles hold the true value only 74% of the time for three seeds, and
    89% for five. Yuen's interval fails where most seeds reach one score.
    """
    if (count := len(values)) < 4:  # nothing is trimmed
        return mean_estimate(values)
    ordered = np.sort(values)
    picks = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    variance = _interquartile_mean(ordered[picks] - ordered[0]).var() * count / (count - 1)
    margin = stdtrit(count - 1, QUANTILE) * math.sqrt(variance)
    return Estimate(float(_interquartile_mean(ordered)), float(margin))


def over_seeds(returns: Sequence[float]) -> str:
    return f"Interquartile mean of {len(returns)} seeds: {iqm_estimate(returns)} (95% interval)"


def chance_of_beating(
    ours: Sequence[float], theirs: Sequence[float]
) -> tuple[float, tuple[float, float]]:
    """That one of `ours` is above one of `theirs`, with a tie as half: Mann and Whitney's U.

    The interval is Newcombe's, which unlike a bootstrap's stays wide when a few seeds all win. Both
    sides count as the smaller, or it would be too narrow where that one varies more.
    """
    wins = sum(np.searchsorted(np.sort(theirs), ours, side).sum() for side in ("left", "right")) / 2
    found, count = float(wins / len(ours) / len(theirs)), min(len(ours), len(theirs))
    # It holds each probability under which the count of wins, to half a win, is no surprise.
    p = np.append(np.linspace(0, 1, 10_001), found)
    variance = p * (1 - p) * (1 + (count - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / count**2
    kept = p[abs(p - found) - 0.5 / count**2 <= ndtri(QUANTILE) * np.sqrt(variance)]
    return found, (float(kept.min()), float(kept.max()))


def _interquartile_mean(values: ArrayLike) -> np.ndarray:
    """The mean over the last axis, less the lowest and highest quarter, rounded down."""
    ordered = np.sort(values, axis=-1)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)
