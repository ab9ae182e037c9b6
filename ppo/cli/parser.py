"""An argument parser whose errors are short and name the nearest valid flag."""

import argparse
import re
from pathlib import Path
from typing import NoReturn

from ppo.config.settings import OTHER_NAMES, flag
from ppo.errors import InputError, suggest
from ppo.interfaces import Settings, UserCode

POLICY_HELP = "its class, if that is your own: file.py:Class"
BEST_HELP = "the run's best checkpoint, and not its last"
TRUST_HELP = "import the code that a checkpoint names, though you didn't train it here"
JSON_HELP = "print the result as JSON, and the rest to stderr"
QUIET_HELP = "print only notes, warnings and errors"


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

    def read(self, words: list[str]) -> Settings:
        """The flags that were given, and no others, as keywords for the command's function."""
        given, unknown = self.parse_known_args(_tidy(words))
        for word in unknown:
            if word.startswith("-"):
                word = word.partition("=")[0]
                name = word.lstrip("-").replace("-", "_")
                nearest = suggest(flag(OTHER_NAMES.get(name, name)), self._option_string_actions)
                hint = nearest or f" See {self.prog} --help."
                raise InputError(f"there is no flag {word}.{hint}")
        if unknown:
            self.error(f"didn't expect {unknown[0]!r}")
        return vars(given)


def add_playing_flags(parser: Parser) -> None:
    """The flags of every command that plays a saved policy."""
    add = parser.add_argument
    add("--best", action="store_true", help=BEST_HELP)
    add("--seed", metavar="N", help="episode k starts from seed N + k")
    sampling = "sample actions, and don't take the likeliest"
    add("--stochastic", action="store_false", dest="deterministic", help=sampling)
    add("--env", metavar="NAME", help="another environment, or the same one named again")
    add("--env-kwargs", metavar="JSON", help="arguments, over those it was trained with")
    add("--max-episode-steps", metavar="N", help="a time limit, in place of the environment's")
    add("--policy", metavar="NAME", help=POLICY_HELP)
    add("--trust", action="store_true", help=TRUST_HELP)
    add("--json", action="store_true", help=JSON_HELP)


def chosen_policy(path: Path, given: Settings) -> UserCode:
    """The checkpoint's path, or with --policy or --agent, the policy itself."""
    from ppo.storage.checkpoint import load

    chosen = {name: given.pop(name) for name in ("policy", "agent") if name in given}
    return load(path, **chosen, trust=given.get("trust", False)) if chosen else path


def _tidy(words: list[str]) -> list[str]:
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
