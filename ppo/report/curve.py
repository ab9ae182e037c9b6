"""A run's curves: the picture in its folder, and the one that grows in a notebook."""

import contextlib
import importlib
import io
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ppo.errors import describe, notice, notice_once
from ppo.report.metrics import Metrics
from ppo.report.progress import shown_columns
from ppo.report.series import EVALUATION, TRAINING, Series, combine
from ppo.utils.importing import loading_libraries

if TYPE_CHECKING:
    from ppo.report.chart import Chart

# A notebook's curve is drawn this often, or less often where that would take more of the time.
REDRAW_SECONDS, REDRAW_SHARE = 2.0, 0.05


def draw_curve(metrics: Metrics, title: str, path: Path) -> None:
    """A picture is never worth a run, so a failure here is only a warning."""
    try:
        _dashboard(metrics, title).write(path, dpi=110)
    except Exception as error:
        notice(f"warning: {path.name} could not be drawn: {describe(error)}")


class NotebookCurve:
    """One output of the cell, which each new picture replaces."""

    def __init__(self, metrics: Metrics, title: str) -> None:
        # Now, or its slow import would count as the first drawing's time, and put off the second.
        with contextlib.suppress(ImportError):  # which drawing then reports
            importlib.import_module("ppo.report.chart")
        self._metrics, self._title, self._rows = metrics, title, 0
        display = sys.modules["IPython"].display.display
        self._output = display({"text/plain": ""}, raw=True, display_id=True)
        self._due_at = time.monotonic() + REDRAW_SECONDS

    def draw_if_due(self) -> None:
        if (began := time.monotonic()) >= self._due_at:
            self.draw()
            now = time.monotonic()
            self._due_at = now + max(REDRAW_SECONDS, (now - began) / REDRAW_SHARE)

    def draw(self) -> None:
        if len(self._metrics) == self._rows:
            return
        self._rows = len(self._metrics)
        try:
            _dashboard(self._metrics, self._title).savefig(
                image := io.BytesIO(), format="png", dpi=90
            )
            self._output.update({"image/png": image.getvalue(), "text/plain": "curves"}, raw=True)
        except Exception as error:
            notice_once(f"warning: the curves could not be drawn: {describe(error)}")


def _dashboard(metrics: Metrics, title: str) -> "Chart":
    with loading_libraries():
        from ppo.report import chart  # matplotlib is slow to import

    def series(name: str) -> list[Series]:
        known = [(steps, np.array(metrics[name]))] if name in metrics.columns else []
        return [combine(known, 1)]

    steps = np.array(metrics["steps"])
    names = [name for name in shown_columns(metrics.columns) if name != EVALUATION]
    figure, large, small = chart.new_dashboard(len(names))
    chart.draw_series(large, series(TRAINING), "steps", TRAINING, title)
    if kinds := chart.draw_evaluations(large, series(EVALUATION)):
        chart.add_legend(large, list(kinds.values()), list(kinds))
    for axes, name in zip(small, names, strict=True):
        chart.draw_small(axes, series(name), name)
    for axes in (large, *small):
        axes.set_xlim(0, 1.02 * steps[-1])
    return figure
