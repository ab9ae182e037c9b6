"""What a run shows: its opening lines, its progress and its summary."""

import contextlib
import math
from collections.abc import Iterator

from ppo.config.files import record
from ppo.errors import notice
from ppo.nn.encoders import has_bfloat16_kernels
from ppo.nn.provenance import provenance_of
from ppo.report.curve import NotebookCurve
from ppo.report.progress import (
    duration,
    in_notebook,
    mean_with_margin,
    open_progress,
    rate_with_margin,
    say,
)
from ppo.runs.callbacks import StockCallback
from ppo.runs.commands import command, resume_command
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec
from ppo.runs.timing import ways_to_save
from ppo.storage.checkpoint import describe_policy
from ppo.storage.locations import env_label
from ppo.storage.own_runs import is_own_run
from ppo.storage.trust import named_code
from ppo.utils.importing import PLACEHOLDER, name_of
from ppo.vector.masks import mask_leaf

IDLE_CORES = 8  # so many are worth a line
RATES = "win_rate_random", "loss_rate_random", "win_rate_pool", "loss_rate_pool"
TIME_LABELS = {"startup": "start-up", "other": "saving and callbacks"}
ENDINGS = {
    "finished": "Finished",
    "paused": "Paused",
    "reached": "Reached the return asked for",
    "stopped": "Stopped {reason}",
}


class Announcement(StockCallback):
    """What the user should know before the first update."""

    def __init__(self, spec: RunSpec, quiet: bool, notes_rounding: bool) -> None:
        self._spec, self._quiet, self._notes_rounding = spec, quiet, notes_rounding

    def on_start(self, run: Run) -> None:
        for change in self._spec.changes:
            notice(f"note: changed {change}")
        say(_opening(run), self._quiet)
        for note in _notes_on_inputs(run, "critic_only" not in self._spec.chosen):
            notice(note)
        if self._notes_rounding and run.total_steps > run.config.steps > run.steps:
            (notice if self._quiet else say)(
                f"note: {run.config.steps:,} steps are rounded up to {run.total_steps:,}, "
                "a whole number of rollouts."
            )


class Display(StockCallback):
    """The progress, and then the summary. A quiet run has them in its log alone."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet

    def on_start(self, run: Run) -> None:
        self._stack = contextlib.ExitStack()
        display = open_progress(run.steps, run.total_steps, "step", self._quiet)
        self._progress = self._stack.enter_context(display)
        self._progress.margins, self._curve = run.shown_margins, None
        if in_notebook() and not self._quiet:
            self._curve = NotebookCurve(run.metrics, env_label(run.config.subject))
            self._stack.callback(self._curve.draw)

    def on_report(self, run: Run) -> None:
        self._progress.note(run.metrics[-1])
        self._progress.show(run.steps, run.shown_return(), run.steps - self._progress.first)
        if self._curve:
            self._curve.draw_if_due()

    def on_end(self, run: Run) -> None:
        self._stack.close()
        if run.status in ENDINGS:
            lines = [*_results(run), *_time(run, self._quiet), *_next_steps(run)]
            say("\n".join(lines), self._quiet)


def _notes_on_inputs(run: Run, hides_by_default: bool) -> Iterator[str]:
    info, is_ignored = run.envs.stepper.env_info, provenance_of(run.policy).ignores_masks
    if info.raw_atari_frames:
        yield (
            "warning: these are raw single frames, from which little is learned. An id such as "
            "ALE/Pong-v5 has the usual preprocessing; else add yours with --wrapper."
        )
    leaf = mask_leaf(info.observations, info.actions)
    if leaf is not None and (is_ignored or not info.agents):  # there it is the usual place
        use = "ignored as" if is_ignored else "also used as"
        yield f"note: {info.observations.leaves[leaf].name} is {use} an action mask."
    if (
        info.observations.sets
        and info.actions.mask_size
        and not (run.config.choose_from or run.config.policy or run.config.encoder)
    ):
        yield (
            f"note: the policy can't tell the order of {info.observations.sets[0].name}. If an "
            "action is an index into it, pass --choose-from."
        )
    for key in info.privileged_keys:
        if key not in run.config.critic_only:
            yield f"note: the policy is given observation[{key!r}], which is meant for a critic."
        elif hides_by_default:
            yield (
                f"note: only the critic, on a trunk of its own, sees observation[{key!r}]. "
                "--critic-only none shows it to the actor too."
            )


def _opening(run: Run) -> str:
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
        + _idle_cores(run)
        + _emulated_bfloat16(run)
    )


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


def _results(run: Run) -> Iterator[str]:
    config, speed = run.config, f" ({run.steps / run.seconds:,.0f} steps/s)" if run.seconds else ""
    ending = ENDINGS[run.status].format(reason=run.stop_reason)
    yield f"{ending}: {run.steps:,} steps in {duration(run.seconds)}{speed}."
    if count := len(run.eval_returns):
        kind = "games against random play" if config.self_play else "episode" + "s" * (count > 1)
        earned = mean_with_margin(run.eval_returns) + " (95% interval)" * (count > 1)
        yield f"Mean return over {count} fresh {kind}: {earned}"
    row = run.metrics[-1] if config.self_play and len(run.metrics) else {}
    if not math.isnan(row.get("win_rate_pool", math.nan)):
        games = config.eval_games + config.eval_games % 2
        yield (
            "Against random play it won {win_rate_random} and lost {loss_rate_random}; "
            "against the pool, {win_rate_pool} and {loss_rate_pool}."
        ).format_map({name: rate_with_margin(row[name], games) for name in RATES})
    yield from (f"Advice:  {advice}" for advice in run.advice)


def _time(run: Run, quiet: bool) -> Iterator[str]:
    split = run.clock.split()
    whole, parts = sum(split.values()), sorted(split, key=split.__getitem__, reverse=True)
    shares = (f"{TIME_LABELS.get(part, part)} {split[part] / whole:.0%}" for part in parts)
    yield f"Time:    {duration(whole)} in all: {', '.join(shares)}."
    if not quiet:  # as a run of a set is, whose workers are not the user's choice
        yield from (f"Faster:  {way}" for way in ways_to_save(run, split))


def _next_steps(run: Run) -> Iterator[str]:
    yield f"Saved in {run.dir}"
    if run.status in ("paused", "stopped"):
        yield f"Resume:  {resume_command(run.dir)}"
    settings, draws = record(run.config), _may_draw(run)
    verb = "Watch" if draws else "Score"
    if PLACEHOLDER in repr(
        [named_code(settings), settings["env"], settings["env_kwargs"], settings["policy_kwargs"]]
    ):
        yield f"{verb}:   ppo.evaluate(run.policy, env{', render=True' * draws})"
    elif run.config.env is not None:
        is_doubted = named_code(settings) and not is_own_run(run.dir, describe_policy(run.policy))
        trust = ["--trust"] if is_doubted else []
        yield f"{verb}:   {command('evaluate', run.dir, *['--render'] * draws, *trust)}"


def _may_draw(run: Run) -> bool:
    if run.config.backend != "subprocess" or run.config.offline:  # these know no render modes
        return True
    return bool(run.envs.stepper.env_info.metadata.get("render_modes"))
