"""From a run's settings to a run that is ready for its next rollout."""

from ppo.errors import notice
from ppo.networks.frozen import freeze, thaw
from ppo.report.progress import say
from ppo.runs.method import Method
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec
from ppo.runs.summary import opening


def announce(run: Run, spec: RunSpec, quiet: bool, notes_rounding: bool) -> None:
    for change in spec.changes:
        notice(f"note: changed {change}")
    if not quiet:
        say(opening(run))
    if notes_rounding and run.total_steps > run.config.steps > run.steps:
        (notice if quiet else say)(
            f"note: {run.config.steps:,} steps are rounded up to {run.total_steps:,}, "
            "a whole number of rollouts."
        )


def prepare(run: Run, method: Method, quiet: bool) -> None:
    """The method's work before a new run's first step, done on one rank for all."""
    report = None if run.ranks.rank else method.prepare(run)
    if report and not quiet:
        say(report)
    if run.ranks.size > 1:  # machines may round even the first weights differently
        weights = freeze(run.policy.state_dict())
        run.policy.load_state_dict(thaw(run.ranks.share(weights)))
