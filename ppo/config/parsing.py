"""Read values as people type them. Each parser raises ValueError with what it expected."""

import json
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeVar

import numpy as np

from ppo.config.literals import read_literal
from ppo.errors import notice, suggest
from ppo.interfaces import UserCode
from ppo.redaction import remember_secrets
from ppo.utils.importing import PLACEHOLDER, named_if_game

T = TypeVar("T")
Parser = Callable[[object], T]

SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9}
TRUTHS = {"true": True, "yes": True, "on": True, "1": True}
TRUTHS |= {"false": False, "no": False, "off": False, "0": False}


def _decimal(value: object, expected: str) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise ValueError(expected)
    text = str(value).strip().lower()
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):  # as our own messages write numbers
        text = text.replace(",", "")
    factor = SUFFIXES.get(text[-1:])
    try:
        number = Decimal(text[:-1]) * factor if factor else Decimal(text)
    except ArithmeticError:
        raise ValueError(expected + (", with a point for decimals" * ("," in text))) from None
    if not number.is_finite() or number.adjusted() > 300:
        raise ValueError(expected)
    return number


def count(least: int, most: int = 10**15) -> Parser[int]:
    def parse(value: object) -> int:
        if type(value) is int and least <= value <= most:  # as at every update
            return value
        number = _decimal(value, "a whole number, such as 64, 100k or 1e6")
        if number != number.to_integral_value():
            raise ValueError("a whole number")
        if not least <= number <= most:
            raise ValueError(f"at least {least}" if number < least else f"at most {most:,}")
        return int(number)

    return parse


def real(least: float = -math.inf, most: float = math.inf, *, above: bool = False) -> Parser[float]:
    def parse(value: object) -> float:
        if type(value) is float and abs(value) < 1e300:  # as at every update
            number = value
        else:
            number = float(_decimal(value, "a finite number"))
        if number < least or (above and number == least):
            raise ValueError(f"above {least:g}" if above else f"at least {least:g}")
        if number > most:
            raise ValueError(f"at most {most:g}")
        return number

    return parse


def choice(*options: str) -> Parser[str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in options:
            raise ValueError(f"one of {', '.join(options)}", suggest(word, options))
        return word

    return parse


def optional(parser: Parser[T]) -> Parser[T | None]:
    def parse(value: object) -> T | None:
        unset = isinstance(value, str) and value.strip().lower() in ("none", "null", "auto", "")
        return None if value is None or unset else parser(value)

    return parse


def zero_if_unset(parser: Parser[float]) -> Parser[float]:
    return lambda value: optional(parser)(value) or 0.0


def truth(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in TRUTHS:
        raise ValueError("true or false")
    return TRUTHS[word]


def auto_on_or_off(value: object) -> str:
    word = str(value).strip().lower()
    if word in TRUTHS:
        return "on" if TRUTHS[word] else "off"
    return choice("auto", "on", "off")(word)


def sizes(value: object) -> tuple[int, ...]:
    """Layer widths: [64, 64], "64 64", "64,64", "64x64" or 64."""
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    # No layer is 1 wide, and no width begins with 0, so such a comma marks thousands.
    text = re.sub(
        r"\b(?:(1),(\d{3})|(\d\d?),(0\d\d))(?!\d)", r"\1\2\3\4", " ".join(map(str, items))
    )
    if doubtful := re.search(r"\b(\d),(\d{3})(?!\d)", text):
        notice(f"note: {doubtful[0]} means two layers. For one, write {doubtful[1]}{doubtful[2]}.")
    return tuple(count(1, 65_536)(word) for word in re.split(r"[\s,;x\[\]()]+", text) if word)


def keys(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(ordered_keys(value)))


def ordered_keys(value: object) -> tuple[str, ...]:
    """A list of names, or one text with commas between them."""
    items = value.split(",") if isinstance(value, str) else [] if value is None else value
    if not isinstance(items, list | tuple | set) or not all(isinstance(key, str) for key in items):
        raise ValueError("a list of keys")
    names = [key.strip() for key in (sorted(items) if isinstance(items, set) else items)]
    return () if names == ["none"] else tuple(filter(None, names))


def truth_or_keys(value: object, parse: Parser[tuple[str, ...]] = keys) -> bool | tuple[str, ...]:
    """True for all keys. False is the same as none."""
    word = str(value).strip().lower()
    return (TRUTHS[word] or ()) if word in TRUTHS else parse(value)


def truth_or_ordered_keys(value: object) -> bool | tuple[str, ...]:
    return truth_or_keys(value, ordered_keys)


def or_function(parser: Parser[float]) -> Parser[UserCode]:
    """A number, `linear:` before one, a function, or what stands for one in a saved config."""

    def parse(value: object) -> UserCode:
        kind, colon, first = str(value).partition(":")
        if colon and kind.strip().lower() == "linear":
            return Linear(parser(first))
        return value if callable(value) or str(value).startswith(PLACEHOLDER) else parser(value)

    return parse


def mapping(value: object) -> dict[str, object]:
    """A table, or JSON, or a Python dict written out."""
    if isinstance(value, str):
        text = value.strip() or "{}"
        for read in (json.loads, read_literal):
            try:
                value = read(text)
                break
            except (ValueError, SyntaxError, TypeError):
                continue
    value = {} if value is None else value
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValueError("""a JSON object, such as '{"size": 5}'""")
    remember_secrets(value)
    return dict(value)


def environment(value: object) -> UserCode:
    """One environment, or a list of them with one for each copy."""
    if isinstance(value, list | tuple):
        return names_or_objects(value)
    return name_or_object(named_if_game(value))


def name_or_object(value: object) -> UserCode:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).strip()
    if isinstance(value, numbers.Number | list | dict):
        raise ValueError("a name")
    return value


def path(value: object) -> str:
    """A file or folder, or a run, which stands for its folder."""
    value = getattr(value, "dir", value)
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a path", " Write an object to a file first, as with ppo.save.")
    return str(os.fspath(value)).strip()


def names_or_objects(value: object) -> tuple[UserCode, ...]:
    is_unset = value in (None, False, "", "none")
    items = value if isinstance(value, list | tuple) else [] if is_unset else [value]
    return tuple(map(name_or_object, items))


def device(value: object) -> str:
    word = str(value).strip().lower()
    if word == "mps":
        raise ValueError("cpu or cuda", " Running statistics need float64, which mps lacks.")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", word):
        nearest = suggest("cuda" if word == "gpu" else word, ["cpu", "cuda", "auto"])
        raise ValueError("cpu, cuda, cuda:N or auto", nearest)
    return word


@dataclass(frozen=True)
class Linear:
    """A schedule from `first` to zero. Settings hold it as text, so a run resumes without it."""

    first: float

    def __call__(self, progress: float) -> float:
        return self.first * (1 - progress)

    def __str__(self) -> str:
        # A release that doesn't know this text takes it for a function that must be given again.
        return f"{PLACEHOLDER}linear from {self.first!r}>"


def revived(value: object) -> object:
    """The schedule that `value` is the text of, or else `value`."""
    pattern = rf"{PLACEHOLDER}linear from (\d+(?:\.\d+)?(?:e[-+]?\d+)?)>"
    found = re.fullmatch(pattern, value) if isinstance(value, str) else None
    return Linear(float(found[1])) if found else value
