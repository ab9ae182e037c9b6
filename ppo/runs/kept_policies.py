"""Policies that are kept beside the last: the best, and one every so many steps."""

import math
from pathlib import Path

from ppo.inference.evaluation import Evaluation
from ppo.interfaces import State
from ppo.runs.callbacks import Callback
from ppo.runs.evaluator import is_due
from ppo.runs.run import Run
from ppo.storage.checkpoint import describe_policy, write_checkpoint
from ppo.storage.locations import BEST


class KeptPolicies(Callback):
    """With `eval_every` the best is by that score, and else by the recent training return."""

    def __init__(self, run: Run) -> None:
        self.unwritten: dict[str, State] = {}  # by the name of the file
        self._best_return = self._best_score = -math.inf
        # Gathering them takes longer than copying them, but a user's code may replace them.
        is_stock = not (run.config.callback or run.config.policy or run.config.learner)
        self._tensors = run.policy.state_dict(keep_vars=True) if is_stock else None

    def on_update(self, run: Run) -> None:
        if is_due(run, run.config.keep_every):
            self._keep(run, f"step-{run.steps}.safetensors")
        if run.config.is_scored and self._best_score > -math.inf:
            return
        recent = run.history.settled_return()
        if recent is None or recent > self._best_return:
            self._keep(run, BEST)
            self._best_return = -math.inf if recent is None else recent

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        # Once every game is won, the later policy is likely the stronger.
        is_tie = evaluation.wins is not None and evaluation.merit == self._best_score
        if evaluation.merit > self._best_score or is_tie:
            self._keep(run, BEST)
            self._best_score = evaluation.merit

    def write(self, folder: Path) -> None:
        for name in list(self.unwritten):
            write_checkpoint(folder / name, self.unwritten[name])
            del self.unwritten[name]

    def state_dict(self) -> State:
        return {"best_return": self._best_return, "best_score": self._best_score}

    def load_state_dict(self, state: State) -> None:
        self._best_return = state["best_return"]
        self._best_score = state.get("best_score", -math.inf)

    def _keep(self, run: Run, name: str) -> None:
        self.unwritten[name] = describe_policy(run.policy, self._tensors)
