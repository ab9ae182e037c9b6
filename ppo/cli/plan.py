"""Learn a model of the environment, and plan in it."""

from collections.abc import Sequence

from ppo.cli.parser import Parser
from ppo.cli.settings import read_settings_flags
from ppo.cli.train import add_run_flags, run_and_report
from ppo.config.files import method_defaults, read_settings
from ppo.config.settings import LEARNING, NETWORK, SETTINGS

FOR_PPO_ALONE = "init_from", "pretrain", "model_based", "offline", "model_updates"
NAMES = [
    name
    for name, about in SETTINGS.items()
    if name in ("rollout_length", "device")
    or not (about["group"] in (LEARNING, NETWORK) or name in FOR_PPO_ALONE)
]


def make_parser(prog: str) -> Parser:
    parser = Parser(
        prog,
        "Collect some steps, fit an ensemble to all so far, and plan in it to collect the next.",
        "--env NAME [options]",
    )
    add_run_flags(parser, NAMES, method_defaults("plan") | {"planner": "cem"})
    return parser


def main(prog: str, words: Sequence[str]) -> None:
    given = read_settings_flags(make_parser(prog), words)
    in_file = read_settings(given["config"]) if "config" in given else {}
    if "resume" not in given and not in_file.get("planner"):
        given.setdefault("planner", "cem")
    run_and_report(given)
