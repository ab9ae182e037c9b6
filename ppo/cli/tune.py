"""Search for good settings."""

from collections.abc import Sequence

from ppo.cli.output import reserve_stdout
from ppo.cli.parser import Parser
from ppo.cli.settings import add_settings, read_settings_flags
from ppo.config.settings import SETTINGS, WORLD_SETTINGS

LEFT_OUT = {*WORLD_SETTINGS, "tensorboard", "stop_at_return"}


def make_parser(prog: str) -> Parser:
    parser = Parser(
        prog,
        "Search PPO's settings with Optuna, check the best on fresh seeds, and write a file for "
        "--config. A setting that you give stays fixed. --steps is for each trial.",
        "--env NAME [options]",
    )
    add = parser.add_argument
    add("--trials", metavar="N", help="trials in all, counting those before a --resume [20]")
    add("--check-seeds", metavar="N", help="fresh seeds for the best and the untuned settings [3]")
    add_settings(parser, [name for name in SETTINGS if name not in LEFT_OUT])
    return parser


def main(prog: str, words: Sequence[str]) -> None:
    given = read_settings_flags(make_parser(prog), words)
    print_result = reserve_stdout() if given.pop("json", False) else None

    from ppo.studies.tuning import tune

    result = tune(**given)
    if print_result:
        print_result(vars(result) | {"dir": str(result.dir), "config": str(result.config)})
