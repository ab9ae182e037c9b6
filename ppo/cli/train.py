"""Train a policy with PPO. Settings come from the defaults, then the environment's preset, then
--config, then flags.
"""

from typing import TYPE_CHECKING

import ppo
from ppo.cli.output import reserve_stdout
from ppo.cli.parser import SettingsParser
from ppo.config.settings import PLANNER, SETTINGS
from ppo.errors import RunError
from ppo.interfaces import Settings
from ppo.report.metrics import margin_of
from ppo.runs.ranks import is_follower

if TYPE_CHECKING:
    from ppo import Run, RunSet

NAMES = [name for name, about in SETTINGS.items() if about["group"] != PLANNER]


def make_parser(prog: str) -> SettingsParser:
    return with_run_flags(SettingsParser(prog, __doc__, NAMES))


def with_run_flags(parser: SettingsParser) -> SettingsParser:
    add = parser.add_run_flag
    add("--pause-at", metavar="STEPS", help="pause here, leaving the schedule as it is")
    add("--seeds", metavar="N", help="run so many seeds side by side, from --seed or 0")
    return parser


def main(prog: str, words: list[str]) -> None:
    run_and_report(make_parser(prog).read(words))


def run_and_report(given: Settings) -> None:
    print_result = reserve_stdout(given)

    result = ppo.train(**given)  # which starts the workers before it loads torch
    if print_result and not is_follower():
        print_result(_as_json(result))
    if failed := [str(run.seed) for run in getattr(result, "runs", ()) if run.error]:
        raise RunError(f"{len(failed)} of {len(result.runs)} seeds failed: {', '.join(failed)}.")


def _as_json(result: "Run | RunSet") -> dict[str, object]:
    return _set_as_json(result) if isinstance(result, ppo.RunSet) else _run_as_json(result)


def _run_as_json(run: "Run") -> dict[str, object]:
    return {
        "run_dir": str(run.dir),
        "steps": run.steps,
        "seconds": run.seconds,
        "steps_per_second": run.steps / run.seconds if run.seconds else None,
        "engine": run.engine,
        "workers": run.workers,
        "eval_return": run.eval_return,
        "eval_return_margin": margin_of(run.eval_returns),
        "time": run.clock.split(),
        "advice": run.advice,
    }


def _set_as_json(results: "RunSet") -> dict[str, object]:
    names = "seed", "status", "steps", "seconds", "eval_return", "advice", "error"
    runs = [
        {"run_dir": str(run.dir), **{name: getattr(run, name) for name in names}}
        | {"eval_return_margin": margin_of(run.eval_returns)}
        for run in results.runs
    ]
    interval = results.interval if len(results.returns) > 1 else None
    return {"run_dir": str(results.dir), "runs": runs, "iqm": results.iqm, "interval": interval}
