"""A whole run as a checkpoint's content, and back."""

import contextlib

from ppo.algorithm.ppo import PPO
from ppo.algorithm.rollout import Rollout
from ppo.errors import DivergedError
from ppo.interfaces import State, UserCode
from ppo.nn.random_state import seed_globals
from ppo.runs.callbacks import StockCallback
from ppo.runs.env_setup import env_seed
from ppo.runs.learner_setup import PPO_SETTINGS
from ppo.runs.run import Run
from ppo.runs.signals import SignalGuard
from ppo.runs.spec import RunSpec
from ppo.runs.users import UsersCallback, UserState
from ppo.storage.checkpoint import describe_policy
from ppo.storage.weights import load_weights, loading_on_attachment


class RunState(StockCallback):
    """A run is saved as it was at its latest commit. It follows all whose state it keeps.

    Stock code changes nothing but the environments between a commit and the next update's end, so
    the rest is gathered only when it is saved. With other code, all is copied at each commit.
    """

    def __init__(
        self,
        run: Run,
        spec: RunSpec,
        callbacks: list[StockCallback],
        guard: SignalGuard,
        stack: contextlib.ExitStack,
    ) -> None:
        self._run, self._spec, self._callbacks, self._guard = run, spec, list(callbacks), guard
        users = [one for one in callbacks if isinstance(one, UsersCallback)]
        self._user = UserState(run, users, run.config.runs_own_code)
        self._may_change = bool(users or run.config.runs_own_code)  # in `on_update`
        self._saved = spec.resumed["training"] if spec.resumed else {}
        # Of each rank: its environments, and as "own" its user's state.
        self._ranks = [self._saved["envs"], *self._saved["other_ranks"]] if self._saved else []
        self._others: list[State] = []
        self._content: State | None = None
        self._stack = stack
        stack.callback(setattr, run.envs.tracker, "is_training", False)
        if self._saved:  # what `on_start` is to see
            run.steps, run.seconds = self._saved["steps"], self._saved["seconds"]
            run.history.load_state_dict(self._saved)
            self._load_weights()

    def on_start(self, run: Run) -> None:
        self._user.note_start()
        if run.config.runs_own_code:
            seed_globals(run.config.seed, run.ranks.rank + 1, run.steps)
        if self._saved:
            self._restore(run)
            if run.status == "running":
                with self._guard.interruptible():
                    self._restore_envs(run)
            self._stack.enter_context(loading_on_attachment(run.policy))
        else:
            self._ranks = [self._of_this_rank()]
        self._settings_used = self._settings_now = self._user.changed_settings()
        self._copy()
        run.envs.stepper.settle()
        run.envs.tracker.is_training = True

    def on_rollout(self, run: Run, rollout: Rollout) -> None:
        self._settings_used, self._settings_now = self._settings_now, self._user.changed_settings()
        if run.ranks.size > 1:  # now, so that a finished update needs nothing more of them
            self._others = run.ranks.gather_at_first(run.envs.tracker.snapshot())[1:]

    def on_update(self, run: Run) -> None:
        if run.ranks.size > 1 and self._may_change:
            self._others = run.ranks.gather_at_first(self._of_this_rank())[1:]
            if "stopped" in run.ranks.gather(run.status) and run.status in ("running", "paused"):
                run.status = "stopped"

    def on_commit(self, run: Run) -> None:
        self._ranks = [self._of_this_rank(), *self._others]
        self._copy()

    def on_stop(self, run: Run, error: BaseException | None) -> None:
        run.envs.tracker.is_training = False
        # What a callback set for an update that diverged is not saved.
        if isinstance(error, DivergedError) and (own := self._ranks[0].get("own")):
            kept = {k: v for k, v in own["settings"].items() if k not in PPO_SETTINGS}
            own["settings"] = kept | {
                k: v for k, v in self._settings_used.items() if k in PPO_SETTINGS
            }

    def content(self) -> State:
        return self._content or self._describe()

    def _copy(self) -> None:
        if self._run.config.runs_own_code or self._run.config.is_scored:
            self._content = self._describe()

    def _of_this_rank(self) -> State:
        return self._run.envs.tracker.snapshot() | {"own": self._user.state_dict()}

    def _describe(self) -> State:
        run = self._run
        state = {
            "steps": run.steps,
            "seconds": run.seconds,
            "changes": self._spec.all_changes(),
            "learner": _stock_class(run.learner).state_dict(run.learner),
            "envs": self._ranks[0],
            "other_ranks": self._ranks[1:],
            **run.history.state_dict(),
        }
        for callback in self._callbacks:
            state |= callback.state_dict()
        return describe_policy(run.policy) | {"training": state}

    def _restore(self, run: Run) -> None:
        """All but the episodes, and the weights again: `on_start` may have attached a module."""
        has_own = run.ranks.rank < len(self._ranks) and "own" in self._ranks[run.ranks.rank]
        own = self._ranks[run.ranks.rank if has_own else 0].get("own", {})
        self._load_weights()
        self._user.load_switches(own)
        _stock_class(run.learner).load_state_dict(run.learner, self._saved["learner"])
        for callback in self._callbacks:
            callback.load_state_dict(self._saved)
        self._user.load_state_dict(own, self._spec.changed, has_own)

    def _restore_envs(self, run: Run) -> None:
        rank, size, before = run.ranks.rank, run.ranks.size, len(self._ranks)
        if before != size:
            self._spec.changes.append(f"at step {run.steps}: ranks {before} -> {size}")
        if rank < before:
            seed = env_seed(run.config, run.ranks)
            run.envs.tracker.restore(self._ranks[rank], seed, self._spec.keeps_episodes)

    def _load_weights(self) -> None:
        if "weights" in (saved := self._spec.resumed or {}):  # a planner has none of its own
            load_weights(self._run.policy, saved)


class Horizon(StockCallback):
    """So that `compute_gae` in a callback takes the gamma and lambda that the update will."""

    def on_rollout(self, run: Run, rollout: Rollout) -> None:
        if isinstance(run.learner, PPO):
            rollout.gamma, rollout.gae_lambda = run.learner.gamma, run.learner.gae_lambda


def _stock_class(learner: object) -> UserCode:
    """Not a subclass of `PPO`, whose own `state_dict` need not call that of its base."""
    return PPO if isinstance(learner, PPO) else type(learner)
