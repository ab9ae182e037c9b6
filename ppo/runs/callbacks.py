"""Code that is called at the moments of a run: the user's, and the stock features."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ppo.errors import InputError, notice, user_code
from ppo.interfaces import State, UserCode
from ppo.runs.run import Run
from ppo.utils.importing import import_object

if TYPE_CHECKING:
    from ppo.algorithm.rollout import Rollout
    from ppo.inference.evaluation import Evaluation

MOMENTS = "on_start", "on_rollout", "on_update", "on_evaluation", "on_end"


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


class Function(Callback):
    """A plain function is `on_update`. It has no state, so a signal may cut it short."""

    def __init__(
        self,
        function: Callable[[Run], object],
        interruptible: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.function, self._interruptible = function, interruptible

    def on_update(self, run: Run) -> object:
        with self._interruptible():
            return self.function(run)


def users_callback(
    given: UserCode, interruptible: Callable[[], AbstractContextManager[None]]
) -> Callback:
    """From a callback, its class, a function, or the name of any of these."""
    thing = import_object(given) if isinstance(given, str) else given
    if isinstance(thing, type) and issubclass(thing, Callback):
        with user_code(f"making the callback {thing.__name__}"):
            thing = thing()
    elif isinstance(thing, Callback) and isinstance(given, str):
        thing = copy.deepcopy(thing)  # the next seed's run must find it as it is now
    if isinstance(thing, Callback):
        _check_methods(thing)
        return thing
    if not callable(thing) or (isinstance(thing, type) and hasattr(thing, "on_update")):
        raise InputError(f"callback must be a function or a ppo.Callback, not {thing!r:.60}.")
    return Function(thing, interruptible)


def _check_methods(callback: Callback) -> None:
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in MOMENTS:
            notice(
                f"warning: {type(callback).__name__}.{name}() is never called by the run. "
                f"Its moments are {', '.join(MOMENTS)}."
            )
    has = [
        getattr(type(callback), name) is not getattr(Callback, name)
        for name in ("state_dict", "load_state_dict")
    ]
    if has[0] != has[1]:
        raise InputError(
            f"{type(callback).__name__} needs both state_dict() and load_state_dict()."
        )


def call_each(callbacks: Iterable[Callback], moment: str, run: Run, *args: object) -> None:
    """The user's callbacks, whose errors are reported as theirs."""
    for callback in callbacks:
        is_plain = isinstance(callback, Function)
        with user_code("the callback" if is_plain else f"{type(callback).__name__}.{moment}()"):
            if getattr(callback, moment)(run, *args) is False:
                run.stop()
