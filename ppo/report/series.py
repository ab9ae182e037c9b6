"""Read one metric of runs and sets of seeds, ready to draw."""

import csv
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo.errors import InputError, suggest
from ppo.report.statistics import bootstrap_interval, interquartile_mean
from ppo.storage.locations import METRICS, is_set, newest_run, no_such_run, seed_folders

BAND_POINTS = 200


class Series(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None
    runs: int


def folder_of(source: Any) -> Path:
    """The folder of a `Run`, a `RunSet`, a path, or a file in a run's folder."""
    path = Path(source if isinstance(source, str | os.PathLike) else source.dir).expanduser()
    if not path.exists():
        raise no_such_run(path)
    return path.parent if path.is_file() else path


def run_folders(folder: Path) -> list[Path]:
    """The runs that a folder stands for: itself, its seeds, or the runs directly in it."""
    if (folder / METRICS).is_file():
        return [folder]
    inside = seed_folders(folder) if is_set(folder) else sorted(folder.iterdir())
    if runs := [run for run in inside if (run / METRICS).is_file()]:
        return runs
    deeper = newest_run(folder)
    raise InputError(
        f"{folder} holds no {METRICS}." + (f" Did you mean {deeper}?" if deeper else "")
    )


def read_columns(folder: Path, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
    path = folder / METRICS
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}.") from None
    header, *lines = text.splitlines() or [""]
    # A spreadsheet may have saved it with semicolons or tabs, and decimal commas.
    delimiter = max(",;\t", key=header.count)
    names, *rows = csv.reader([header, *lines], delimiter=delimiter)
    names = [name.strip() for name in names]
    for name in (x, y):
        if name not in names:
            hint = suggest(name, names) or f" It has {', '.join(names):.300}."
            raise InputError(f"{path} has no column {name!r}.{hint}")
    wanted = names.index(x), names.index(y)
    try:
        # A row is short while it is being written.
        cells = [[row[k].strip() for k in wanted] for row in rows if len(row) >= len(names)]
        table = np.array([[float(c.replace(",", ".") or "nan") for c in row] for row in cells])
    except ValueError as error:
        raise InputError(f"{path} has a cell that is not a number: {error}.") from None
    xs, ys = table.reshape(-1, 2).T
    return xs, ys


def combine(curves: list[tuple[np.ndarray, np.ndarray]], smooth: int) -> Series:
    """One run as it is. Several give their interquartile mean, over the range that all cover."""
    known = [(x[np.isfinite(x + y)], y[np.isfinite(x + y)]) for x, y in curves]
    known = [(x, _trailing_mean(y, smooth)) for x, y in known if len(x)]
    if len(known) < 2:
        x, y = known[0] if known else np.zeros((2, 0))
        return Series(x, y, None, len(known))
    first, last = max(x[0] for x, _ in known), min(x[-1] for x, _ in known)
    points = min(BAND_POINTS, max(len(x) for x, _ in known)) if first <= last else 0
    grid = np.linspace(first, last, points)
    table = np.stack([np.interp(grid, x, y) for x, y in known], axis=1)
    band = bootstrap_interval(table) if points else None
    return Series(grid, interquartile_mean(table), band, len(known))


def _trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    if window == 1:
        return values
    ends = np.arange(1, len(values) + 1)
    starts = np.maximum(ends - window, 0)
    sums = np.concatenate([[0], values.cumsum()])
    return (sums[ends] - sums[starts]) / (ends - starts)
