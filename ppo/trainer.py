"""The training loop. All that isn't learning, such as saving and scoring, is a callback."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ppo.algorithm.rollout import collect_trajectories
from ppo.errors import user_code
from ppo.runs.callbacks import StockCallback
from ppo.runs.run import RolloutStats, Run
from ppo.runs.signals import SignalGuard


@dataclass
class Trainer:
    """Each moment reaches the callbacks in the order of their list."""

    run: Run
    callbacks: list[StockCallback]
    guard: SignalGuard

    def train(self) -> None:
        self._call("on_start")
        self.run.clock.end_startup()
        with self._ending():
            with self._stopping():
                while self.run.status == "running":
                    self._update()
            with self.guard.interruptible():
                self._call("on_finish")

    def _update(self) -> None:
        """A signal drops a rollout that is under way, and lets an update finish."""
        run, config, before = self.run, self.run.config, self.run.clock.training()
        run.begin_row()
        with self.guard.interruptible(), run.clock.timing("acting"):
            rollout = collect_trajectories(
                run.envs,
                run.policy,
                config.rollout_length,
                engine=config.engine,
                noise_correlation=config.noise_correlation,
                stagger=config.stagger,
                info_keys=config.info_keys,
                compiler=getattr(run.learner, "compiler", None),
            )
        stats = RolloutStats.of(rollout)  # before a callback edits the rewards
        self._call("on_rollout", rollout)
        with run.clock.timing("learning"):
            each_rank = run.ranks.gather(stats)  # now, so that a finished update needs no other
            metrics = run.learner.update(rollout, progress=run.steps / run.total_steps)
        run.add_row(each_rank, metrics, run.clock.training() - before)
        for callback in self.callbacks:
            if evaluation := callback.evaluate(run):
                self._call("on_evaluation", evaluation)
        try:
            self._call("on_update")
        finally:  # the update counts even if a user's callback fails
            self._call("on_commit")
        self._call("on_report")

    def _call(self, moment: str, *args: object) -> None:
        for callback in self.callbacks:
            getattr(callback, moment)(self.run, *args)

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        is_own = self.run.config.policy or self.run.config.learner
        try:
            with user_code("your policy or learner") if is_own else contextlib.nullcontext():
                yield
        except BaseException as error:
            self._call("on_stop", error)
            raise
        self._call("on_stop", None)

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """Each callback gets its `on_end`, whatever another's does."""
        with contextlib.ExitStack() as stack:
            for callback in reversed(self.callbacks):
                stack.callback(callback.on_end, self.run)
            stack.callback(self.run.end_rows)
            try:
                yield
            except BaseException as error:
                is_signal = isinstance(error, KeyboardInterrupt) or self.guard.received
                self.run.status = "interrupted" if is_signal else "failed"
                raise
