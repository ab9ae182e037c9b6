"""The learning curve in a run's folder."""

from pathlib import Path

import numpy as np

from ppo.errors import describe, notice
from ppo.report.metrics import Metrics
from ppo.report.series import combine


def draw_curve(metrics: Metrics, title: str, path: Path) -> None:
    """A picture is never worth a run, so a failure here is only a warning."""
    try:
        from ppo.report.chart import draw_series, new_chart  # matplotlib is slow to import

        figure, (axes,) = new_chart(size=(7, 4))
        # Fitting the layout to the labels would take as long again as drawing.
        figure.set_layout_engine("none")
        axes.set_position((0.12, 0.13, 0.85, 0.78))
        curve = np.array(metrics["steps"]), np.array(metrics["episode_return"])
        draw_series(axes, [combine([curve], 1)], "steps", "episode_return", title)
        figure.write(path, dpi=110)
    except Exception as error:
        notice(f"warning: {path.name} could not be drawn: {describe(error)}")
