"""Users' names for their numbers, made safe to print and to store in a table."""

import re

# Control characters, line breaks, lone surrogates, and the outer blanks that readers trim.
UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]|\A\s|\s\Z")
FORMULA_STARTS = "=", "+", "-", "@"


def one_line(name: str) -> str:
    """`name`, with Python's escapes for what would break a line or its encoding."""
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1].replace(" ", r"\x20"), name)


def column_name(name: str) -> str:
    """A name that comes back from a spreadsheet as it went in. Such a name is its own."""
    return "'" * name.startswith(FORMULA_STARTS) + one_line(name)
