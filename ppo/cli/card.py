"""Write a folder for the Hugging Face Hub: the policy, a replay, and a model card with a fresh
score. Nothing is uploaded.
"""

from ppo.cli.output import reserve_stdout
from ppo.cli.parser import Parser, Picker, add_playing_flags
from ppo.report.progress import mean_with_margin, say
from ppo.runs.signals import interruptible
from ppo.utils.files import expand_path


def make_parser(prog: str) -> Parser:
    parser = Parser(prog, __doc__, "RUN_OR_FILE --out DIR [options]")
    add = parser.add
    add("run")
    add("--out", metavar="DIR", required=True, help="a new folder, or a clone of a repository")
    add("--episodes", metavar="N", help="episodes that score it [10]")
    add_playing_flags(parser)
    return parser


def main(prog: str, words: list[str]) -> None:
    given = make_parser(prog).read(words)
    print_result = reserve_stdout(given)
    policy = Picker(given)(given.pop("run"))
    out = expand_path(given.pop("out"))

    from ppo.extras.hub import write_card

    with interruptible():
        result, files = write_card(policy, out, **given)
    earned = mean_with_margin(result.returns)
    say(f"Wrote {', '.join(files)} in {out}. The mean return is {earned} (95% interval).")
    if print_result:
        scores = {name: getattr(result, name) for name in ("mean", "std", "interval")}
        print_result({"dir": str(out), "files": files, **scores})
