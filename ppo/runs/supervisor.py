"""A run from its opening to its close, however it ends."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from ppo.errors import InputError, RunError, notice, user_code
from ppo.extensions import method_for
from ppo.report.progress import in_notebook, open_progress, say
from ppo.runs.commands import resume_command
from ppo.runs.method import Method
from ppo.runs.opening import Request, open_run, writing_in
from ppo.runs.ranks import RankLostError, is_follower, join_group
from ppo.runs.run import RolloutStats, Run
from ppo.runs.setup import env_seed, useful_threads
from ppo.runs.signals import SignalGuard
from ppo.runs.spec import RunSpec
from ppo.runs.summary import opening, summary
from ppo.utils.seeds import derive_seed

if TYPE_CHECKING:
    from ppo.algorithm.rollout import Rollout


class Supervisor:
    """Does for the training loop all that isn't learning: saving, reporting and stopping."""

    run: Run
    notes_rounding: ClassVar[bool] = True

    def __init__(self, pause_at: int | None, quiet: bool) -> None:
        self.pause_at, self.quiet = pause_at, quiet or is_follower()
        self._guard = SignalGuard()
        self.interruptible = self._guard.interruptible
        self._started = False
        self._began = 0.0  # when the rollout under way did
        self._other_ranks: list[dict[str, Any]] = []  # the snapshots of their environments

    @contextlib.contextmanager
    def running(self, request: Request) -> Iterator[Run]:
        self.ranks = join_group()
        with self._guard, contextlib.ExitStack() as stack:
            try:
                self._open(stack, request)
                progress = open_progress(self.run.steps, self.run.total_steps, "step", self.quiet)
                with self._saving(), progress as self._progress:
                    yield self.run
                self._evaluate()
            except (KeyboardInterrupt, RankLostError) as error:
                # A signal to the whole job ends some ranks a moment before the others.
                if isinstance(error, RankLostError) and not self._guard.received:
                    raise
                self._end_by_signal()
                return
            if not self.quiet:
                say(summary(self.run))

    def before_update(self, rollout: "Rollout") -> None:
        """Hear from the other ranks now, so that a finished update needs nothing more of them."""
        self._tallies = self.ranks.gather(RolloutStats.of(rollout))
        if self.ranks.size > 1:
            self._other_ranks = self.ranks.gather_at_first(self.run.envs.tracker.snapshot())[1:]

    def after_update(
        self, metrics: dict[str, float], callback: Callable[[Run], Any] | None
    ) -> None:
        run = self.run
        run._record(self._tallies, metrics, time.perf_counter() - self._began)
        self._checkpointer.note_update(self._other_ranks)
        self._update_status()
        self._method.before_rollout(run)
        if callback:
            self._call_back(callback)
        self._checkpointer.keep_up()
        self._progress.show(
            run.steps, run.metrics[-1]["episode_return"], run.steps - self._progress.first
        )
        self._began = time.perf_counter()

    def _call_back(self, callback: Callable[[Run], Any]) -> None:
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

    def _open(self, stack: contextlib.ExitStack, request: Request) -> None:
        spec, self._name, folder = open_run(request, self.ranks, stack)
        if folder and not request.resume:
            stack.push(lambda kind, *_: folder.discard() if self._came_to_nothing(kind) else None)
        self._method: Method = method_for(spec.config)
        with self.interruptible():
            envs = stack.enter_context(self._method.open_envs(spec, self.ranks))
        # Only now is torch imported, while the workers load numba.
        from ppo.networks.threads import torch_threads
        from ppo.runs.checkpointer import Checkpointer, Follower

        learner = self._method.make_learner(spec, envs, self.ranks)
        self.run = run = Run(spec.config, self._name, envs, learner, self.ranks)
        self._checkpointer = Checkpointer(run, folder.path) if folder else Follower(run)
        stack.enter_context(torch_threads(useful_threads(run.policy, self.ranks)))
        if spec.resumed:
            self._checkpointer.restore(spec.resumed)
        self._update_status()
        if spec.resumed and run.status == "running":
            with self.interruptible():
                self._restore_envs(spec, spec.resumed["training"])
        self._announce(spec, self.notes_rounding and "steps" in request.given)
        if not spec.resumed:
            self._prepare()
        self._method.before_rollout(run)
        envs.stepper.settle()
        self._started, self._began = True, time.perf_counter()

    def _restore_envs(self, spec: RunSpec, state: dict[str, Any]) -> None:
        snapshots, ranks = [state["envs"], *state.get("other_ranks", [])], self.ranks
        if len(snapshots) != ranks.size:
            spec.changes.append(f"at step {self.run.steps}: ranks {len(snapshots)} -> {ranks.size}")
        if ranks.rank < len(snapshots):
            seed = env_seed(spec.config, ranks)
            self.run.envs.tracker.restore(snapshots[ranks.rank], seed, spec.keeps_episodes)

    def _announce(self, spec: RunSpec, steps_given: bool) -> None:
        run = self.run
        if self.ranks.rank:
            return
        for change in spec.changes:
            notice(f"note: changed {change}")
        self._checkpointer.changes += spec.changes
        with writing_in(self._name):
            self._checkpointer.write_config()
        if not self.quiet:
            say(opening(run))
        if steps_given and run.total_steps > run.config.steps > run.steps:
            (notice if self.quiet else say)(
                f"note: {run.config.steps:,} steps are rounded up to {run.total_steps:,}, "
                "a whole number of rollouts."
            )

    def _prepare(self) -> None:
        with self.interruptible():
            report = None if self.ranks.rank else self._method.prepare(self.run)
        if report and not self.quiet:
            say(report)
        if self.ranks.size > 1:  # machines may round even the first weights differently
            weights = {name: value.cpu() for name, value in self.run.policy.state_dict().items()}
            self.run.policy.load_state_dict(self.ranks.share(weights))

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
            if self.run.steps and not self.ranks.rank:
                try:
                    self._checkpointer.save()
                    kept = f"The run is saved up to step {self.run.steps:,}: fix the cause, then "
                    kept += resume_command(self.run.dir)
                except RunError as failure:
                    kept = str(failure)
                error.args = (f"{error}\n{kept}",)
            raise
        except BaseException:
            if not self._guard.forced:  # which may have cut an update in two
                self._checkpointer.save()
            raise
        else:
            self._checkpointer.save()
        finally:
            if not self._guard.forced:
                self._checkpointer.draw()

    def _evaluate(self) -> None:
        from ppo.inference.playing import BrokenEpisodeError

        run, episodes = self.run, 0 if self.ranks.rank else self.run.config.eval_episodes
        seed = derive_seed(run.config.seed, "evaluation")
        with self.interruptible():
            while episodes:
                try:
                    run.eval_return = self._method.score(run, episodes, seed)
                    return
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
            if not self.ranks.rank:
                notice(
                    f"Saved at step {self.run.steps:,}. Resume with: {resume_command(self._name)}"
                )
            if number == signal.SIGINT and in_notebook():
                return
        elif hasattr(self, "_name") and not self.ranks.rank:
            notice(f"Stopped. Resume with: {resume_command(self._name)}")
        if number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + number) from None

    def _came_to_nothing(self, raised: Any) -> bool:
        failed = raised and issubclass(raised, Exception)
        return bool(failed and not (self._started and self.run.steps))
