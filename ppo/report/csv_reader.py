"""Read metrics.csv, as a run wrote it or as a spreadsheet saved it again."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from ppo.config.files import decode
from ppo.errors import InputError, suggest
from ppo.interfaces import Numbers
from ppo.report.names import column_name

NUMERAL = re.compile(r"[-+\d.,eE]+")
GROUPED = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # 2,048 may be about two, or two thousand


def read_rows(path: Path, *wanted: str) -> Iterator[Numbers]:
    """The `wanted` columns of each row, or all. An empty cell is NaN."""
    names, rows = _read_table(path)
    columns = {name: _column(path, names, name) for name in wanted or filter(None, names)}
    numerals = "".join(cell for cells in rows for cell in cells if NUMERAL.fullmatch(cell))
    mixed = "." in numerals and "," in numerals  # so one of the two may mark thousands
    for line, cells in enumerate(rows, 2):
        cells += [""] * (len(names) - len(cells))
        try:
            if any(cells[len(names) :]):
                raise ValueError("it has more cells than there are names")
            if any(cells):
                yield {n: _number(cells[k], mixed or n == "steps") for n, k in columns.items()}
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}.") from None


def read_names(path: Path) -> list[str]:
    return _read_table(path)[0]


def _read_table(path: Path) -> tuple[list[str], list[list[str]]]:
    try:
        text = decode(path.read_bytes())
        # The one after the first name: later names are the user's, and may hold any punctuation.
        if not (first := re.match(r"[^\r\n]*?([,;\t])", text)):
            raise csv.Error("it has no comma, semicolon or tab")
        lines = csv.reader(io.StringIO(text, ""), delimiter=first[1], skipinitialspace=True)
        header, *rows = ([cell.strip() for cell in cells] for cells in lines)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}.") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a table with names in its first line: {error}.") from None
    if rows and len(rows[-1]) < len(header) and not text.endswith("\n"):
        rows.pop()  # it is still being written
    return list(map(column_name, header)), rows


def _column(path: Path, names: list[str], name: str) -> int:
    if name not in names:
        hint = suggest(name, names) or f" It has {', '.join(names):.300}."
        raise InputError(f"{path} has no column {name!r}.{hint}")
    if names.count(name) > 1:
        raise InputError(f"{path} has more than one column {name!r}.")
    return names.index(name)


def _number(cell: str, may_be_grouped: bool) -> float:
    if may_be_grouped and GROUPED.fullmatch(cell):
        raise ValueError(f"{cell} is ambiguous: save the file without thousands separators")
    try:
        return float(cell.replace(",", ".") or "nan")
    except ValueError:
        raise ValueError(f"{cell!r:.40} is not a number") from None
