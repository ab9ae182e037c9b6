"""A run's figures, in memory and as metrics.csv."""

import csv
import io
import math
import os
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ppo.errors import notice
from ppo.utils.files import write_atomically


class Metrics:
    """One row an update. `metrics[-1]` is a row as a dict, and `metrics["kl"]` a column."""

    def __init__(self) -> None:
        self._columns: dict[str, array[float]] = {}  # eight bytes a figure, however long the run

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def __len__(self) -> int:
        return len(self._columns.get("steps", ()))

    def __iter__(self) -> Iterator[dict[str, float]]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return [_typed(key, value) for value in self._columns[key]]
        rows = range(len(self))[key]
        if isinstance(rows, range):
            return [self[i] for i in rows]
        return {name: _typed(name, column[rows]) for name, column in self._columns.items()}

    def __repr__(self) -> str:
        return f"Metrics({len(self)} rows of {', '.join(self._columns)})"

    def append(self, row: Mapping[str, float], most_columns: float = math.inf) -> None:
        length = len(self)
        for name in row:
            if name not in self._columns and len(self._columns) < most_columns:
                self._columns[name] = array("d", [math.nan]) * length
        for name, column in self._columns.items():
            column.append(row.get(name, math.nan))


class MetricsFile:
    """Keeps a file up with the metrics: by appending, or whole when that can't be trusted."""

    def __init__(self, path: Path, metrics: Metrics) -> None:
        self.path, self.metrics = path, metrics
        self._columns: list[str] | None = None
        self._rows = 0

    def read(self, steps: int) -> None:
        """Take in the rows up to `steps`. Later ones are from work that a kill has undone."""
        try:
            text = self.path.read_text(encoding="utf-8-sig", errors="replace")
        except FileNotFoundError:
            text = ""
        rows = csv.DictReader(io.StringIO(text))
        try:
            while not len(self.metrics) or self.metrics[-1]["steps"] < steps:
                row = {name: float(cell or "nan") for name, cell in next(rows).items()}
                if not row["steps"] <= steps:
                    raise ValueError
                self.metrics.append(row)
        except (StopIteration, ValueError, TypeError, KeyError, csv.Error):
            kept = self.path.with_suffix(".old.csv")
            if text:
                self.path.replace(kept)
            aside = f"; it is kept as {kept.name}" if text else ""
            notice(f"warning: {self.path} lacks some of the run's rows{aside}.")

    def write(self, sync: bool = False) -> None:
        columns, written = self.metrics.columns, self._columns
        self._columns = None  # if this write fails, the next must start over
        if columns != written:
            write_atomically(self.path, _csv([columns, *self._cells(0)]))
        else:
            with self.path.open("ab") as file:
                file.write(_csv(self._cells(self._rows)))
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        self._columns, self._rows = columns, len(self.metrics)

    def _cells(self, start: int) -> list[list[Any]]:
        rows = self.metrics[start:]
        return [["" if math.isnan(value) else value for value in row.values()] for row in rows]


def _csv(rows: list[list[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="replace")


def _typed(name: str, value: float) -> float:
    return int(value) if name == "steps" else value


def mean_by_key(infos: list[dict[str, float]]) -> dict[str, float]:
    """Each key's mean over the infos that have it."""
    gathered: dict[str, list[float]] = {}
    for info in infos:
        for key, value in info.items():
            gathered.setdefault(key, []).append(value)
    return {key: mean(values) for key, values in gathered.items()}


def mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan
