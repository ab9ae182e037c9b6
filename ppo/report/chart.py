"""Draw series on axes, in one style."""

import io
from pathlib import Path
from typing import Any

import matplotlib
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
}
EVALUATION_STYLE: Any = {"ls": ":", "lw": 1, "marker": "D", "ms": 4, "mfc": "white"}
MOST_MARKERS = 30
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
    axes.set_title(title, parse_math=False, fontsize=11)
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
        color, every = COLORS[k % len(COLORS)], 1 + len(one.x) // MOST_MARKERS
        axes.plot(one.x, one.y, color=color, markevery=every, **EVALUATION_STYLE)
        if one.band:
            low, high = one.band
            axes.vlines(one.x[::every], low[::every], high[::every], color=color, lw=0.8)
    color = COLORS[0] if len(series) == 1 else "gray"
    return {
        "training": Line2D([], [], color=color, lw=1.5),
        "evaluation": Line2D([], [], color=color, **EVALUATION_STYLE),
    }


def add_legend(
    owner: Axes | Figure, lines: list[Line2D], labels: list[str], **options: Any
) -> None:
    legend = owner.legend(lines, ["."] * len(lines), frameon=False, fontsize=9, **options)
    # Set afterwards, or a leading underscore would hide a label and dollars would make it maths.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _axis_name(name: str) -> str:
    return AXIS_NAMES.get(name, name.removeprefix("info_").replace("_", " ").capitalize())
