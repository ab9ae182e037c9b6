"""Settings in files: a user's, a preset, and the one that a run records."""

import contextlib
import io
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from ppo.config.linear import Linear, revived
from ppo.config.literals import recorded
from ppo.config.settings import POOL_SETTINGS, SETTINGS, WORLD_SETTINGS, Config, parse_settings
from ppo.config.zoo import read_yaml
from ppo.errors import InputError
from ppo.interfaces import EnvSource, PathLike, Settings, UserCode
from ppo.utils.files import expand_path, write_atomically
from ppo.utils.importing import PLACEHOLDER, name_of
from ppo.utils.names import game_name

PRESETS = Path(__file__).parent / "presets"
SCHEDULES = "lr", "clip", "entropy_coef"
# Only a run's own record sets all of these. One with no `auto_defaults` had the plain defaults.
OF_A_RECORD = {"seed", "init_from", "pretrain", "step_timeout", "max_restarts", "encoder", "engine"}
MAX_BYTES = 2**20
ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "cp1252"  # as editors, PowerShell and Excel write
PASTED = str.maketrans("\xa0\u201c\u201d\u2018\u2019", " \"\"''")


def read_settings(path: PathLike, given: Settings | None = None) -> Settings:
    """`given` has the settings that will go over these. Its `env` picks an entry of RL Zoo's."""
    path = expand_path(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError("a settings file can't be larger than 1 MB.")
        text, is_yaml = decode(data), path.suffix.lower() in (".yml", ".yaml")
        table = _parse_yaml(text, given or {}) if is_yaml else _parse_toml(text)
        settings = parse_settings(_ungroup(table))
        if settings.keys() >= OF_A_RECORD:
            settings.setdefault("auto_defaults", False)
        return settings | {name: revived(settings[name]) for name in settings.keys() & SCHEDULES}
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def preset_for(env: EnvSource) -> Settings:
    """The tuned settings for an id, or for its namespace (`ALE`), if there are any."""
    if not isinstance(env, str):
        return {}
    files = {file.stem: file for file in PRESETS.glob("*.toml")}
    file = files.get(game_name(env) or env) or files.get(env.partition("/")[0])
    return _read_preset(file) if file else {}


def method_defaults(method: str) -> Settings:
    """What stands in for an environment's preset in a run with a learned model."""
    return _read_preset(PRESETS / "methods" / f"{method}.toml")


def _read_preset(file: Path) -> Settings:
    # Presets are plain UTF-8, and read at every start, which shouldn't wait for `decode`.
    return parse_settings(tomllib.loads(file.read_text(encoding="utf-8")))


def record(config: Config) -> Settings:
    """The settings as plain data, with names in place of Python objects."""
    settings = dict(vars(config))
    for name in ("env", "eval_env", "policy", "learner", "encoder", "reward"):
        settings[name] = settings[name] if settings[name] is None else name_of(settings[name])
    for name in SCHEDULES:
        if callable(value := settings[name]):
            settings[name] = str(value) if isinstance(value, Linear) else f"{PLACEHOLDER}function>"
    settings["wrapper"] = [name_of(wrapper) for wrapper in config.wrapper]
    settings["callback"] = [name_of(one) for one in config.callback if is_recorded(one)]
    for name, value in settings.items():
        if isinstance(value, dict):
            settings[name] = recorded(value)
        elif isinstance(value, tuple):
            settings[name] = list(value)
    return settings


def is_recorded(callback: UserCode) -> bool:
    """A plain function is no part of a run's settings, unless it is given by name."""
    return isinstance(callback, str) or hasattr(callback, "on_rollout")


def bearing_on_run(settings: Settings) -> Settings:
    """Without those of a model or a pool that it lacks. TOML has no null, so unset is "none"."""
    has_model = any(settings.get(name) for name in ("planner", "model_based", "offline"))
    idle = WORLD_SETTINGS * (not has_model) + POOL_SETTINGS * (not settings.get("self_play"))
    names = [name for name in SETTINGS if name in settings and name not in idle]
    return {name: "none" if settings[name] is None else settings[name] for name in names}


def write_settings(path: Path, settings: Settings, changes: Iterable[str] = ()) -> None:
    text = tomli_w.dumps(bearing_on_run(settings))
    comments = "".join(f"# {' '.join(change.splitlines())}\n" for change in changes)
    write_atomically(path, (comments + text).encode())


def decode(data: bytes) -> str:
    """The text of a file that a user may have saved, with newlines as Python has them."""
    import chardet  # slow to import

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)["encoding"]
    return io.TextIOWrapper(io.BytesIO(data), found or "utf-8", errors="replace").read()


def _unpasted(text: str) -> str:
    """Without what a page or a chat adds: code fences, hard spaces and curly quotes."""
    return re.sub(r"(?m)^```\w*$", "", text).translate(PASTED)


def _parse_yaml(text: str, given: Settings) -> Settings:
    if (cleaned := _unpasted(text)) != text:
        with contextlib.suppress(InputError):
            return read_yaml(text, given)
    return read_yaml(cleaned, given)


def _parse_toml(text: str) -> Settings:
    with contextlib.suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(text)
    text = _unpasted(text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"line (\d+)", str(error))
        lines = text.rstrip().split("\n")
        line = lines[min(int(number[1]), len(lines)) - 1 if number else -1]
        raise InputError(
            f"this is not valid TOML: {error}, in {line.strip()!r:.80}.\n"
            'Write one `name = value` a line, with text in quotes: steps = "100k".'
        ) from None


def _ungroup(table: Settings) -> Settings:
    """Settings may stand under headings such as [learning]."""
    flat: Settings = {}
    for key, value in table.items():
        is_heading = isinstance(value, dict) and not re.fullmatch(
            r"(?i)(env.?kw?a|.*kwa)\w*", key.strip()
        )
        for name, inner in _ungroup(value).items() if is_heading else [(key, value)]:
            if name in flat:
                raise InputError(f"{name} is set twice.")
            flat[name] = inner
    return flat
