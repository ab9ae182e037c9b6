"""Each printed mean has its 95% margin."""

import numpy as np
import pytest
from conftest import SMALL
from scipy import stats

import ppo
from ppo.report.metrics import margin_of, rate_margin
from ppo.report.progress import mean_with_margin, rate_with_margin, with_margin


@pytest.mark.parametrize("count", [2, 3, 10, 200])
def test_margins_are_scipys(count):
    values = np.random.default_rng(count).normal(-60, 30, count).tolist()
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert margin_of(values) == pytest.approx((high - low) / 2)
    for wins in (0, 1, count // 2, count):
        low, high = stats.binomtest(wins, count).proportion_ci(method="wilson")
        rate = wins / count
        assert rate_margin(rate, count) == pytest.approx(max(rate - low, high - rate), rel=1e-3)


def test_a_mean_has_the_digits_that_its_margin_allows():
    assert with_margin(-57.49, 22.2) == "-57 ± 22" and with_margin(0.5, 0.01234) == "0.500 ± 0.012"
    assert mean_with_margin([0.1] * 7) == "0.1 ± 0" and mean_with_margin([3.5]) == "3.5 ± ?"
    assert mean_with_margin([]) == "-" and rate_with_margin(1, 100) == "100% ± 4%"


def test_the_closing_score_has_its_margin(no_curve, capsys):
    run = ppo.train("CartPole-v1", **SMALL | {"steps": 64, "eval_episodes": 8, "quiet": False})
    line = next(line for line in capsys.readouterr().out.splitlines() if "fresh episodes" in line)
    shown, margin = map(float, line.partition(": ")[2].removesuffix(" (95% interval)").split(" ± "))
    low, high = stats.ttest_1samp(run.eval_returns, 0).confidence_interval()
    assert (shown - margin, shown + margin) == pytest.approx((low, high), abs=margin / 10)
