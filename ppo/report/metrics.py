"""A run's metrics, in memory and as metrics.csv."""

import csv
import io
import itertools
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ppo.errors import InputError, notice
from ppo.interfaces import Numbers
from ppo.report.csv_reader import read_rows
from ppo.report.growing_file import GrowingFile
from ppo.report.names import column_name


class Metrics:
    """One row an update. `metrics[-1]` is a row as a dict, and `metrics["kl"]` a column."""

    def __init__(self) -> None:
        self._columns: dict[str, array[float]] = {}  # eight bytes a value, however long the run

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def __len__(self) -> int:
        return len(self._columns.get("steps", ()))

    def __iter__(self) -> Iterator[Numbers]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return [_typed(key, value) for value in self._columns[column_name(key)]]
        rows = range(len(self))[key]
        if isinstance(rows, range):
            return [self[i] for i in rows]
        return {name: _typed(name, column[rows]) for name, column in self._columns.items()}

    def __repr__(self) -> str:
        return f"Metrics({len(self)} rows of {', '.join(self._columns)})"

    def append(self, row: Mapping[str, float]) -> None:
        for column in self._columns.values():
            column.append(math.nan)
        self._columns.setdefault("steps", array("d", [math.nan]))
        for name, value in row.items():
            if name in self._columns:
                self._columns[name][-1] = value
            else:
                self.set_last(name, value)

    def set_last(self, name: str, value: float) -> None:
        """Set a cell of the last row. A new column is empty in the rows before."""
        if not len(self):
            raise IndexError("there are no rows yet")
        name = column_name(name)
        if name not in self._columns:
            self._columns[name] = array("d", [math.nan]) * len(self)
        self._columns[name][-1] = value


class MetricsFile:
    """Keeps a file up with the metrics: by appending, or whole when that can't be trusted."""

    def __init__(self, path: Path, metrics: Metrics) -> None:
        self.path, self.metrics = path, metrics
        self._file = GrowingFile(path)
        self._rows, self._ends = 0, b""

    def read(self, steps: int) -> None:
        """Take in the rows up to `steps`. Later ones are from work that a kill has undone."""
        rows: list[Numbers] = []
        fault = ""
        try:
            for row in read_rows(self.path):
                if 0 <= row.get("steps", math.nan) <= steps:
                    rows.append(row)
        except InputError as error:
            fault = f"\n{error}"
        for row in sorted(rows, key=lambda row: row["steps"]):  # a spreadsheet may have sorted it
            self.metrics.append(row)
        if fault or not rows or self.metrics[-1]["steps"] < steps:
            notice(f"warning: {self.path} lacks some of the run's rows.{fault}{self._set_aside()}")

    def write(self, sync: bool = False) -> None:
        if self._file.is_as_left() and self._ends == self._header_and_last_row():
            self._file.append(_csv(map(_cells, self.metrics[self._rows :])), sync)
        else:
            self._file.replace(_csv([self.metrics.columns]) + _csv(map(_cells, self.metrics)))
        self._rows = len(self.metrics)
        self._ends = self._header_and_last_row()

    def _header_and_last_row(self) -> bytes:
        """Of the lines that are written, the two that `Metrics` may change afterwards."""
        last = self.metrics[self._rows - 1 : self._rows]
        return _csv([self.metrics.columns, *map(_cells, last)])

    def _set_aside(self) -> str:
        """Move the file to a name that nothing has, and say which."""
        endings = itertools.chain([".old.csv"], (f".old-{k}.csv" for k in itertools.count(2)))
        free = next(p for p in map(self.path.with_suffix, endings) if not os.path.lexists(p))
        try:
            if self.path.is_file() and self.path.stat().st_size:
                return f" It is kept as {self.path.rename(free).name}."
        except OSError as error:
            return f" It can't be kept as {free.name}: {error.strerror}."
        return ""


def _cells(row: Numbers) -> list[float | None]:
    return [None if math.isnan(value) else value for value in row.values()]


def _csv(lines: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


def _typed(name: str, value: float) -> float:
    return int(value) if name == "steps" else value


def mean_by_key(infos: list[Numbers]) -> Numbers:
    """Each key's mean over the infos that have it."""
    totals, counts = defaultdict[str, float](float), defaultdict[str, int](int)
    for info in infos:
        for key, value in info.items():
            totals[key] += value
            counts[key] += 1
    return {key: total / counts[key] for key, total in totals.items()}


def mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan
