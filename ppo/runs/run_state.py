"""A whole run as a checkpoint's content, and back."""

from ppo.algorithm.ppo import PPO
from ppo.interfaces import State, UserCode
from ppo.networks.acting import takes_released_masks_only
from ppo.runs.callbacks import Callback
from ppo.runs.env_setup import env_seed
from ppo.runs.run import Run
from ppo.runs.spec import RunSpec
from ppo.runs.user_state import UserState
from ppo.storage.checkpoint import describe_policy
from ppo.storage.weights import load_weights


class RunState:
    """A run is saved as it was at its latest `mark`: after an update and its callbacks.

    Stock code changes nothing but the environments between a mark and the next update's end, so
    the rest is gathered only when it is saved. Where `is_volatile`, all is copied at each mark.
    """

    def __init__(self, run: Run, spec: RunSpec, user: UserState, is_volatile: bool) -> None:
        self._run, self._spec, self._user, self._is_volatile = run, spec, user, is_volatile
        self._saved = spec.resumed["training"] if spec.resumed else {}
        self.stock: list[Callback] = []  # whose state is kept too
        self.changes = self._saved.get("changes", []) + spec.changes
        # Of each rank: its environments, and as "own" its user's state.
        self.ranks: list[State] = (
            [self._saved["envs"], *self._saved.get("other_ranks", [])] if self._saved else []
        )
        self._content: State | None = None

    def of_this_rank(self) -> State:
        return self._run.envs.tracker.snapshot() | {"own": self._user.state_dict()}

    def mark(self) -> None:
        if self._is_volatile:
            self._content = self._describe()

    def content(self) -> State:
        return self._content or self._describe()

    def restore_counts(self) -> None:
        """What `on_start` is to see of a resumed run."""
        run = self._run
        run.steps, run.seconds = self._saved["steps"], self._saved["seconds"]
        run.history.load_state_dict(self._saved)
        self._load_weights()

    def restore(self) -> None:
        """All the rest but the episodes, and the weights again: `on_start` may attach a module."""
        run, learner = self._run, self._run.learner
        has_own = run.ranks.rank < len(self.ranks) and "own" in self.ranks[run.ranks.rank]
        own = self.ranks[run.ranks.rank if has_own else 0].get("own", {})
        self._load_weights()
        self._user.load_switches(own)
        _stock_class(learner).load_state_dict(learner, self._saved["learner"])
        for callback in self.stock:
            callback.load_state_dict(self._saved)
        self._user.load_state_dict(own, self._spec.changed, has_own)

    def restore_envs(self) -> None:
        run, ranks = self._run, self._run.ranks
        if len(self.ranks) != ranks.size:
            change = f"at step {run.steps}: ranks {len(self.ranks)} -> {ranks.size}"
            self._spec.changes.append(change)
            self.changes.append(change)
        if ranks.rank < len(self.ranks):
            run.envs.tracker.use_released_masks_only(takes_released_masks_only(run.policy))
            seed = env_seed(run.config, ranks)
            run.envs.tracker.restore(self.ranks[ranks.rank], seed, self._spec.keeps_episodes)

    def _load_weights(self) -> None:
        if "weights" in (saved := self._spec.resumed or {}):  # a planner has none of its own
            load_weights(self._run.policy, saved)

    def _describe(self) -> State:
        run, learner = self._run, self._run.learner
        state = {
            "steps": run.steps,
            "seconds": run.seconds,
            "changes": self.changes,
            "learner": _stock_class(learner).state_dict(learner),
            "envs": self.ranks[0],
            "other_ranks": self.ranks[1:],
            **run.history.state_dict(),
        }
        for callback in self.stock:
            state |= callback.state_dict()
        return describe_policy(run.policy) | {"training": state}


def _stock_class(learner: object) -> UserCode:
    """Not a subclass of `PPO`, whose own `state_dict` need not call that of its base."""
    return PPO if isinstance(learner, PPO) else type(learner)
