"""Settings in files: a user's, a run's config.toml, and a set's seeds.json."""

import io
import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from ppo.config.files import SCHEDULES
from ppo.config.parsing import count, revived
from ppo.config.settings import parse_settings, setting_name
from ppo.config.stored import over
from ppo.config.zoo import read_yaml
from ppo.errors import InputError
from ppo.interfaces import PathLike, Settings
from ppo.storage.locations import SEEDS
from ppo.storage.migrate import lifted_settings
from ppo.utils.files import expand_path, write_atomically

MAX_BYTES = 2**20
MAX_SEEDS, SEEDS_VERSION = 1000, 1
ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "cp1252"  # as editors, PowerShell and Excel write


def read_settings(path: PathLike, given: Settings | None = None) -> Settings:
    """The file's settings, with `given` over them. Its `env` picks an entry of RL Zoo's."""
    path, given = expand_path(path), given or {}
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError("a settings file can't be larger than 1 MB.")
        text, is_yaml = decode(data), path.suffix.lower() in (".yml", ".yaml")
        table = read_yaml(text, given) if is_yaml else _parse_toml(text)
        settings = parse_settings(lifted_settings(_ungroup(table)))
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    settings |= {name: revived(settings[name]) for name in settings.keys() & SCHEDULES}
    return over(settings, given)


def write_settings(path: Path, settings: Settings, changes: Iterable[str] = ()) -> None:
    """`settings` are as `shown` gives them."""
    comments = "".join(f"# {' '.join(change.splitlines())}\n" for change in changes)
    write_atomically(path, (comments + tomli_w.dumps(settings)).encode())


def read_seed_count(folder: Path) -> int:
    try:
        content = json.loads((folder / SEEDS).read_bytes())
        if content["format_version"] > SEEDS_VERSION:
            raise ValueError("it is from a newer release")
        return count(1, MAX_SEEDS)(content["seeds"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"can't read {folder / SEEDS}: {error}.") from None


def write_seed_count(folder: Path, seeds: int) -> None:
    content = {"format_version": SEEDS_VERSION, "seeds": seeds}
    write_atomically(folder / SEEDS, json.dumps(content).encode())


def decode(data: bytes) -> str:
    """The text of a file that a user may have saved, with newlines as Python has them."""
    import chardet  # slow to import

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)["encoding"]
    return io.TextIOWrapper(io.BytesIO(data), found or "utf-8", errors="replace").read()


def _parse_toml(text: str) -> Settings:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"this is not valid TOML: {error}.\n"
            'Write one `name = value` a line, with text in straight quotes: steps = "100k".'
        ) from None


def _ungroup(table: Settings) -> Settings:
    """Settings may stand under headings such as [learning]."""
    flat: Settings = {}
    for key, value in table.items():
        name = setting_name(key)
        is_heading = isinstance(value, dict) and not re.fullmatch(r"(env.?kw?a|.*kwa)\w*", name)
        for inner_name, inner in _ungroup(value).items() if is_heading else [(name, value)]:
            if inner_name in flat:
                raise InputError(f"{inner_name} is set twice.")
            flat[inner_name] = inner
    return flat
