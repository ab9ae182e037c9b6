"""Draw a line for each run. A set of seeds, or any folder of runs, gives their interquartile mean
with its 95% interval as a band. A folder of sets gives a line for each.
"""

from ppo.cli.parser import Parser
from ppo.errors import InputError
from ppo.report.progress import say
from ppo.storage.locations import RUNS, newest_run, with_its_set


def make_parser(prog: str) -> Parser:
    parser = Parser(prog, __doc__, "[RUN ...] [options]")
    add = parser.add
    add("runs", nargs="*", metavar="RUN", help="folders of runs or sets [the newest]")
    add("--metric", nargs="+", metavar="NAME", help="columns of metrics.csv [episode_return]")
    add("--x", metavar="NAME", help="steps or seconds [steps]")
    add("--labels", nargs="+", metavar="TEXT", help="one for each line [their names]")
    add("--title", metavar="TEXT", help="[the environment's name]")
    add("--smooth", metavar="N", help="average over this many updates [1]")
    add("--out", metavar="FILE", default="plot.png", help="a .png, .svg or .pdf [plot.png]")
    return parser


def main(prog: str, words: list[str]) -> None:
    given = make_parser(prog).read(words)
    if not (runs := given.pop("runs", None)):
        if not (newest := newest_run()):
            raise InputError(f"there is no run under {RUNS}/. Name one.")
        runs = [with_its_set(newest)]

    from ppo.report.plotting import plot

    plot(*runs, **given)
    say(f"Wrote {given['out']}")
