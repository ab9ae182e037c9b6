"""Tuned settings for well-known environments, and for each way of using a learned model."""

import tomllib
from pathlib import Path

from ppo.config.settings import parse_settings
from ppo.interfaces import EnvSource, Settings
from ppo.utils.importing import game_name

PRESETS = Path(__file__).parent


def preset_for(env: EnvSource) -> Settings:
    """The tuned settings for an id, or for its namespace (`ALE`), if there are any."""
    if not isinstance(env, str):
        return {}
    files = {file.stem: file for file in PRESETS.glob("*.toml")}
    file = files.get(game_name(env) or env) or files.get(env.partition("/")[0])
    return _read(file) if file else {}


def method_defaults(method: str) -> Settings:
    """What stands in for an environment's preset in a run with a learned model."""
    return _read(PRESETS / "methods" / f"{method}.toml")


def _read(file: Path) -> Settings:
    return parse_settings(tomllib.loads(file.read_text(encoding="utf-8")))
