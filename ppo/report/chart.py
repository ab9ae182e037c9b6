"""Draw series on axes, in one style."""

import io
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

# Not pyplot, which would choose a backend and keep every figure alive.
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from ppo.report.series import Series
from ppo.utils.files import replacing

# Okabe and Ito's colors, which the color-blind can tell apart.
COLORS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
DASHES = "-", "--", ":", "-."
AXIS_NAMES = {
    "steps": "Environment steps",
    "seconds": "Seconds of training",
    "episode_return": "Episode return",
    "eval_return": "Evaluation return",
    "kl": "KL divergence",
    "lr": "Learning rate",
    "info_is_success": "Success rate",
    "info_success": "Success rate",
    "win_rate_random": "Win rate vs random",
    "loss_rate_random": "Loss rate vs random",
    "win_rate_pool": "Win rate vs pool",
    "loss_rate_pool": "Loss rate vs pool",
}
EVALUATION_STYLE: Any = {"ls": ":", "lw": 1, "marker": "D", "ms": 4, "mfc": "white"}
MAX_MARKERS = 30
SMALL_IN_A_ROW, SMALL_TITLE_LETTERS = 4, 24
# Text stays text in an SVG, and a PDF gets the TrueType fonts that publishers ask for.
FILE_STYLE: Any = {"svg.fonttype": "none", "pdf.fonttype": 42}


class Chart(Figure):
    """A figure that shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()

    def write(self, path: Path, dpi: int = 300) -> None:
        try:
            with replacing(path) as temporary, matplotlib.rc_context(FILE_STYLE):
                self.savefig(temporary, format=path.suffix[1:].lower(), dpi=dpi)
        except OSError as error:
            error.filename = str(path)  # it names the temporary file, or none
            raise


def new_chart(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.5, 3.6)
) -> tuple[Chart, list[Axes]]:
    figure = Chart(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def new_dashboard(count: int) -> tuple[Chart, Axes, list[Axes]]:
    """A large panel over `count` small ones.

    Their places are fixed, in inches: fitting them to the labels takes as long again as drawing.
    """
    rows = -(-count // SMALL_IN_A_ROW)
    columns = -(-count // rows) if rows else 1
    width, height, pitch = 9.0, 3.7 + 1.75 * rows, 8.7 / columns
    figure = Chart(figsize=(width, height))
    figure.set_layout_engine("none")

    def panel(left: float, top: float, wide: float, high: float) -> Axes:
        return figure.add_axes(
            (left / width, 1 - (top + high) / height, wide / width, high / height)
        )

    large = panel(0.8, 0.4, 8.0, 2.7)
    places = [(0.8 + k % columns * pitch, 4.0 + k // columns * 1.75) for k in range(count)]
    return figure, large, [panel(*place, pitch - 0.7, 1.1) for place in places]


def draw_small(axes: Axes, series: list[Series], y: str) -> None:
    """A panel of a dashboard, whose large one names the steps' axis for all."""
    name = _axis_name(y)
    title = name if len(name) <= SMALL_TITLE_LETTERS else f"{name[: SMALL_TITLE_LETTERS - 1]}\u2026"
    draw_series(axes, series, "steps", y, "")
    axes.set(xlabel="", ylabel="")
    axes.set_title(title, parse_math=False, fontsize=9.5, y=1)
    axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:.4g}")
    axes.tick_params(labelsize=8)
    if y == "explained_variance":  # one early value far below zero would flatten the rest
        axes.set_ylim(max(axes.get_ylim()[0], -1.0) if axes.get_ylim()[1] > 0 else None, 1.05)


def draw_series(axes: Axes, series: list[Series], x: str, y: str, title: str) -> list[Line2D]:
    """Returns the lines, for a legend."""
    lines = []
    for k, one in enumerate(series):
        color, dashes = COLORS[k % len(COLORS)], DASHES[k // len(COLORS) % len(DASHES)]
        marker = "o" if len(one.x) < 10 else ""
        lines += axes.plot(one.x, one.y, color=color, ls=dashes, lw=1.5, marker=marker, ms=4)
        if one.band:
            axes.fill_between(one.x, *one.band, color=color, alpha=0.18, lw=0)
    if not any(len(one.x) for one in series):
        axes.text(0.5, 0.5, "no values yet", ha="center", transform=axes.transAxes)
    axes.set_title(title, parse_math=False, fontsize=11, y=1)  # a given place is quicker to draw
    axes.set_xlabel(_axis_name(x), parse_math=False)
    axes.set_ylabel(_axis_name(y), parse_math=False)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    if x == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, lw=0.6)
    return lines


def draw_evaluations(axes: Axes, series: list[Series]) -> dict[str, Line2D]:
    """Add each run's scores in its color. Returns the entries for a legend, if there are scores."""
    if not any(len(one.x) for one in series):
        return {}
    for k, one in enumerate(series):
        color, every = COLORS[k % len(COLORS)], 1 + len(one.x) // MAX_MARKERS
        axes.plot(one.x, one.y, color=color, markevery=every, **EVALUATION_STYLE)
        if one.band:
            low, high = one.band
            axes.vlines(one.x[::every], low[::every], high[::every], color=color, lw=0.8)
    color = COLORS[0] if len(series) == 1 else "gray"
    return {
        "training": Line2D([], [], color=color, lw=1.5),
        "evaluation": Line2D([], [], color=color, **EVALUATION_STYLE),
    }


def limit_bands(axes: Axes) -> None:
    """Two or three seeds have bands so wide that they would flatten the lines."""
    values = np.concatenate([line.get_ydata() for line in axes.lines])
    if len(values) and (room := np.ptp(values) / 2):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, values.min() - room), min(high, values.max() + room))


def add_legend(
    owner: Axes | Figure, lines: list[Line2D], labels: list[str], **options: Any
) -> None:
    legend = owner.legend(lines, ["."] * len(lines), frameon=False, fontsize=9, **options)
    # Set afterwards, or a leading underscore would hide a label and dollars would make it maths.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _axis_name(name: str) -> str:
    words = name.removeprefix("info_").replace("_", " ")
    return AXIS_NAMES.get(
        name, words.capitalize() if words.isascii() and words.islower() else words
    )
