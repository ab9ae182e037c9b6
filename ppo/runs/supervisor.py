"""A run from its opening to its close, however it ends."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ppo.config_file import record, to_toml
from ppo.errors import InputError, RunError, notice, user_code
from ppo.files import write_atomically
from ppo.locations import CONFIG
from ppo.report.progress import in_notebook, open_progress, say
from ppo.report.summary import opening, resume_command, summary
from ppo.runs.folder import RunFolder
from ppo.runs.run import Run
from ppo.runs.settings import Plan, plan_new_run, plan_resumed_run
from ppo.runs.setup import make_learner, open_envs, useful_threads
from ppo.runs.signals import SignalGuard
from ppo.seeds import derive_seed
from ppo.vector.snapshot import restore_snapshot

if TYPE_CHECKING:
    from ppo.rollout import Rollout

WARM_UP_UPDATES = 20


class Supervisor:
    """Does for the training loop all that isn't learning: saving, reporting and stopping."""

    run: Run

    def __init__(self, pause_at: int | None, quiet: bool, pretrain: Callable[[Run], str]) -> None:
        self.pause_at, self.quiet, self._pretrain = pause_at, quiet, pretrain
        self._guard = SignalGuard()
        self.interruptible = self._guard.interruptible
        self._started = False
        self._began = 0.0  # when the rollout under way did

    @contextlib.contextmanager
    def running(self, given: dict[str, Any], out: Any, resume: Any, preset: bool) -> Iterator[Run]:
        self._steps_given = "steps" in given
        with self._guard, contextlib.ExitStack() as stack:
            try:
                self._open(stack, given, out, resume, preset)
                progress = open_progress(self.run.steps, self.run.total_steps, "step", self.quiet)
                with self._saving(), progress as self._progress:
                    yield self.run
                self._evaluate()
            except KeyboardInterrupt:
                self._end_by_signal()
                return
            if not self.quiet:
                say(summary(self.run))

    def after_update(
        self, rollout: "Rollout", figures: dict[str, float], callback: Callable[[Run], Any] | None
    ) -> None:
        run = self.run
        run._record(rollout, figures, time.perf_counter() - self._began)
        self._keeper.note_update()
        self._update_status()
        self._ease_in()
        if callback:
            with self.interruptible(), user_code("the callback"):
                if callback(run) is False:
                    run.stop()
        self._keeper.keep_up()
        self._progress.show(
            run.steps, run.metrics[-1]["episode_return"], run.steps - self._progress.first
        )
        self._began = time.perf_counter()

    def _open(
        self,
        stack: contextlib.ExitStack,
        given: dict[str, Any],
        out: Any,
        resume: Any,
        preset: bool,
    ) -> None:
        if resume:
            folder = RunFolder.reopen(resume, out)
            stack.callback(folder.close)
            plan = plan_resumed_run(folder.path, given)
        else:
            plan = plan_new_run(given, preset)
            folder = RunFolder.create(out, plan.config.env)
            stack.callback(folder.close)
            stack.push(lambda kind, *_: self._discard_if_empty(folder, kind))
            with _writing(folder):
                write_atomically(folder.path / CONFIG, to_toml(record(plan.config)).encode())
        self._folder = folder
        with self.interruptible():
            envs = stack.enter_context(open_envs(plan.config))
        # Only now is torch imported, while the workers load numba.
        from ppo.policy.threads import torch_threads
        from ppo.runs.keeper import Keeper

        self.run = Run(plan.config, folder.name, envs, make_learner(plan, envs))
        self._keeper = Keeper(self.run, folder.path)
        stack.enter_context(torch_threads(useful_threads(self.run.policy)))
        self._start(plan)

    def _start(self, plan: Plan) -> None:
        run, seed = self.run, derive_seed(plan.config.seed, "environments")
        if plan.resumed:
            self._keeper.restore(plan.resumed)
        self._update_status()
        with self.interruptible():
            if plan.resumed and run.status == "running":
                restore_snapshot(
                    run.envs, plan.resumed["training"]["envs"], seed, plan.keeps_episodes
                )
        for change in plan.changes:
            notice(f"note: changed {change}")
        self._keeper.changes += plan.changes
        with _writing(self._folder):
            self._keeper.write_config(self._folder.path)
        if not self.quiet:
            say(opening(run))
        if self._steps_given and run.total_steps > run.config.steps > run.steps:
            (notice if self.quiet else say)(
                f"note: {run.config.steps:,} steps are rounded up to {run.total_steps:,}, "
                "a whole number of rollouts."
            )
        if run.config.pretrain and not plan.resumed:
            with self.interruptible():
                report = self._pretrain(run)
            if not self.quiet:
                say(report)
        self._ease_in()
        run.envs._stepper.settle()
        self._started, self._began = True, time.perf_counter()

    def _ease_in(self) -> None:
        """Raise the learning rate gently on a cloned policy, whose values still mean nothing."""
        run = self.run
        updates = run.steps // (run.config.rollout_length * run.envs.num_envs)
        if run.config.pretrain and updates <= WARM_UP_UPDATES:
            run.learner.lr = run.config.lr * ((updates + 1) / (WARM_UP_UPDATES + 1)) ** 2

    def _update_status(self) -> None:
        run, goal = self.run, self.run.config.stop_at_return
        recent = run._settled_return()
        if run.steps >= run.config.steps:
            run.status = "finished"
        elif goal is not None and recent is not None and recent >= goal:
            run.status = "reached"
        elif self.pause_at is not None and run.steps >= self.pause_at:
            run.status = "paused"

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except (InputError, RunError) as error:
            if self.run.steps:
                try:
                    self._keeper.save()
                    kept = f"The run is saved up to step {self.run.steps:,}: fix the cause, then "
                    kept += resume_command(self.run.dir)
                except RunError as failure:
                    kept = str(failure)
                error.args = (f"{error}\n{kept}",)
            raise
        except BaseException:
            if not self._guard.forced:  # which may have cut an update in two
                self._keeper.save()
            raise
        else:
            self._keeper.save()
        finally:
            if not self._guard.forced:
                self._keeper.draw()

    def _evaluate(self) -> None:
        from ppo.evaluation import evaluate
        from ppo.playing import BrokenEpisodeError

        run, episodes = self.run, self.run.config.eval_episodes
        seed = derive_seed(run.config.seed, "evaluation")
        with self.interruptible():
            while episodes and run.eval_return is None:
                try:
                    run.eval_return = evaluate(run.policy, run.envs, episodes, seed=seed).mean
                except BrokenEpisodeError:
                    continue  # each such failure uses up a restart
                except RunError as error:
                    where = f"That was in the closing evaluation. The run is saved in {run.dir}."
                    error.args = (f"{error}\n{where}",)
                    raise

    def _end_by_signal(self) -> None:
        """Returns only in a notebook, where the caller would otherwise lose hold of the run."""
        number = self._guard.received or signal.SIGINT
        if self._started and not self._guard.forced:
            self.run.status = "interrupted"
            notice(f"Saved at step {self.run.steps:,}. Resume with: {resume_command(self.run.dir)}")
            if number == signal.SIGINT and in_notebook():
                return
        elif hasattr(self, "_folder"):
            notice(f"Stopped. Resume with: {resume_command(self._folder.name)}")
        if number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + number) from None

    def _discard_if_empty(self, folder: RunFolder, raised: Any) -> None:
        if raised and issubclass(raised, Exception) and not (self._started and self.run.steps):
            folder.discard()


@contextlib.contextmanager
def _writing(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"can't write in {folder.name}: {error.strerror}.") from error
