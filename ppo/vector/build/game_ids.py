"""PettingZoo's registered environments, by the names that people type."""

import importlib
import importlib.util
import re
from collections.abc import Callable
from functools import partial

from ppo.errors import InputError, missing_package, suggest
from ppo.interfaces import UserCode
from ppo.utils.names import game_name

BARE_NAME = re.compile(r"[a-z_]+(_v\d+)?")  # Gymnasium's ids have a hyphen before the version
PACKAGES = "pettingzoo", "mpe2"
EXTRAS = "atari", "butterfly", "classic", "sisl"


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
        return partial(_make, games[wanted])
    # A name with no version may as well be a slip for one of Gymnasium's.
    alike = [game for game in games if "_v" in wanted or game.startswith(f"{wanted}_v")]
    if nearest := suggest(wanted, alike):
        raise InputError(f"there is no environment {name!r}.{nearest}")
    return None


def install_hint(name: str) -> str:
    """For an unknown name that looks like one of PettingZoo's."""
    missing = [package for package in PACKAGES if not importlib.util.find_spec(package)]
    if not (missing and BARE_NAME.fullmatch(name) and "_v" in name):
        return ""
    return f"\nIf it is one of PettingZoo's: pip install {' '.join(missing)}"


def _make(spec: UserCode, /, **kwargs: object) -> object:
    try:
        return spec.make(**kwargs)
    except ModuleNotFoundError as error:  # each family has its packages in an extra
        if spec.namespace not in EXTRAS:
            raise
        raise missing_package(spec.id, f"pettingzoo[{spec.namespace}]") from error


def require_package(name: str) -> None:
    package = "mpe2" if name.startswith("mpe") else "pettingzoo"
    if not importlib.util.find_spec(package):
        raise missing_package(name, package)
