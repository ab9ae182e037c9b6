"""A run from its opening to its close: the order in which its parts are called."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ppo.config.settings import Config
from ppo.errors import notice, user_code
from ppo.interfaces import Numbers, State
from ppo.report.progress import in_notebook, open_progress, say
from ppo.runs import start
from ppo.runs.closing import closing_score, saving
from ppo.runs.commands import resume_command
from ppo.runs.history import RolloutStats
from ppo.runs.method import Method
from ppo.runs.opening import Opened, Request, open_run
from ppo.runs.ranks import RankLostError, join_group
from ppo.runs.run import Run
from ppo.runs.setup import useful_threads
from ppo.runs.signals import SignalGuard
from ppo.runs.summary import summary

if TYPE_CHECKING:
    from ppo.algorithm.rollout import Rollout

ChooseMethod = Callable[[Config], Method]
MAX_INFO_METRICS = 64


class Options(NamedTuple):
    """What holds for one call of `train`, and is no part of the run's settings."""

    pause_at: int | None
    quiet: bool
    callback: Callable[[Run], object] | None
    notes_rounding: bool = True  # false where each of many runs would print the same note


@contextlib.contextmanager
def open_session(
    request: Request, options: Options, method_for: ChooseMethod
) -> Iterator["Session"]:
    session = Session(options)
    with session.guard, contextlib.ExitStack() as stack:
        opened = open_run(request, session.ranks, stack)
        try:
            session.start(opened, method_for(opened.spec.config), "steps" in request.given, stack)
            with session.running():
                yield session
        except (KeyboardInterrupt, RankLostError) as error:
            # A signal to the whole job ends some ranks a moment before the others.
            if isinstance(error, RankLostError) and not session.guard.received:
                raise
            session.end_by_signal(opened)
        except Exception:
            if opened.folder and not request.resume and not (session.started and session.run.steps):
                opened.folder.discard()
            raise


class Session:
    def __init__(self, options: Options) -> None:
        self.options, self.ranks, self.guard = options, join_group(), SignalGuard()
        self.interruptible = self.guard.interruptible
        self.quiet = options.quiet or self.ranks.rank > 0
        self.started = False
        self._other_ranks: list[State] = []  # the snapshots of their environments

    def start(
        self, opened: Opened, method: Method, steps_given: bool, stack: contextlib.ExitStack
    ) -> None:
        spec, self._method = opened.spec, method
        with self.interruptible():
            envs = stack.enter_context(method.open_envs(spec, self.ranks))
        # Only now is torch imported, while the workers load numba.
        from ppo.networks.threads import torch_threads
        from ppo.runs.checkpointer import Checkpointer, restore

        learner = method.make_learner(spec, envs, self.ranks)
        self.run = run = Run(spec.config, opened.name, envs, learner, self.ranks)
        stack.enter_context(torch_threads(useful_threads(run.policy, self.ranks)))
        if spec.resumed:
            restore(run, spec.resumed)
        self._update_status()
        if spec.resumed and run.status == "running":
            with self.interruptible():
                start.restore_envs(run, spec)
        self._checkpointer = opened.folder and Checkpointer(run, opened.folder.path, spec)
        if opened.folder:
            start.announce(run, spec, self.quiet, steps_given and self.options.notes_rounding)
        if not spec.resumed:
            with self.interruptible():
                start.prepare(run, method, self.quiet)
        method.before_rollout(run)
        envs.stepper.settle()
        self.started, self._began = True, time.perf_counter()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        run = self.run
        with contextlib.ExitStack() as stack:
            if self._checkpointer:
                stack.enter_context(saving(self._checkpointer, self.guard))
            progress = open_progress(run.steps, run.total_steps, "step", self.quiet)
            self._progress = stack.enter_context(progress)
            yield
        if self._checkpointer:
            with self.interruptible():
                run.eval_return = closing_score(run, self._method)
        if not self.quiet:
            say(summary(run))

    def after_rollout(self, rollout: "Rollout") -> None:
        """Hear from the other ranks now, so that a finished update needs nothing more of them."""
        self._stats = self.ranks.gather(RolloutStats.of(rollout))
        if self.ranks.size > 1:
            self._other_ranks = self.ranks.gather_at_first(self.run.envs.tracker.snapshot())[1:]

    def after_update(self, metrics: Numbers) -> None:
        run = self.run
        run.steps += run.steps_per_update
        run.seconds += time.perf_counter() - self._began
        run.history.add(self._stats)
        row = {"steps": run.steps, "seconds": round(run.seconds, 4)} | run.history.means() | metrics
        run.metrics.append(row | run.history.info_means(), len(row) + MAX_INFO_METRICS)
        if self._checkpointer:
            self._checkpointer.note_update(self._other_ranks)
        self._update_status()
        self._method.before_rollout(run)
        if self.options.callback:
            self._call_back(self.options.callback)
        if self._checkpointer:
            self._checkpointer.keep_up()
        self._progress.show(run.steps, row["episode_return"], run.steps - self._progress.first)
        self._began = time.perf_counter()

    def end_by_signal(self, opened: Opened) -> None:
        """Returns only in a notebook, where the caller would otherwise lose hold of the run."""
        is_saved = self.started and not self.guard.forced
        if opened.folder:
            ending = f"Saved at step {self.run.steps:,}" if is_saved else "Stopped"
            notice(f"{ending}. Resume with: {resume_command(opened.name)}")
        if is_saved:
            self.run.status = "interrupted"
        if not (is_saved and self.guard.received in (None, signal.SIGINT) and in_notebook()):
            self.guard.exit()

    def _call_back(self, callback: Callable[[Run], object]) -> None:
        run = self.run
        with self.interruptible(), user_code("the callback"):
            if callback(run) is False:
                run.stop()
        if self.ranks.size > 1:
            heard = self.ranks.gather((run.status, run.envs.tracker.storable_attributes()))
            for snapshot, (_, attributes) in zip(self._other_ranks, heard[1:], strict=False):
                snapshot["attributes"] = attributes
            if any(status == "stopped" for status, _ in heard):
                run.stop()

    def _update_status(self) -> None:
        run, goal, pause_at = self.run, self.run.config.stop_at_return, self.options.pause_at
        recent = run.history.settled_return()
        if run.steps >= run.config.steps:
            run.status = "finished"
        elif goal is not None and recent is not None and recent >= goal:
            run.status = "reached"
        elif pause_at is not None and run.steps >= pause_at:
            run.status = "paused"
