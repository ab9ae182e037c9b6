"""A run under way: which callbacks it has, and what happens around each update."""

import contextlib
import time
from collections.abc import Iterator

from ppo.algorithm.checks import per_step
from ppo.algorithm.rollout import Rollout
from ppo.config.files import is_recorded
from ppo.engines.select import useful_threads
from ppo.errors import DivergedError, user_code
from ppo.inference.evaluation import Evaluation
from ppo.interfaces import Numbers
from ppo.networks.encoders import in_bfloat16
from ppo.networks.threads import torch_threads
from ppo.report.metrics import MetricsFile
from ppo.report.progress import say
from ppo.report.tensorboard_log import TensorBoardLog
from ppo.runs import start
from ppo.runs.callbacks import Callback, call_each, users_callback
from ppo.runs.checkpointer import Checkpointer
from ppo.runs.closing import closing_score, saving
from ppo.runs.history import RolloutStats
from ppo.runs.learner_setup import PPO_SETTINGS
from ppo.runs.method import Method
from ppo.runs.opening import Opened, Options
from ppo.runs.random_state import get_random_state, seed_globals, set_random_state
from ppo.runs.run import Run
from ppo.runs.run_state import RunState
from ppo.runs.signals import SignalGuard
from ppo.runs.stock_callbacks import ProgressDisplay, SideFile, Stopping
from ppo.runs.summary import summary
from ppo.runs.user_state import UserState
from ppo.storage.locations import METRICS
from ppo.storage.weights import loading_on_attachment
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

# A simulator has no workers that need the cores, and so many copies repay torch's threads.
THREADED_COPIES = 2048


class Session:
    """After an update come the stock callbacks that judge it, the user's, and those that write."""

    def __init__(
        self,
        opened: Opened,
        options: Options,
        method: Method,
        envs: parallelEnv,
        ranks: ProcessGroup,
        guard: SignalGuard,
        stack: contextlib.ExitStack,
    ) -> None:
        self._spec, self._method, self._guard, self._stack = opened.spec, method, guard, stack
        self._quiet, self.interruptible = options.quiet or ranks.rank > 0, guard.interruptible
        config = opened.spec.config
        has_callback = any(map(is_recorded, config.callback))
        self._is_seeded = bool(config.policy or config.learner or has_callback)
        if self._is_seeded:  # alike on all ranks, so that they make the same modules
            stack.callback(set_random_state, get_random_state())
            seed_globals(config.seed)
        learner = method.make_learner(opened.spec, envs, ranks)
        self.run = run = Run(opened.spec.config, opened.name, envs, learner, ranks)
        is_wide = envs.stepper.on_tensors and envs.num_envs >= THREADED_COPIES
        threads = ranks.cores() if is_wide else useful_threads(run.policy, ranks.cores())
        stack.enter_context(torch_threads(threads))
        if config.bfloat16:
            stack.enter_context(in_bfloat16(run.policy))
        self._users = [users_callback(one, self.interruptible) for one in config.callback]
        self._user_state = UserState(run, self._users, self._is_seeded)
        is_volatile = self._is_seeded or config.is_scored
        self._state = RunState(run, opened.spec, self._user_state, is_volatile)
        self._add_stock_callbacks(opened, options)

    def _add_stock_callbacks(self, opened: Opened, options: Options) -> None:
        run, config, folder = self.run, self.run.config, opened.folder
        self._judges: list[Callback] = [Stopping(options.pause_at), *self._method.callbacks()]
        self._writers: list[Callback] = [options.reporter] if options.reporter else []
        self._evaluator = self.checkpointer = None
        if config.is_scored or config.eval_env or config.eval_env_kwargs:
            with self.interruptible():
                self._evaluator = self._method.make_evaluator(
                    run, self._tell_evaluation, self._stack
                )
        if folder:
            self.checkpointer = Checkpointer(run, folder, self._state.changes, self._state.content)
            self._judges.append(self.checkpointer.kept)
            self._writers += [*self._method.reporters, self.checkpointer.metrics, self.checkpointer]
            if self._spec.resumed and (steps := self._spec.resumed["training"]["steps"]):
                MetricsFile(folder.path / METRICS, run.metrics).read(steps)
        if folder and config.tensorboard:
            log = SideFile(
                "TensorBoard's file", folder, lambda path: TensorBoardLog(path, run.metrics)
            )
            self._writers.append(log)
        if not self._quiet:
            self._writers.append(ProgressDisplay())
        self._state.stock = self._judges

    @contextlib.contextmanager
    def running(self, notes_rounding: bool) -> Iterator[None]:
        run, config = self.run, self.run.config
        self._start(notes_rounding)
        with contextlib.ExitStack() as ending:
            for callback in self._writers:
                callback.on_start(run)
                ending.callback(callback.on_end, run)
            ending.push(self._end)
            self._began = time.perf_counter()
            with contextlib.ExitStack() as stack:
                if self.checkpointer:
                    stack.enter_context(saving(self.checkpointer, self._guard))
                run.envs.tracker.is_training = True
                stack.callback(setattr, run.envs.tracker, "is_training", False)
                stack.push(self._undo_ruinous_settings)
                if config.policy or config.learner:
                    stack.enter_context(user_code("your policy or learner"))
                yield
            if self.checkpointer:
                held_out = self._evaluator if config.eval_env or config.eval_env_kwargs else None
                with self.interruptible():
                    run.eval_return = closing_score(run, self._method, held_out)
        if not self._quiet:
            say(summary(run))

    def after_rollout(self, rollout: Rollout) -> None:
        """Hear from the other ranks now, so that a finished update needs nothing more of them."""
        run, stats = self.run, RolloutStats.of(rollout)
        if self._is_seeded:
            self._call_users("on_rollout", rollout)
            rollout.rewards = per_step(rollout.rewards, rollout, "a callback left rewards")
        self._stats = run.ranks.gather(stats)
        self._others = []
        if run.ranks.size > 1:
            self._others = run.ranks.gather_at_first(run.envs.tracker.snapshot())[1:]

    def after_update(self, metrics: Numbers) -> None:
        run = self.run
        self._add_row(metrics)
        provenance = run.policy.provenance
        provenance.wrappers = run.envs.tracker.wrappers
        provenance.copies_per_process = run.envs.num_envs // max(run.workers, 1)
        self._settings_used = self._user_state.changed_settings()
        if self._evaluator:  # if this fails, the run is saved as it was before the update
            with self.interruptible():
                self._evaluator.on_update(run)
        for callback in self._judges:
            callback.on_update(run)
        try:
            self._call_users("on_update")
            self._hear_other_ranks()
        finally:
            self._state.ranks = [self._state.of_this_rank(), *self._others]
            self._state.mark()
        for callback in self._writers:
            callback.on_update(run)
        run.early_logs = {} if run.status == "running" else None
        self._began = time.perf_counter()

    def _start(self, notes_rounding: bool) -> None:
        run, spec, state = self.run, self._spec, self._state
        if spec.resumed:
            state.restore_counts()
        else:
            if self.checkpointer:
                start.announce(run, spec, self._quiet, notes_rounding)
            with self.interruptible():
                start.prepare(run, self._method, self._quiet)
        for callback in self._judges:
            callback.on_start(run)
        self._call_users("on_start")
        if self._is_seeded:
            seed_globals(run.config.seed, run.ranks.rank + 1, run.steps)
        if spec.resumed:
            state.restore()
            self._stack.enter_context(loading_on_attachment(run.policy))
            if run.status == "running":
                with self.interruptible():
                    state.restore_envs()
            if self.checkpointer:
                start.announce(run, spec, self._quiet, notes_rounding)
        else:
            state.ranks = [state.of_this_rank()]
        self._settings_used = self._user_state.changed_settings()
        state.mark()
        run.envs.stepper.settle()

    def _add_row(self, metrics: Numbers) -> None:
        run = self.run
        run.steps += run.steps_per_update
        run.seconds += time.perf_counter() - self._began
        run.history.add(self._stats)
        row = {"steps": run.steps, "seconds": round(run.seconds, 4)} | run.history.means() | metrics
        row, run.early_logs = row | (run.early_logs or {}), None
        run.metrics.append(row | run.history.info_means())

    def _call_users(self, moment: str, *args: object) -> None:
        if self._users:
            self._user_state.note_names()
            call_each(self._users, moment, self.run, *args)
            self._user_state.warn_of_new_names()

    def _tell_evaluation(self, evaluation: Evaluation) -> None:
        for callback in self._judges:
            callback.on_evaluation(self.run, evaluation)
        self._call_users("on_evaluation", evaluation)

    def _hear_other_ranks(self) -> None:
        run = self.run
        if run.ranks.size > 1 and (self._users or self._is_seeded):
            self._others = run.ranks.gather_at_first(self._state.of_this_rank())[1:]
            if "stopped" in run.ranks.gather(run.status) and run.status in ("running", "paused"):
                run.status = "stopped"

    def _undo_ruinous_settings(self, kind: type | None, *_: object) -> None:
        """What a callback set for an update that diverged is not saved."""
        if kind and issubclass(kind, DivergedError) and "own" in self._state.ranks[0]:
            own = self._state.ranks[0]["own"]
            own["settings"] = {
                **{k: v for k, v in own["settings"].items() if k not in PPO_SETTINGS},
                **{k: v for k, v in self._settings_used.items() if k in PPO_SETTINGS},
            }

    def _end(self, kind: type | None, *_: object) -> None:
        if kind:
            is_signal = issubclass(kind, KeyboardInterrupt) or self._guard.received
            self.run.status = "interrupted" if is_signal else "failed"
        self.run.early_logs = None if len(self.run.metrics) else {}
        if not self._guard.forced:
            self._call_users("on_end")
