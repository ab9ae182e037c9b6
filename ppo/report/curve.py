"""The learning curve."""

from pathlib import Path

import numpy as np

from ppo.errors import describe, notice
from ppo.files import replacing
from ppo.report.metrics import Metrics


def draw_curve(metrics: Metrics, title: str, path: Path) -> None:
    """A picture is never worth a run, so a failure here is only a warning."""
    try:
        _draw(np.array(metrics["steps"]), np.array(metrics["episode_return"]), title, path)
    except Exception as error:
        notice(f"warning: {path.name} could not be drawn: {describe(error)}")


def _draw(steps: np.ndarray, returns: np.ndarray, title: str, path: Path) -> None:
    # Not pyplot, which would choose a backend and show the figure in a notebook.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 4), dpi=110)
    axes = figure.add_axes((0.12, 0.13, 0.85, 0.78))
    known = np.isfinite(returns)
    axes.plot(steps[known], returns[known], marker="o" if known.sum() < 10 else "")
    if not known.any():
        axes.text(0.5, 0.5, "no episode has ended yet", ha="center", transform=axes.transAxes)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="environment steps", ylabel="mean return of recent episodes")
    axes.set_xlim(0, steps[-1] * 1.01)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png")
