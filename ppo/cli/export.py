"""Write a policy as one ONNX file that takes raw observations and gives valid actions."""

from ppo.cli.parser import BEST_HELP, POLICY_HELP, TRUST_HELP, Parser, chosen_policy
from ppo.report.progress import say
from ppo.storage.locations import find_checkpoint


def make_parser(prog: str) -> Parser:
    parser = Parser(prog, __doc__, "RUN_OR_FILE [options]")
    add = parser.add_argument
    add("run", metavar="RUN_OR_FILE", help="a run's folder or a checkpoint")
    add("--out", metavar="FILE", default="policy.onnx", help="the file to write [policy.onnx]")
    add("--best", action="store_true", help=BEST_HELP)
    add("--policy", metavar="NAME", help=POLICY_HELP)
    add("--agent", metavar="NAME", help="of a policy for many agents, this one's alone")
    add("--trust", action="store_true", help=TRUST_HELP)
    return parser


def main(prog: str, words: list[str]) -> None:
    given = make_parser(prog).read(words)
    path = find_checkpoint(given["run"], given.get("best", False))

    from ppo.interop.onnx_export import describe_model, export

    written = export(chosen_policy(path, given), given["out"], trust=given.get("trust", False))
    say(f"Wrote {written}, and checked it against the policy.\n{describe_model(written)}")
