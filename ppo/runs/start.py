"""From a run's settings to a run that is ready for its next rollout."""

from ppo.errors import notice
from ppo.networks.acting import takes_released_masks_only
from ppo.networks.frozen import freeze, thaw
from ppo.report.progress import say
from ppo.runs.method import Method
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec
from ppo.runs.summary import opening
from ppo.vector.masks import mask_leaf


def announce(run: Run, spec: RunSpec, quiet: bool, notes_rounding: bool) -> None:
    for change in spec.changes:
        notice(f"note: changed {change}")
    env_info = run.envs.stepper.env_info
    if env_info.raw_atari_frames:
        notice(
            "warning: these are raw single frames, from which little is learned. An id such as "
            "ALE/Pong-v5 has the usual preprocessing; else add yours with --wrapper."
        )
    if not quiet:
        say(opening(run))
    leaf = mask_leaf(env_info.observations, env_info.actions)
    is_ignored = takes_released_masks_only(run.policy)
    if leaf is not None and (is_ignored or not env_info.agents):  # there it is the usual place
        use = "ignored as" if is_ignored else "also used as"
        notice(f"note: {env_info.observations.leaves[leaf].name} is {use} an action mask.")
    if env_info.observations.is_nested and run.envs.stepper.on_tensors:
        _note_critic_group(run)
    if notes_rounding and run.total_steps > run.config.steps > run.steps:
        (notice if quiet else say)(
            f"note: {run.config.steps:,} steps are rounded up to {run.total_steps:,}, "
            "a whole number of rollouts."
        )


def _note_critic_group(run: Run) -> None:
    """Isaac Lab and mjlab keep there what a real robot can't sense."""
    groups = {leaf.path[0] for leaf in run.envs.stepper.env_info.observations.leaves}
    if groups > {"critic"} and not (run.config.critic_only or run.config.policy):
        notice("note: the actor sees observation['critic'] too. --critic-only critic hides it.")


def prepare(run: Run, method: Method, quiet: bool) -> None:
    """The method's work before a new run's first step, done on one rank for all."""
    with run.ranks.waiting_for_all():
        report = None if run.ranks.rank else method.prepare(run)
    if report and not quiet:
        say(report)
    if run.ranks.size > 1:  # machines may round even the first weights differently
        weights = freeze(run.policy.state_dict())
        run.policy.load_state_dict(thaw(run.ranks.share(weights)))
