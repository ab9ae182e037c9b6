"""An argument parser whose errors are short and name the nearest valid flag."""

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

from ppo.config import OTHER_NAMES, flag
from ppo.errors import InputError, suggest


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, usage: str) -> None:
        super().__init__(
            prog,
            f"%(prog)s {usage}",
            description,
            formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=30),
            # An abbreviation would stop working once another flag began the same way.
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def read(self, words: Sequence[str]) -> dict[str, object]:
        """The flags that were given, and no others."""
        given, unknown = self.parse_known_args(_tidy(words))
        for word in unknown:
            if word.startswith("-"):
                word = word.partition("=")[0]
                name = word.lstrip("-").replace("-", "_")
                nearest = suggest(flag(OTHER_NAMES.get(name, name)), self._option_string_actions)
                raise InputError(
                    f"there is no flag {word}.{nearest or f' See {self.prog} --help.'}"
                )
        if unknown:
            self.error(f"didn't expect {unknown[0]!r}")
        return vars(given)


def _tidy(words: Sequence[str]) -> list[str]:
    """Take --num_envs for --num-envs, and -1e3 for a value, which argparse would read as a flag."""
    tidied: list[str] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            tidied.append(name.lower().replace("_", "-") + equals + value)
        elif re.match(r"-(\.?\d|inf$)", word) and tidied and re.fullmatch(r"--[^=]+", tidied[-1]):
            tidied[-1] += f"={word}"
        else:
            tidied.append(word)
    return tidied
