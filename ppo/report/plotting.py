"""Compare runs and sets of seeds in one picture."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.lines import Line2D

from ppo.config.parsing import choice, count
from ppo.config.settings import parse_value
from ppo.errors import InputError
from ppo.interfaces import PathLike
from ppo.report import chart
from ppo.report.series import (
    TRAINING,
    combine,
    labels_for,
    paths_of,
    read_columns,
    read_evaluations,
    run_groups,
)
from ppo.storage.locations import CONFIG, METRICS, env_label, holds_no
from ppo.storage.settings_file import read_settings
from ppo.utils.files import output_file

FORMATS = ".png", ".svg", ".pdf"
METRIC_NAMES = {"return": "episode_return", "reward": "episode_return", "length": "episode_length"}
BAND = "Line: interquartile mean of {} runs. Band: its 95% confidence interval."
LEGEND_INSIDE = 4  # with more entries it would cover the curves


def plot(
    *runs: Any,
    metric: str | Sequence[str] = "episode_return",
    x: str = "steps",
    labels: Sequence[str] | None = None,
    title: str | None = None,
    smooth: int = 1,
    out: PathLike | None = None,
) -> chart.Chart:
    """A matplotlib figure with a line for each run, and a panel for each metric.

    A set of seeds, or any folder of runs, gives their interquartile mean, with its 95% interval as
    a band. A folder of sets gives a line for each.
    Scores from `eval_every` are drawn beside the training return.
    `smooth` averages over so many updates. `out` names a PNG, SVG or PDF file to write.
    """
    x = parse_value("x", x, choice("steps", "seconds"))
    smooth = parse_value("smooth", smooth, count(1))
    path = None if out is None else output_file(out, FORMATS)
    found = [line for top in paths_of(runs, "plot") for line in _groups(top).items()]
    names, groups = labels_for([line[0] for line in found], labels), [line[1] for line in found]
    if labels is None:
        pairs = zip(names, map(len, groups), strict=True)
        names = [name + f" ({size} runs)" * (size > 1) for name, size in pairs]
    asked = [metric] if isinstance(metric, str) else metric
    metrics = [METRIC_NAMES.get(name, name) for name in asked]
    columns = min(len(metrics), 3)
    figure, panels = chart.new_chart(-(-len(metrics) // columns), columns)
    heading = _shared_env(groups) if title is None else title
    kinds: dict[str, Line2D] = {}
    for axes, name in zip(panels, metrics, strict=False):
        series = [combine([read_columns(run, x, name) for run in g], smooth) for g in groups]
        lines = chart.draw_series(axes, series, x, name, heading)
        if name == TRAINING:
            kinds = chart.draw_evaluations(axes, [read_evaluations(group, x) for group in groups])
        chart.limit_bands(axes)
    for axes in panels[len(metrics) :]:
        axes.remove()
    if not (labels or len(names) > 1 or len(groups[0]) > 1):
        lines, names = [], []
    else:
        kinds.pop("training", None)  # each name stands beside such a line already
    entries = [*lines, *kinds.values()], [*names, *kinds]
    if len(names) + len(kinds) > LEGEND_INSIDE:
        chart.add_legend(figure, *entries, loc="outside lower center", ncols=2 * columns)
    elif names or kinds:
        chart.add_legend(panels[metrics.index(TRAINING) if kinds else 0], *entries)
    if sizes := sorted({len(group) for group in groups} - {1}):
        figure.suptitle(BAND.format(" or ".join(map(str, sizes))), fontsize=8, color="dimgray")
    if path:
        figure.write(path)
    return figure


def _groups(path: Path) -> dict[Path, list[Path]]:
    folder = path.parent if path.is_file() else path
    if found := run_groups(folder, METRICS):
        return found
    raise holds_no(folder, METRICS)


def _shared_env(groups: list[list[Path]]) -> str:
    names = set()
    for group in groups:
        with contextlib.suppress(InputError, KeyError):
            names.add(env_label(read_settings(group[0] / CONFIG)["env"]))
    return names.pop() if len(names) == 1 else ""
