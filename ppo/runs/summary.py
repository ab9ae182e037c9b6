"""The lines that open and close a run."""

import math

from ppo.interfaces import UserCode
from ppo.networks.acting import takes_noise
from ppo.networks.encoders import has_bfloat16_kernels
from ppo.report.progress import duration, score
from ppo.runs.commands import command, resume_command
from ppo.runs.run import Run
from ppo.storage.checkpoint import describe_policy
from ppo.storage.own_runs import is_own_run
from ppo.storage.trust import named_code
from ppo.utils.importing import PLACEHOLDER, name_of

IDLE_CORES = 8  # so many are worth a line
ENDINGS = {
    "finished": "Finished",
    "paused": "Paused",
    "reached": "Reached the return asked for",
    "stopped": "Stopped {reason}",
}


def opening(run: Run) -> str:
    verb = f"Resuming from step {run.steps:,} to" if run.steps else "Training for"
    workers = {0: "no workers", 1: "1 worker"}.get(run.workers, f"{run.workers} workers")
    copies = "1 copy" if run.envs.num_envs == 1 else f"{run.envs.num_envs} copies"
    ranks = f"{run.ranks.size} ranks, each with " if run.ranks.size > 1 else ""
    choice = getattr(run.learner, "engine_choice", None)
    reason = choice and choice.reason
    where = "in a model of" if run.config.offline else "on"
    return (
        f"{verb} {run.total_steps:,} steps {where} {name_of(run.config.subject)}: {ranks}{copies}, "
        f"{workers}, {run.engine} engine, seed {run.config.seed}."
        + (f"\nThe compiled engine can't run this policy: {reason}." if reason else "")
        + _correlated_noise(run)
        + _idle_cores(run)
        + _emulated_bfloat16(run)
    )


def _correlated_noise(run: Run) -> str:
    """A paper's baseline should not have it unawares."""
    is_discrete = not run.envs.stepper.env_info.actions.num_gaussian
    if run.config.noise_correlation is not None or not (is_discrete and takes_noise(run.policy)):
        return ""
    return "\nChoices tend to repeat, to explore further. Standard PPO has --noise-correlation 0."


def _idle_cores(run: Run) -> str:
    """The number of copies is part of the result, so it never follows the machine by itself."""
    cores, config = run.ranks.cores(), run.config
    is_full = config.workers is None and run.workers == run.envs.num_envs
    if not is_full or cores - run.workers < IDLE_CORES:
        return ""
    return (
        f"\nOnly {run.workers} of {cores} cores have a copy to step: --num-envs {cores} uses all."
    )


def _emulated_bfloat16(run: Run) -> str:
    if not run.config.bfloat16 or run.config.device != "cpu" or has_bfloat16_kernels():
        return ""
    return "\nThis processor lacks bfloat16, so --bfloat16 makes the run many times slower."


def summary(run: Run) -> str:
    speed = f" ({run.steps / run.seconds:,.0f} steps/s)" if run.seconds else ""
    ending = ENDINGS[run.status].format(reason=run.stop_reason)
    lines = [f"{ending}: {run.steps:,} steps in {duration(run.seconds)}{speed}."]
    if run.eval_return is not None:
        count = run.config.eval_episodes
        episodes = f"{count} fresh episode{'s' * (count > 1)}"
        episodes = "fresh games against random play" if run.config.self_play else episodes
        lines.append(f"Mean return over {episodes}: {score(run.eval_return)}")
    if run.config.auto_horizon and len(run.metrics):
        learner: UserCode = getattr(run.learner, "ppo", run.learner)
        lines.append(f"It learned with --gamma {learner.gamma} --gae-lambda {learner.gae_lambda}.")
    if rates := _latest_rates(run):
        lines.append(rates)
    lines += [f"Advice:  {advice}" for advice in run.advice]
    lines.append(f"Saved in {run.dir}")
    if run.status in ("paused", "stopped"):
        lines.append(f"Resume:  {resume_command(run.dir)}")
    settings, draws = run.policy.provenance.run_settings, _may_draw(run)
    verb = "Watch" if draws else "Score"
    if PLACEHOLDER in repr(
        [named_code(settings), settings["env"], settings["env_kwargs"], settings["policy_kwargs"]]
    ):
        lines.append(f"{verb}:   ppo.evaluate(run.policy, env{', render=True' * draws})")
    elif run.config.env is not None:
        is_doubted = named_code(settings) and not is_own_run(run.dir, describe_policy(run.policy))
        trust = ["--trust"] if is_doubted else []
        lines.append(f"{verb}:   {command('evaluate', run.dir, *['--render'] * draws, *trust)}")
    return "\n".join(lines)


def _latest_rates(run: Run) -> str | None:
    row = run.metrics[-1] if run.config.self_play and len(run.metrics) else {}
    if math.isnan(row.get("win_rate_pool", math.nan)):
        return None
    return (
        "Against random play it won {win_rate_random:.0%} and lost {loss_rate_random:.0%}; "
        "against the pool, {win_rate_pool:.0%} and {loss_rate_pool:.0%}."
    ).format_map(row)


def _may_draw(run: Run) -> bool:
    if run.config.backend != "subprocess" or run.config.offline:  # these know no render modes
        return True
    return bool(run.envs.stepper.env_info.metadata.get("render_modes"))
