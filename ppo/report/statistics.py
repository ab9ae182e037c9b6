"""Summaries of a few seeds that one lucky or ruined run can't sway (Agarwal et al., 2021)."""

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES, CONFIDENCE = 2000, 0.95


def interquartile_mean(values: ArrayLike) -> np.ndarray:
    """The mean over the last axis, less the lowest and highest quarter, rounded down."""
    ordered = np.sort(values, axis=-1)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)


def bootstrap_interval(values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The percentile interval of the interquartile mean. The same values give the same one."""
    values = np.asarray(values, float)
    count = values.shape[-1]
    picks = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    rows = [interquartile_mean(row[picks]) for row in values.reshape(-1, count)]
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(rows, [tail, 1 - tail], axis=-1).reshape(2, *values.shape[:-1])
    return low, high
