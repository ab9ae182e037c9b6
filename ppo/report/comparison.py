"""A comparison of runs, as plain text, Markdown, LaTeX or CSV. Users' text stays text in all."""

import csv
import html
import io
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from ppo.report.metrics import column_name, one_line
from ppo.report.progress import with_margin

ALL_PAIRS = 5  # of more entries, a table shows only the pairs with the first
Table = list[list[str]]  # the first row has the headings

# Also what would make a bare address a link. Not "[", which after a backslash may begin a formula.
MARKDOWN_SIGNS = re.compile(r"[\\`*_\]|~$@]|:(?=//)|(?<=www)\.")
LATEX_SIGNS = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}", "±": r"$\pm$",
    "[": "{[}", "*": "{*}",  # which the end of the row before would take as its own
}  # fmt: skip


class Entry(NamedTuple):
    """A run or a set. `returns` has one for each of what it is `over`: seeds or episodes."""

    name: str
    score: float
    interval: tuple[float, float]
    over: str
    returns: list[float]
    steps: list[int]  # of each seed


class Pair(NamedTuple):
    """The probability that a seed, or an episode, of `first` beats one of `second`."""

    first: str
    second: str
    probability: float
    interval: tuple[float, float]
    over: str


@dataclass(repr=False)
class Comparison:
    """What `compare` returns. `differences` has, by name, a value for each of the `entries`."""

    entries: list[Entry]
    pairs: list[Pair]
    differences: dict[str, list[object]]
    notes: list[str]

    def __repr__(self) -> str:
        return f"Comparison({', '.join(repr(entry.name) for entry in self.entries)})"

    def __str__(self) -> str:
        return _as_text(self._tables(), self.notes)

    def markdown(self) -> str:
        """The tables and notes, as GitHub's Markdown."""
        return _as_markdown(self._tables(), self.notes)

    def latex(self) -> str:
        """The same as `tabular`s, which need no package."""
        return _as_latex(self._tables(), self.notes)

    def csv(self) -> str:
        """One row for each entry, with unrounded numbers."""
        return _as_csv([self._row(k) for k in range(len(self.entries))])

    def _tables(self) -> list[Table]:
        names = [entry.name for entry in self.entries]
        scores = [["Run", "Score (95% interval)", "Over", "Steps"], *map(_cells, self.entries)]
        pairs = [["Pair", "Probability (95% interval)", "Over"]] + [
            [f"{first} beats {second}", f"{chance:.0%} ({low:.0%} to {high:.0%})", over]
            for first, second, chance, (low, high), over in self.pairs
            if len(names) <= ALL_PAIRS or first == names[0]
        ]
        differences = [["What differs", *names]] + [
            [name, *map(shown, values)] for name, values in self.differences.items()
        ]
        return [table for table in (scores, pairs, differences) if len(table) > 1]

    def _row(self, k: int) -> dict[str, object]:
        entry = self.entries[k]
        row: dict[str, object] = {"run": entry.name, "score": entry.score}
        row |= {"low": entry.interval[0], "high": entry.interval[1], "over": entry.over}
        row |= {"count": len(entry.returns), "trained_steps": min(entry.steps)}
        chances = {pair[:2]: (pair.probability, *pair.interval) for pair in self.pairs}
        for other in self.entries[1:]:
            headings = (f"beats {other.name}{end}" for end in ("", ": low", ": high"))
            row |= zip(headings, chances.get((entry.name, other.name), [None] * 3), strict=True)
        return row | {name: values[k] for name, values in self.differences.items()}


def _cells(entry: Entry) -> list[str]:
    size, ends = len(entry.returns), sorted({min(entry.steps), max(entry.steps)})
    over = f"{size:,} {entry.over[:-1] if size == 1 else entry.over}"
    estimate = with_margin(entry.score, entry.interval[1] - entry.score)
    return [entry.name, estimate, over, " to ".join(f"{steps:,}" for steps in ends)]


def shown(value: object) -> str:
    return "-" if value is None else str(value)


def _as_text(tables: list[Table], notes: list[str]) -> str:
    blocks = [_aligned([list(map(one_line, row)) for row in table]) for table in tables]
    return _joined([*blocks, list(map(one_line, notes))])


def _as_markdown(tables: list[Table], notes: list[str]) -> str:
    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(_markdown, cells))} |"

    blocks = [[line(head), "|---" * len(head) + "|", *map(line, rows)] for head, *rows in tables]
    return _joined([*blocks, [f"- {_markdown(note)}" for note in notes]])


def _as_latex(tables: list[Table], notes: list[str]) -> str:
    """To be `\\input` in a document. It needs no package."""

    def tabular(table: Table) -> list[str]:
        head, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in table)
        begin = r"\begin{tabular}{" + "l" * len(table[0]) + "}"
        return [begin, r"\hline", head, r"\hline", *rows, r"\hline", r"\end{tabular}\medskip"]

    return _joined([*map(tabular, tables), list(map(_latex, notes))])


def _as_csv(rows: list[dict[str, object]]) -> str:
    """Numbers stay numbers, and text that a spreadsheet would take for a formula gets a `'`."""

    def cell(value: object) -> object:
        if isinstance(value, int | float):
            return None if math.isnan(value) else value
        return value and column_name(str(value))

    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(cell, row) for row in [rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def _aligned(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


def _markdown(text: str) -> str:
    return html.escape(MARKDOWN_SIGNS.sub(r"\\\g<0>", one_line(text)), quote=False)


def _latex(text: str) -> str:
    escaped = one_line(text).translate(str.maketrans(LATEX_SIGNS))
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would make a dash
