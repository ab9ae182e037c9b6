"""Write a policy as one ONNX file that takes raw observations and gives valid actions."""

from ppo.cli.parser import Parser, Picker
from ppo.report.progress import say


def make_parser(prog: str) -> Parser:
    parser = Parser(prog, __doc__, "RUN_OR_FILE [options]")
    add = parser.add
    add("run")
    add("--out", metavar="FILE", default="policy.onnx", help="the file to write [policy.onnx]")
    add("--best")
    add("--policy")
    add("--policy-kwargs")
    add("--agent", metavar="NAME", help="of a policy for many agents, this one's alone")
    add("--trust")
    return parser


def main(prog: str, words: list[str]) -> None:
    given = make_parser(prog).read(words)
    policy = Picker(given)(given.pop("run"))

    from ppo.extras.onnx.export import describe_model, export

    written = export(policy, given["out"], trust=given.get("trust", False))
    say(f"Wrote {written}, and checked it against the policy.\n{describe_model(written)}")
