"""Code that is called at the moments of a run: the user's, and the stock features."""

from typing import TYPE_CHECKING, Any

from ppo.interfaces import State
from ppo.runs.run import Run

if TYPE_CHECKING:
    from ppo.algorithm.rollout import Rollout
    from ppo.evaluation.scores import Evaluation


class Callback:
    """Override the moments that you need. `run.stop()` ends the run after the present update."""

    def on_start(self, run: Run) -> Any:
        """Before the first rollout, also of a resumed run. Saved state is put back after it."""

    def on_rollout(self, run: Run, rollout: "Rollout") -> Any:
        """Before the update, which learns from `rollout.rewards` and `rollout.extras` as left."""

    def on_update(self, run: Run) -> Any:
        """After the update, whose row is `run.metrics[-1]`. Returning False stops the run."""

    def on_evaluation(self, run: Run, evaluation: "Evaluation") -> Any:
        """After each score of `eval_every`, and before that update's `on_update`."""

    def on_end(self, run: Run) -> Any:
        """However the run ends, after its last save and any closing evaluation."""

    def state_dict(self) -> State:
        """What the checkpoint is to keep: tensors, arrays and plain data."""
        return {}

    def load_state_dict(self, state: State) -> Any:
        """Take back what `state_dict` gave."""


class StockCallback(Callback):
    """The package's own have further moments. The keys of their `state_dict`s must not clash.

    All ranks must stop together, so one that stops by a rank's own figure gathers it first.
    """

    def evaluate(self, run: Run) -> "Evaluation | None":
        """Right after the update. If it fails, the run is saved as it was before the update."""
        return None

    def on_commit(self, run: Run) -> None:
        """After all `on_update`s, even one that failed. What there is now is to be saved."""

    def on_report(self, run: Run) -> None:
        """After that. The update's row is complete."""

    def on_stop(self, run: Run, error: BaseException | None) -> None:
        """The loop has ended, with this error or none."""

    def on_finish(self, run: Run) -> None:
        """After `on_stop`, if there was no error."""
