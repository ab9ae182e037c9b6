"""Whether two ways of giving some code mean the same."""

import re
import sys

from ppo.utils.importing import PLACEHOLDER, name_of, split_name

# One of PettingZoo's own environments, by its module or by its id.
GAME = re.compile(
    r"(?:(?:pettingzoo\.\w+|mpe2)\.|(?:atari|butterfly|classic|mpe2?|sisl)/)"
    r"(\w+)[-_](v\d+)(?::(?:raw_|parallel_)?env)?"
)


def game_name(code: object) -> str | None:
    """`simple_spread_v4` for `mpe2.simple_spread_v4:parallel_env`, whose end they all share."""
    found = GAME.fullmatch(code) if isinstance(code, str) else None
    return found and "_".join(found.groups())


def named_if_game(code: object) -> object:
    """PettingZoo's functions are closures, which know their name only through their module."""
    if str(getattr(code, "__module__", "")).partition(".")[0] in ("pettingzoo", "mpe2"):
        for place in filter(GAME.fullmatch, list(sys.modules)):
            for name in ("env", "raw_env", "parallel_env"):
                if vars(sys.modules[place]).get(name) is code:
                    return f"{place}:{name}"
    return code


def short_name(code: object) -> str:
    """A class has the same one whether it is given by its file, its module, itself or an object."""
    name = game_name(code) or split_name(name_of(code))[1]
    return name.removeprefix(PLACEHOLDER).removesuffix(">").rpartition("<locals>.")[2]
