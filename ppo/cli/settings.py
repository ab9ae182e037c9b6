"""The flags of the commands that train."""

import argparse
from typing import Any

from ppo.cli.parser import JSON_HELP, QUIET_HELP, Parser
from ppo.config.settings import RUN, SETTINGS, flag
from ppo.interfaces import Settings

SHAPES: dict[str, dict[str, Any]] = {
    **{name: {"nargs": "*", "metavar": "N"} for name in SETTINGS if name.endswith("hidden")},
    **{name: {"metavar": "JSON"} for name in SETTINGS if name.endswith("kwargs")},
    **{name: {"action": "append", "metavar": "NAME"} for name in ("wrapper", "callback")},
    **{
        name: {"nargs": "+", "action": "extend", "metavar": "KEY"}
        for name in ("info_keys", "critic_only")
    },
    "raw_observations": {"nargs": "*", "metavar": "KEY"},
    "init_from": {"metavar": "RUN"},
    **{
        name: {"metavar": "NAME"}
        for name in ("env", "eval_env", "policy", "learner", "encoder", "reward", "planner")
    },
    **{name: {"metavar": "FILE"} for name in ("pretrain", "offline")},
}


class SettingsParser(Parser):
    """A flag for each setting in `names`. `defaults` are those that differ for this command."""

    def __init__(self, prog: str, description: str, names: list[str], **defaults: object) -> None:
        super().__init__(prog, description, "--env NAME [options]")
        self.add_argument("env_name", nargs="?", help=argparse.SUPPRESS)
        self.epilog = "A preset may replace a [default]. --no-NAME turns the switch --NAME off."
        titles = dict.fromkeys(SETTINGS[name]["group"] for name in names)
        groups = {title: self.add_argument_group(title) for title in titles}
        for name in names:
            about = SETTINGS[name]
            add, text = groups[about["group"]].add_argument, about["help"]
            default = defaults.get(name, about["default"])
            if isinstance(default, bool):
                add(flag(name), action="store_true", help=text + " [on]" * default)
                add(flag(f"no_{name}"), action="store_false", dest=name, help=argparse.SUPPRESS)
                continue
            if default not in (None, (), {}):
                shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
                text += f" [{shown}]"
            shape = SHAPES.get(name, {"metavar": "NAME" if isinstance(default, str) else "N"})
            add(flag(name), help=text, **shape)
        add = self.add_run_flag = groups[RUN].add_argument
        add("--out", metavar="DIR", help="its folder [a new one under checkpoints/]")
        add("--config", metavar="FILE", help="settings in a TOML file, or RL Zoo's YAML")
        add("--no-preset", action="store_true", help="ignore the environment's tuned settings")
        add("--resume", nargs="?", const=True, metavar="DIR", help="continue one [the newest]")
        add("--quiet", action="store_true", help=QUIET_HELP)
        add("--json", action="store_true", help=JSON_HELP)

    def read(self, words: list[str]) -> Settings:
        """The environment may stand alone, with no --env before it."""
        given = super().read(words)
        if "env_name" in given:
            if "env" in given:
                self.error(f"didn't expect {given['env_name']!r}")
            given["env"] = given.pop("env_name")
        for name in given.keys() & {"info_keys", "critic_only", "raw_observations"}:
            given[name] = ",".join(given[name]) or True  # the flag alone means all
        return given
