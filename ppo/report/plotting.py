"""Compare runs and sets of seeds in one picture."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.lines import Line2D

from ppo.config.parsing import choice, count
from ppo.config.settings import parse_value
from ppo.errors import InputError
from ppo.interfaces import PathLike
from ppo.report.chart import Chart, add_legend, draw_evaluations, draw_series, new_chart
from ppo.report.series import (
    TRAINING,
    combine,
    folder_of,
    line_folders,
    read_columns,
    read_evaluations,
    run_folders,
)
from ppo.storage.locations import CONFIG, env_label
from ppo.storage.settings_file import read_settings
from ppo.utils.files import check_writable, expand_path

FORMATS = ".png", ".svg", ".pdf"
METRIC_NAMES = {"return": "episode_return", "reward": "episode_return", "length": "episode_length"}
LEGEND_INSIDE = 4  # with more entries it would cover the curves


def plot(
    *runs: Any,
    metric: str | Sequence[str] = "episode_return",
    x: str = "steps",
    labels: Sequence[str] | None = None,
    title: str | None = None,
    smooth: int = 1,
    out: PathLike | None = None,
) -> Chart:
    """A matplotlib figure with a line for each run, and a panel for each metric.

    A set of seeds, or any folder of runs, gives their interquartile mean with a 95% bootstrap band.
    A folder of sets gives a line for each.
    Scores from `eval_every` are drawn beside the training return.
    `smooth` averages over so many updates. `out` names a PNG, SVG or PDF file to write.
    """
    sources = [one for run in runs for one in (run if isinstance(run, list | tuple) else [run])]
    if not sources:
        raise InputError("name at least one run to plot.")
    x = parse_value("x", x, choice("steps", "seconds"))
    smooth = parse_value("smooth", smooth, count(1))
    path = None if out is None else _checked_path(out)
    folders = [line for top in map(folder_of, sources) for line in line_folders(top) or [top]]
    groups = [run_folders(folder) for folder in folders]
    names = _labels(folders, groups, labels)
    asked = [metric] if isinstance(metric, str) else metric
    metrics = [METRIC_NAMES.get(name, name) for name in asked]
    columns = min(len(metrics), 3)
    figure, panels = new_chart(-(-len(metrics) // columns), columns)
    heading = _shared_env(groups) if title is None else title
    kinds: dict[str, Line2D] = {}
    for axes, name in zip(panels, metrics, strict=False):
        series = [combine([read_columns(run, x, name) for run in g], smooth) for g in groups]
        lines = draw_series(axes, series, x, name, heading)
        if name == TRAINING:
            kinds = draw_evaluations(axes, [read_evaluations(group, x) for group in groups])
    for axes in panels[len(metrics) :]:
        axes.remove()
    if not (labels or len(names) > 1 or len(groups[0]) > 1):
        lines, names = [], []
    else:
        kinds.pop("training", None)  # each name stands beside such a line already
    entries = [*lines, *kinds.values()], [*names, *kinds]
    if len(names) + len(kinds) > LEGEND_INSIDE:
        add_legend(figure, *entries, loc="outside lower center", ncols=2 * columns)
    elif names or kinds:
        add_legend(panels[metrics.index(TRAINING) if kinds else 0], *entries)
    if path:
        figure.write(path)
    return figure


def _checked_path(out: PathLike) -> Path:
    path = expand_path(out)
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--out needs a name that ends in {' or '.join(FORMATS)}, not {out!s}.")
    check_writable(path)
    return path


def _labels(
    folders: list[Path], groups: list[list[Path]], given: Sequence[str] | None
) -> list[str]:
    if given is not None:
        given = [given] if isinstance(given, str) else list(given)
        if len(given) != len(folders):
            listed = ", ".join(map(str, folders))
            raise InputError(f"got {len(given)} labels for {len(folders)} runs: {listed:.300}.")
        return list(map(str, given))
    full = [folder.resolve() for folder in folders]
    shared = os.path.commonpath([folder.parent for folder in full])
    return [
        str(folder.relative_to(shared)) + (f" ({len(group)} runs)" if len(group) > 1 else "")
        for folder, group in zip(full, groups, strict=True)
    ]


def _shared_env(groups: list[list[Path]]) -> str:
    names = set()
    for group in groups:
        with contextlib.suppress(InputError, KeyError):
            names.add(env_label(read_settings(group[0] / CONFIG)["env"]))
    return names.pop() if len(names) == 1 else ""
