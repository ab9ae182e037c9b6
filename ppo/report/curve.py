"""The learning curve in a run's folder."""

from pathlib import Path

import numpy as np

from ppo.errors import describe, notice
from ppo.report.metrics import Metrics
from ppo.report.series import EVALUATION, TRAINING, combine


def draw_curve(metrics: Metrics, title: str, path: Path) -> None:
    """A picture is never worth a run, so a failure here is only a warning."""
    try:
        from ppo.report import chart  # matplotlib is slow to import

        figure, (axes,) = chart.new_chart(size=(7, 4))
        # Fitting the layout to the labels would take as long again as drawing.
        figure.set_layout_engine("none")
        axes.set_position((0.12, 0.13, 0.85, 0.78))
        steps = np.array(metrics["steps"])
        returns = combine([(steps, np.array(metrics[TRAINING]))], 1)
        chart.draw_series(axes, [returns], "steps", TRAINING, title)
        scores = [(steps, np.array(metrics[EVALUATION]))] if EVALUATION in metrics.columns else []
        if kinds := chart.draw_evaluations(axes, [combine(scores, 1)]):
            chart.add_legend(axes, list(kinds.values()), list(kinds))
        figure.write(path, dpi=110)
    except Exception as error:
        notice(f"warning: {path.name} could not be drawn: {describe(error)}")
