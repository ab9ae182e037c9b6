"""Tables as plain text, Markdown, LaTeX or CSV. Whatever a cell holds stays text."""

import csv
import html
import io
import math
import re

from ppo.report.metrics import column_name, one_line

Table = list[list[str]]  # the first row has the headings

# Also what would make a bare address a link.
MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]|~$@]|:(?=//)|(?<=www)\.")
LATEX_SIGNS = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}", "±": r"$\pm$",
    "[": "{[}", "*": "{*}",  # which the end of the row before would take as its own
}  # fmt: skip


def as_text(tables: list[Table], notes: list[str]) -> str:
    blocks = [_aligned([list(map(one_line, row)) for row in table]) for table in tables]
    return _joined([*blocks, list(map(one_line, notes))])


def as_markdown(tables: list[Table], notes: list[str]) -> str:
    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(_markdown, cells))} |"

    blocks = [[line(head), "|---" * len(head) + "|", *map(line, rows)] for head, *rows in tables]
    return _joined([*blocks, [f"- {_markdown(note)}" for note in notes]])


def as_latex(tables: list[Table], notes: list[str]) -> str:
    """To be `\\input` in a document. It needs no package."""

    def tabular(table: Table) -> list[str]:
        head, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in table)
        begin = r"\begin{tabular}{" + "l" * len(table[0]) + "}"
        return [begin, r"\hline", head, r"\hline", *rows, r"\hline", r"\end{tabular}\medskip"]

    return _joined([*map(tabular, tables), list(map(_latex, notes))])


def as_csv(rows: list[dict[str, object]]) -> str:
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
