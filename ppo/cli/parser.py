"""The commands' flags, in a parser whose errors are short and name the nearest valid flag."""

import argparse
import re
from functools import partial
from typing import Any, NoReturn

from ppo.config.settings import OTHER_NAMES, RUN, SETTINGS, flag
from ppo.errors import InputError, suggest
from ppo.interfaces import PathLike, Settings, UserCode
from ppo.storage.locations import find_checkpoint

# The flags that several commands have.
SHARED: dict[str, dict[str, Any]] = {
    "run": {"metavar": "RUN_OR_FILE", "help": "a run's folder or a checkpoint"},
    "--best": {"action": "store_true", "help": "the run's best checkpoint, and not its last"},
    "--policy": {"metavar": "NAME", "help": "its class, if that is your own: file.py:Class"},
    "--policy-kwargs": {"metavar": "JSON", "help": "its arguments, over those that it had"},
    "--trust": {
        "action": "store_true",
        "help": "import the code that a checkpoint names, though you didn't train it here",
    },
    "--json": {"action": "store_true", "help": "print the result as JSON, and the rest to stderr"},
    "--quiet": {"action": "store_true", "help": "print only notes, warnings and errors"},
}
# How the flag of a setting takes its value, where that is not as one number or word.
SHAPES: dict[str, dict[str, Any]] = {
    **{name: {"nargs": "*", "metavar": "N"} for name in SETTINGS if name.endswith("hidden")},
    **{name: {"metavar": "JSON"} for name in SETTINGS if name.endswith("kwargs")},
    **{name: {"action": "append", "metavar": "NAME"} for name in ("wrapper", "callback")},
    **{
        name: {"nargs": "+", "action": "extend", "metavar": "KEY"}
        for name in ("info_keys", "critic_only")
    },
    **{name: {"nargs": "*", "metavar": "KEY"} for name in ("raw_observations", "choose_from")},
    "init_from": {"metavar": "RUN"},
    **{
        name: {"metavar": "NAME"}
        for name in ("env", "eval_env", "policy", "learner", "encoder", "reward", "planner")
    },
    **{name: {"metavar": "FILE"} for name in ("pretrain", "offline")},
}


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
        self._flags = ["--help"]

    def add(self, name: str, group: Any = None, **options: Any) -> None:
        (group or self).add_argument(name, **SHARED.get(name, {}) | options)
        if name.startswith("--"):
            self._flags.append(name)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def read(self, words: list[str]) -> Settings:
        """The flags that were given, and no others, as keywords for the command's function."""
        given, unknown = self.parse_known_args(_tidy(words))
        for word in unknown:
            if word.startswith("-"):
                word = word.partition("=")[0]
                name = word.lstrip("-").replace("-", "_")
                nearest = suggest(flag(OTHER_NAMES.get(name, name)), self._flags)
                hint = nearest or f" See {self.prog} --help."
                raise InputError(f"there is no flag {word}.{hint}")
        if unknown:
            self.error(f"didn't expect {unknown[0]!r}")
        return vars(given)


def add_playing_flags(parser: Parser) -> None:
    """The flags of every command that plays a saved policy."""
    add = parser.add
    add("--best")
    add("--seed", metavar="N", help="episode k starts from seed N + k")
    sampling = "sample actions, and don't take the likeliest"
    add("--stochastic", action="store_false", dest="deterministic", help=sampling)
    add("--env", metavar="NAME", help="another environment, or the same one named again")
    add("--env-kwargs", metavar="JSON", help="arguments, over those it was trained with")
    add("--max-episode-steps", metavar="N", help="a time limit, in place of the environment's")
    add("--max-elements", metavar="N", help="most in a Sequence or Graph [as in training]")
    add("--max-edges", metavar="N", help="most in a Graph [as in training]")
    add("--wrapper", action="append", metavar="NAME", help="in place of its own; repeatable")
    add("--policy")
    add("--policy-kwargs")
    add("--trust")
    add("--json")


class Picker:
    """Takes from `given` the flags that choose a run's checkpoint, and shape its policy."""

    def __init__(self, given: Settings) -> None:
        self.best, self._trust = given.pop("best", False), given.get("trust", False)
        self._shape = {k: given.pop(k) for k in ("policy", "policy_kwargs", "agent") if k in given}

    def __call__(self, run: PathLike) -> UserCode:
        path = find_checkpoint(run, self.best)  # a wrong name is refused before torch is loaded
        from ppo.storage.checkpoint import load

        return load(path, **self._shape, trust=self._trust) if self._shape else path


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


class SettingsParser(Parser):
    """A flag for each setting in `names`. `defaults` are those that differ for this command."""

    def __init__(self, prog: str, description: str, names: list[str], **defaults: object) -> None:
        super().__init__(prog, description, "--env NAME [options]")
        self.add("env_name", nargs="?", help=argparse.SUPPRESS)
        self.epilog = "A preset may replace a [default]. --no-NAME turns the switch --NAME off."
        names = [name for name in names if name != "auto_defaults"]
        titles = dict.fromkeys(SETTINGS[name]["group"] for name in names)
        groups = {title: self.add_argument_group(title) for title in titles}
        for name in names:
            about = SETTINGS[name]
            add, text = partial(self.add, group=groups[about["group"]]), about["help"]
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
        add = self.add_run_flag = partial(self.add, group=groups[RUN])
        add("--out", metavar="DIR", help="its folder [a new one under checkpoints/]")
        add("--config", metavar="FILE", help="settings in a TOML file, or RL Zoo's YAML")
        add("--no-preset", action="store_true", help="ignore the environment's tuned settings")
        add("--resume", nargs="?", const=True, metavar="DIR", help="continue one [the newest]")
        add("--quiet")
        add("--json")

    def read(self, words: list[str]) -> Settings:
        """The environment may stand alone, with no --env before it."""
        given = super().read(words)
        if "env_name" in given:
            if "env" in given:
                self.error(f"didn't expect {given['env_name']!r}")
            given["env"] = given.pop("env_name")
        for name in given.keys() & {"info_keys", "critic_only", "raw_observations", "choose_from"}:
            given[name] = ",".join(given[name]) or True  # the flag alone means all
        return given
