"""Search settings with Optuna, check the best on fresh seeds, and write a file for --config.
A setting that you give stays fixed. --steps is for each trial.
"""

from ppo.cli.output import reserve_stdout
from ppo.cli.parser import SettingsParser
from ppo.config.settings import SETTINGS


def make_parser(prog: str) -> SettingsParser:
    parser = SettingsParser(prog, __doc__, list(SETTINGS))
    add = parser.add
    add("--trials", metavar="N", help="trials in all, counting those before a --resume [20]")
    add("--check-seeds", metavar="N", help="fresh seeds for the best and the untuned settings [3]")
    return parser


def main(prog: str, words: list[str]) -> None:
    given = make_parser(prog).read(words)
    print_result = reserve_stdout(given)

    from ppo.studies.tuning import tune

    result = tune(**given)
    if print_result:
        print_result(vars(result) | {"dir": str(result.dir), "config": str(result.config)})
