"""Collect some steps, fit an ensemble to all so far, and plan in it to collect the next."""

from ppo.cli.parser import SettingsParser
from ppo.cli.train import run_and_report, with_run_flags
from ppo.config.presets import method_defaults
from ppo.config.settings import LEARNING, NETWORK, SETTINGS
from ppo.storage.settings_file import read_settings

FOR_PPO_ALONE = "init_from", "model_based", "offline", "model_updates"
NAMES = [
    name
    for name, about in SETTINGS.items()
    if name in ("rollout_length", "device")
    or not (about["group"] in (LEARNING, NETWORK) or name in FOR_PPO_ALONE)
]


def make_parser(prog: str) -> SettingsParser:
    defaults = method_defaults("plan") | {"planner": "cem"}
    return with_run_flags(SettingsParser(prog, __doc__, NAMES, **defaults))


def main(prog: str, words: list[str]) -> None:
    given = make_parser(prog).read(words)
    in_file = (
        read_settings(given["config"], {k: given[k] for k in given.keys() & {"env"}})
        if "config" in given
        else {}
    )
    if "resume" not in given and not in_file.get("planner"):
        given.setdefault("planner", "cem")
    run_and_report(given)
