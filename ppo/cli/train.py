"""Train a policy."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ppo.cli.output import reserve_stdout
from ppo.cli.parser import Parser
from ppo.cli.settings import add_settings, read_settings_flags
from ppo.config.settings import PLANNER, SETTINGS
from ppo.errors import RunError
from ppo.runs.ranks import is_follower

NAMES = [name for name, about in SETTINGS.items() if about["group"] != PLANNER]


def make_parser(prog: str) -> Parser:
    parser = Parser(
        prog,
        "Train a policy with PPO. Settings come from the defaults, then the environment's preset, "
        "then --config, then flags.",
        "--env NAME [options]",
    )
    add_run_flags(parser, NAMES)
    return parser


def add_run_flags(
    parser: Parser, names: Collection[str], defaults: Mapping[str, Any] | None = None
) -> None:
    add = add_settings(parser, names, defaults).add_argument
    add("--pause-at", metavar="STEPS", help="pause here, leaving the schedule as it is")
    add("--seeds", metavar="N", help="run so many seeds side by side, from --seed or 0")


def main(prog: str, words: Sequence[str]) -> None:
    run_and_report(read_settings_flags(make_parser(prog), words))


def run_and_report(given: dict[str, Any]) -> None:
    print_result = reserve_stdout() if given.pop("json", False) else None

    from ppo.training import train

    result = train(**given)
    is_set = hasattr(result, "runs")
    if print_result and not is_follower():
        print_result(_set_as_json(result) if is_set else _run_as_json(result))
    if is_set and (failed := [str(run.seed) for run in result.runs if run.error]):
        raise RunError(f"{len(failed)} of {len(result.runs)} seeds failed: {', '.join(failed)}.")


def _run_as_json(run: Any) -> dict[str, Any]:
    return {
        "run_dir": str(run.dir),
        "steps": run.steps,
        "seconds": run.seconds,
        "steps_per_second": run.steps / run.seconds if run.seconds else None,
        "engine": run.engine,
        "workers": run.workers,
        "eval_return": run.eval_return,
    }


def _set_as_json(results: Any) -> dict[str, Any]:
    names = "seed", "status", "steps", "seconds", "eval_return", "error"
    runs = [
        {"run_dir": str(run.dir), **{name: getattr(run, name) for name in names}}
        for run in results.runs
    ]
    interval = results.interval if len(results.returns) > 1 else None
    return {"run_dir": str(results.dir), "runs": runs, "iqm": results.iqm, "interval": interval}
