"""PettingZoo's registered environments, by the names that people type."""

import importlib
import importlib.util
import re
from collections.abc import Callable

from ppo.errors import InputError, missing_package, suggest
from ppo.utils.names import game_name

BARE_NAME = re.compile(r"[a-z_]+_v\d+")  # Gymnasium's ids have a hyphen before the version


def find_game(name: str) -> Callable[..., object] | None:
    """For `tictactoe_v3`, `classic/tictactoe-v3` or `pettingzoo.classic.tictactoe_v3`."""
    wanted = name if BARE_NAME.fullmatch(name) else game_name(name)
    if not wanted or (wanted == name and not importlib.util.find_spec("pettingzoo")):
        return None
    require_package(name)
    import pettingzoo

    if importlib.util.find_spec("mpe2"):
        importlib.import_module("mpe2")  # which registers its tasks
    specs = pettingzoo.aec_registry | pettingzoo.parallel_registry  # the latter, where it has both
    games = {game_name(key) or key.replace("-v", "_v"): spec for key, spec in specs.items()}
    if wanted in games:
        return games[wanted].make
    if nearest := suggest(wanted, games):
        raise InputError(f"there is no environment {name!r}.{nearest}")
    return None


def require_package(name: str) -> None:
    package = "mpe2" if name.startswith("mpe") else "pettingzoo"
    if not importlib.util.find_spec(package):
        raise missing_package(name, package)
