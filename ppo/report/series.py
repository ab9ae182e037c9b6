"""Read one metric of runs, and sum up several seeds so that no single one sways the result."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppo.config import parsing
from ppo.config.settings import parse_value
from ppo.errors import InputError, suggest
from ppo.report.estimates import iqm_estimate
from ppo.report.metrics import column_name, read_table
from ppo.storage.locations import METRICS, is_set, no_such_run, seed_folders
from ppo.utils.files import expand_path

BAND_POINTS = 200
TRAINING, EVALUATION = "episode_return", "eval_return"


class Series(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None


def flattened(runs: Sequence[Any]) -> list[Any]:
    return [one for run in runs for one in (run if isinstance(run, list | tuple) else [run])]


def paths_of(runs: Sequence[Any], purpose: str) -> list[Path]:
    """Each of `runs` is a `Run`, a `RunSet`, a path, or a list of these."""
    paths = [expand_path(parse_value("a run", source, parsing.path)) for source in flattened(runs)]
    if not paths:
        raise InputError(f"name at least one run to {purpose}.")
    for path in paths:
        if not path.exists():
            raise no_such_run(path)
    return paths


def labels_for(paths: list[Path], given: Sequence[str] | None) -> list[str]:
    """Those given, or else the paths without the folders that they share."""
    if given is None:
        full = [path.resolve() for path in paths]
        shared = os.path.commonpath([path.parent for path in full])
        return [str(path.relative_to(shared)) for path in full]
    labels = [given] if isinstance(given, str) else list(map(str, given))
    if len(labels) != len(paths):
        listed = ", ".join(map(str, paths))
        raise InputError(f"got {len(labels)} labels for {len(paths)} runs: {listed:.300}.")
    return labels


def run_groups(folder: Path, sign: str, depth: int = 3) -> dict[Path, list[Path]]:
    """The folders that stand for runs, with those runs. A run is known by its file `sign`.

    That is a run, a set, or a folder with runs and no sets directly in it. Any other folder, such
    as checkpoints/, stands for those inside it.
    """
    if (folder / sign).is_file():
        return {folder: [folder]}
    inside = seed_folders(folder) if is_set(folder) else sorted(folder.glob("[!.]*/"))
    runs = [path for path in inside if os.path.isfile(path / sign)]
    if runs and not any(map(is_set, inside)):
        return {folder: runs}
    deeper = (run_groups(path, sign, depth - 1) for path in inside if depth)
    return dict(group for groups in deeper for group in groups.items())


def read_columns(folder: Path, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
    table, y = read_table(folder / METRICS), column_name(y)
    for name in {x, y} - table.keys():
        hint = suggest(name, table) or f" It has {', '.join(table):.300}."
        raise InputError(f"{folder / METRICS} has no column {name!r}.{hint}")
    return np.array(table[x], float), np.array(table[y], float)


def read_evaluations(runs: list[Path], x: str) -> Series:
    """The scores during training, of those runs that have any."""
    tables = (read_table(run / METRICS) for run in runs)
    scored = [(np.array(t[x]), np.array(t[EVALUATION])) for t in tables if EVALUATION in t]
    return combine(scored, 1)


def combine(curves: list[tuple[np.ndarray, np.ndarray]], smooth: int) -> Series:
    """One run as it is. Several give their interquartile mean, over the range that all cover."""
    known = [(x[np.isfinite(x + y)], y[np.isfinite(x + y)]) for x, y in curves]
    known = [(x, _trailing_mean(y, smooth)) for x, y in known if len(x)]
    if len(known) < 2:
        x, y = known[0] if known else np.zeros((2, 0))
        return Series(x, y, None)
    first, last = max(x[0] for x, _ in known), min(x[-1] for x, _ in known)
    if first > last:
        return Series(np.zeros(0), np.zeros(0), None)
    grid = np.linspace(first, last, min(BAND_POINTS, max(len(x) for x, _ in known)))
    table = np.stack([np.interp(grid, x, y) for x, y in known], axis=1)
    middle, margin = np.transpose(list(map(iqm_estimate, table.tolist())))
    return Series(grid, middle, (middle - margin, middle + margin))


def _trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    counts = np.minimum(np.arange(1, len(values) + 1), window)
    return np.convolve(values, np.ones(counts[-1]))[: len(values)] / counts
