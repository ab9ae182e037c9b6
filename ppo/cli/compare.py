"""Print the scores of runs or sets of seeds with 95% intervals, the probability that one beats
another, and every setting, version and file that differs between them.
"""

from ppo.cli.output import reserve_stdout
from ppo.cli.parser import Parser
from ppo.runs.signals import interruptible


def make_parser(prog: str) -> Parser:
    parser = Parser(prog, __doc__, "RUN RUN ... [options]")
    add = parser.add
    add("runs", nargs="+", metavar="RUN", help="folders of runs or sets, or checkpoints")
    add("--labels", nargs="+", metavar="TEXT", help="one for each [their names]")
    add("--episodes", metavar="N", help="each policy plays so many [its closing score is used]")
    add("--env", metavar="NAME", help="each plays in this environment")
    add("--env-kwargs", metavar="JSON", help="each plays with these arguments, over its own")
    add("--opponent", metavar="RUN", help="in a game of two sides, each plays random or this run")
    add("--out", metavar="FILE", help="also write a .md, .tex, .csv or .txt")
    add("--trust")
    add("--quiet")
    add("--json")
    return parser


def main(prog: str, words: list[str]) -> None:
    given = make_parser(prog).read(words)
    print_result = reserve_stdout(given)

    from ppo.studies.comparing import compare

    with interruptible():
        result = compare(*given.pop("runs"), **given)
    if print_result:
        rows = {key: [row._asdict() for row in vars(result)[key]] for key in ("entries", "pairs")}
        print_result(vars(result) | rows)
