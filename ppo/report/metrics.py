"""A run's metrics, in memory and as metrics.csv."""

import csv
import io
import math
import os
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ppo.errors import InputError, notice
from ppo.interfaces import Numbers
from ppo.storage.locations import set_aside
from ppo.utils.files import write_atomically

# Control characters, line breaks, lone surrogates, and the outer blanks that readers trim.
UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]|\A\s|\s\Z")
# Where a formula could begin. A spreadsheet that splits lines at semicolons heeds no quotes there.
FORMULA = re.compile(r'(\A|;[\s"]*)(?=[=+@-])')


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
        self._crc: int | None = None  # of all that was written

    def read(self, steps: int) -> None:
        """Take in the rows up to `steps`. Later ones are from work that a kill has undone."""
        fault = ""
        try:
            columns = read_table(self.path)
            for values in zip(*columns.values(), strict=True):
                if (row := dict(zip(columns, values, strict=True)))["steps"] <= steps:
                    self.metrics.append(row)
        except InputError as error:
            fault = f"\n{error}"
        if not len(self.metrics) or self.metrics[-1]["steps"] < steps:
            notice(f"warning: {self.path} lacks some of the run's rows.{fault}{self._set_aside()}")

    def write(self, sync: bool = False) -> None:
        if self._file.is_as_left() and self._ends == self._header_and_last_row():
            self._file.append(data := _lines(self.metrics[self._rows :]), sync)
            self._crc = zlib.crc32(data, self._crc or 0)
        else:
            data = _header(self.metrics.columns) + _lines(self.metrics)
            if self._was_edited(data):
                notice(f"note: {self.path} was changed by another program.{self._set_aside()}")
            self._file.replace(data)
            self._crc = zlib.crc32(data)
        self._rows = len(self.metrics)
        self._ends = self._header_and_last_row()

    def _was_edited(self, data: bytes) -> bool:
        """Whether writing `data` would lose something that this run didn't write."""
        if self._crc is None or not self.path.is_file():
            return False
        found = self.path.read_bytes()
        return zlib.crc32(found) != self._crc and not data.startswith(found)

    def _header_and_last_row(self) -> bytes:
        """Of the lines that are written, the two that `Metrics` may change afterwards."""
        last = self.metrics[self._rows - 1 : self._rows]
        return _header(self.metrics.columns) + _lines(last)

    def _set_aside(self) -> str:
        try:
            if self.path.is_file() and self.path.stat().st_size:
                return f" It is kept as {set_aside(self.path).name}."
        except OSError as error:
            return f" It can't be set aside: {error.strerror}."
        return ""


def read_table(path: Path) -> dict[str, list[float]]:
    """The columns of a metrics.csv, in the order of its steps. An empty cell is NaN.

    It is UTF-8 and begins with `steps`, and the sign after that separates all cells. Every cell is
    checked, since a spreadsheet's 1.500 may show itself as thousands only by a 0,5 elsewhere.
    """
    try:
        text = path.read_bytes().decode("utf-8-sig")
        if not (first := re.match(r'"?steps"?([,;\t]?)', text)):
            raise ValueError("its first column isn't steps")
        lines = csv.reader(io.StringIO(text, ""), delimiter=first[1] or ",", skipinitialspace=True)
        header, *rows = filter(None, lines)
        if len(names := dict.fromkeys(map(column_name, header))) < len(header):
            raise ValueError("two columns have one name")
        if rows and len(rows[-1]) < len(names) and not text.endswith("\n"):
            rows.pop()  # it is still being written
        table = sorted(_numbers(cells, len(names), line) for line, cells in enumerate(rows, 2))
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}.") from None
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"can't read {path}: {error!s:.200}.\n"
            "It must be CSV in UTF-8, with decimal points and no thousands separators."
        ) from None
    return {name: [row[k] for row in table] for k, name in enumerate(names)}


def _numbers(cells: list[str], count: int, line: int) -> list[float]:
    if len(cells) != count:
        raise ValueError(f"line {line} has {len(cells)} cells for {count} names")
    try:
        return [int(cells[0]), *(float(cell or "nan") for cell in cells[1:])]
    except ValueError as error:
        raise ValueError(f"line {line}: {error}") from None


def _header(names: list[str]) -> bytes:
    """A name is quoted if it has any sign that a reader might take for a separator."""
    quoted = ('"' + n.replace('"', '""') + '"' if re.search(r"[^\w./-]", n) else n for n in names)
    return f"{','.join(quoted)}\n".encode()


def _lines(rows: Iterable[Numbers]) -> bytes:
    cells = (["" if math.isnan(value) else str(value) for value in row.values()] for row in rows)
    return "".join(f"{','.join(line)}\n" for line in cells).encode()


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


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else math.nan


def margin_of(values: Sequence[float]) -> float:
    """Half the width of Student's 95% interval for their mean. NaN for fewer than two."""
    if (count := len(values)) < 2:
        return math.nan
    from scipy.special import stdtrit  # slow to import

    error = math.dist(values, [mean(values)] * count) / math.sqrt(count * (count - 1))
    return float(stdtrit(count - 1, 0.975)) * error


def rate_margin(rate: float, trials: int) -> float:
    """To the far end of Wilson's 95% interval, by which ten wins in ten games are no certainty."""
    weight = 1.96**2 / trials
    half = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    return (half + weight * abs(rate - 0.5)) / (1 + weight)


class GrowingFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._left: tuple[int, ...] | None = None

    def is_as_left(self) -> bool:
        """Whether the last write succeeded, and nothing has touched the file since."""
        try:
            return _stamp(self.path.stat()) == self._left
        except OSError:
            return False

    def replace(self, data: bytes) -> None:
        self._left = None
        write_atomically(self.path, data)
        self._left = _stamp(self.path.stat())

    def append(self, data: bytes, sync: bool = False) -> None:
        self._left = None
        with self.path.open("r+b") as file:  # "a" would make a headless file in a lost one's place
            file.seek(0, os.SEEK_END)
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
            self._left = _stamp(os.fstat(file.fileno()))


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def one_line(name: str) -> str:
    """`name`, with Python's escapes for what would break a line or its encoding."""
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1].replace(" ", r"\x20"), name)


def column_name(name: str) -> str:
    """A name that comes back from a spreadsheet as it went in. Such a name is its own."""
    return FORMULA.sub(r"\1'", one_line(name))
