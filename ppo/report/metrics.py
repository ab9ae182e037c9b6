"""A run's metrics, in memory and as metrics.csv."""

import csv
import io
import math
import os
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ppo.errors import InputError, notice
from ppo.interfaces import Numbers
from ppo.report.csv_reader import read_rows
from ppo.utils.files import write_atomically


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
        rows: list[Numbers] = []
        fault = f"{self.path} lacks some of the run's rows."
        try:
            for row in read_rows(self.path):
                if row.get("steps", math.nan) <= steps:
                    rows.append(row)
        except InputError as error:
            fault += f"\n{error}"
        for row in sorted(rows, key=lambda row: row["steps"]):  # a spreadsheet may have sorted it
            self.metrics.append(row)
        if not rows or self.metrics[-1]["steps"] < steps:
            if self.path.is_file() and self.path.stat().st_size:
                kept = self.path.replace(self.path.with_suffix(".old.csv"))
                fault += f" It is kept as {kept.name}."
            notice(f"warning: {fault}")

    def write(self, sync: bool = False) -> None:
        columns, written = self.metrics.columns, self._columns
        self._columns = None  # if this write fails, the next must start over
        if columns != written:
            write_atomically(self.path, self._csv(0, header=True))
        else:
            with self.path.open("ab") as file:
                file.write(self._csv(self._rows))
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        self._columns, self._rows = columns, len(self.metrics)

    def _csv(self, start: int, header: bool = False) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.metrics.columns, lineterminator="\n")
        if header:
            writer.writeheader()
        for row in self.metrics[start:]:
            writer.writerow({name: value for name, value in row.items() if not math.isnan(value)})
        return text.getvalue().encode(errors="replace")


def _typed(name: str, value: float) -> float:
    return int(value) if name == "steps" else value


def mean_by_key(infos: list[Numbers]) -> Numbers:
    """Each key's mean over the infos that have it."""
    keys = dict.fromkeys(key for info in infos for key in info)
    return {key: mean([info[key] for info in infos if key in info]) for key in keys}


def mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan
