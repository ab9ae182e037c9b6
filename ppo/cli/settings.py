"""The flags of the commands that train."""

import argparse
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ppo.cli.parser import Parser
from ppo.config.settings import RUN, SETTINGS, flag
from ppo.errors import InputError

SHAPES: dict[str, dict[str, Any]] = {
    "hidden": {"nargs": "*", "metavar": "N"},
    "model_hidden": {"nargs": "*", "metavar": "N"},
    "wrapper": {"action": "append", "metavar": "NAME"},
    "env_kwargs": {"metavar": "JSON"},
    "init_from": {"metavar": "RUN"},
    **{name: {"metavar": "NAME"} for name in ("env", "encoder", "reward", "planner")},
    **{name: {"metavar": "FILE"} for name in ("pretrain", "offline")},
}


def add_settings(
    parser: Parser, names: Collection[str], defaults: Mapping[str, Any] | None = None
) -> Any:
    """Add these settings and the flags beside them. Returns the group of the run's flags."""
    parser.add_argument("env_name", nargs="?", help=argparse.SUPPRESS)
    parser.epilog = "A preset may replace a [default]. --no-NAME turns the switch --NAME off."
    titles = dict.fromkeys(SETTINGS[name]["group"] for name in names)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name in names:
        default = (defaults or {}).get(name, SETTINGS[name]["default"])
        group = groups[SETTINGS[name]["group"]]
        if isinstance(default, bool):
            _add_switch(group, name, default)
        else:
            group.add_argument(flag(name), **_options(name, default))
    add = groups[RUN].add_argument
    add("--out", metavar="DIR", help="its folder [a new one under checkpoints/]")
    add("--config", metavar="FILE", help="settings in a TOML file")
    add("--no-preset", action="store_true", help="ignore the environment's tuned settings")
    add("--resume", nargs="?", const=True, metavar="DIR", help="continue one [the newest]")
    add("--quiet", action="store_true", help="print only notes, warnings and errors")
    add("--json", action="store_true", help="print the result as JSON, and the rest to stderr")
    return groups[RUN]


def _add_switch(group: Any, name: str, default: bool) -> None:
    text = SETTINGS[name]["help"] + " [on]" * default
    group.add_argument(flag(name), action="store_true", help=text)
    group.add_argument(flag(f"no_{name}"), action="store_false", dest=name, help=argparse.SUPPRESS)


def _options(name: str, default: Any) -> dict[str, Any]:
    text = SETTINGS[name]["help"]
    if default not in (None, ()):
        text += f" [{' '.join(map(str, default)) if isinstance(default, tuple) else default}]"
    shape = SHAPES.get(name, {"metavar": "NAME" if isinstance(default, str) else "N"})
    return {"help": text, **shape}


def read_settings_flags(parser: Parser, words: Sequence[str]) -> dict[str, Any]:
    """The flags that were given. The environment may stand alone, with no --env before it."""
    given: dict[str, Any] = parser.read(words)
    if "env_name" in given:
        if "env" in given:
            raise InputError(f"didn't expect {given['env_name']!r}. See {parser.prog} --help.")
        given["env"] = given.pop("env_name")
    return given
