"""Train a policy."""

import argparse
from collections.abc import Sequence
from typing import Any

from ppo.cli.output import reserve_stdout
from ppo.cli.parser import Parser
from ppo.config import RUN, SETTINGS, flag
from ppo.errors import InputError

SHAPES: dict[str, dict[str, Any]] = {
    "hidden": {"nargs": "*", "metavar": "N"},
    "wrapper": {"action": "append", "metavar": "NAME"},
    "env": {"metavar": "NAME"},
    "encoder": {"metavar": "NAME"},
    "env_kwargs": {"metavar": "JSON"},
    "init_from": {"metavar": "RUN"},
    "pretrain": {"metavar": "FILE"},
}


def make_parser(prog: str) -> Parser:
    parser = Parser(
        prog,
        "Train a policy with PPO. Settings come from the defaults, then the environment's preset, "
        "then --config, then flags.",
        "--env NAME [options]",
    )
    parser.add_argument("env_name", nargs="?", help=argparse.SUPPRESS)
    titles = dict.fromkeys(setting["group"] for setting in SETTINGS.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, setting in SETTINGS.items():
        default, text = setting["default"], setting["help"]
        if isinstance(default, bool):
            shape: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        else:
            shape = SHAPES.get(name, {"metavar": "NAME" if isinstance(default, str) else "N"})
            if default not in (None, ()):
                text += (
                    f" [{' '.join(map(str, default)) if isinstance(default, tuple) else default}]"
                )
        groups[setting["group"]].add_argument(flag(name), help=text, **shape)
    add = groups[RUN].add_argument
    add("--out", metavar="DIR", help="the run's folder [a new one under checkpoints/]")
    add("--config", metavar="FILE", help="settings in a TOML file")
    add("--no-preset", action="store_true", help="ignore the environment's tuned settings")
    add("--resume", nargs="?", const=True, metavar="DIR", help="continue a run [the newest]")
    add("--pause-at", metavar="STEPS", help="pause here, leaving the schedule as it is")
    add("--quiet", action="store_true", help="print only notes, warnings and errors")
    add("--json", action="store_true", help="print the result as JSON, and the rest to stderr")
    return parser


def main(prog: str, words: Sequence[str]) -> None:
    given: dict[str, Any] = make_parser(prog).read(words)
    if "env_name" in given:
        if "env" in given:
            raise InputError(f"didn't expect {given['env_name']!r}. See {prog} --help.")
        given["env"] = given.pop("env_name")
    print_result = reserve_stdout() if given.pop("json", False) else None

    from ppo.training import train

    run = train(**given)
    if print_result:
        print_result(
            {
                "run_dir": str(run.dir),
                "steps": run.steps,
                "seconds": run.seconds,
                "steps_per_second": run.steps / run.seconds if run.seconds else None,
                "engine": run.engine,
                "workers": run.workers,
                "eval_return": run.eval_return,
            }
        )
