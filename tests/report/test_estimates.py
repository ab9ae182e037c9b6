"""Intervals, against SciPy's and against the truth in simulations."""

import numpy as np
import pytest
from scipy import stats

from ppo.report.estimates import chance_of_beating, iqm_estimate, mean_estimate


def trimmed(values, axis=-1):
    return stats.trim_mean(values, 0.25, axis)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 8, 11])
def test_scores_and_intervals_are_scipys(count):
    values = np.random.default_rng(count).lognormal(size=count).tolist()
    students = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_estimate(values).interval == pytest.approx(students)
    resampled = stats.bootstrap([values], trimmed, method="percentile", random_state=1)
    margin = stats.t.ppf(0.975, count - 1) * resampled.standard_error * (count / (count - 1)) ** 0.5
    found = iqm_estimate(values)
    assert found.value == pytest.approx(trimmed(values))
    assert found.margin == pytest.approx(margin, rel=0.06)
    assert iqm_estimate(values[::-1]) == pytest.approx(found)


def test_one_value_has_no_interval_and_one_poor_seed_widens_that_of_perfect_ones():
    assert str(iqm_estimate([3.0])) == "3 ± ?" and str(iqm_estimate([])) == "-"
    assert iqm_estimate([0.1] * 5).margin == 0 and iqm_estimate([500] * 4 + [100]).margin > 100


@pytest.mark.parametrize("count", [2, 3, 4, 5, 10])
@pytest.mark.parametrize("kind", ["normal", "lognormal"])
def test_the_interval_over_seeds_holds_the_truth(kind, count):
    draw = getattr(np.random.default_rng(count + 100), kind)
    truth = trimmed(draw(size=100_000))
    found = [iqm_estimate(row) for row in draw(size=(400, count)).tolist()]
    assert 0.9 <= np.mean([abs(one.value - truth) <= one.margin for one in found]) < 0.995


def test_the_chance_of_beating_is_mann_and_whitneys():
    rng = np.random.default_rng(0)
    for _ in range(20):
        ours, theirs = (rng.integers(4, size=rng.integers(1, 9)).tolist() for _ in range(2))
        chance, (low, high) = chance_of_beating(ours, theirs)
        wins = stats.mannwhitneyu(ours, theirs, method="asymptotic").statistic
        assert low <= chance == pytest.approx(wins / len(ours) / len(theirs)) and chance <= high
        assert chance_of_beating(theirs, ours)[1] == pytest.approx((1 - high, 1 - low), abs=2e-4)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_seeds_that_all_win_exclude_even_odds_just_where_the_exact_test_does(count):
    ours, theirs = range(10, 10 + count), range(count)
    is_significant = stats.mannwhitneyu(ours, theirs, method="exact").pvalue < 0.05
    assert (chance_of_beating(ours, theirs)[1][0] > 0.5) == is_significant


@pytest.mark.parametrize(
    "sizes, gap, width", [((3, 3), 0, 1), ((5, 5), 1, 1), ((3, 10), 1, 4), ((30, 30), 2.5, 1)]
)
def test_the_interval_of_the_chance_holds_the_truth(sizes, gap, width):
    rng, truth = np.random.default_rng(7), stats.norm.cdf(gap / np.hypot(1, width))
    pairs = ((rng.normal(gap, width, sizes[0]), rng.normal(size=sizes[1])) for _ in range(300))
    intervals = [chance_of_beating(*pair)[1] for pair in pairs]
    assert np.mean([low <= truth <= high for low, high in intervals]) >= 0.92
