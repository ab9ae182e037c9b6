"""Whether two ways of giving some code mean the same."""

import re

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


def short_name(code: object) -> str:
    """A class has the same one whether it is given by its file, its module, itself or an object."""
    name = game_name(code) or split_name(name_of(code))[1]
    return name.removeprefix(PLACEHOLDER).removesuffix(">").rpartition("<locals>.")[2]
