"""What a user's learner and callbacks hold, which a resumed run must get back."""

import numpy as np

from ppo.algorithm.ppo import PPO
from ppo.config.settings import OTHER_NAMES
from ppo.errors import notice, notice_once, suggest, user_code
from ppo.interfaces import State, UserCode
from ppo.networks.frozen import thaw
from ppo.runs.callbacks import Callback, Function
from ppo.runs.learner_setup import PPO_SETTINGS
from ppo.runs.random_state import get_random_state, set_random_state
from ppo.runs.run import Run
from ppo.storage.weights import frozen
from ppo.utils.overrides import overridden

SCALAR = bool | int | float | str | np.number | None


class UserState:
    """Of one rank. `is_seeded` says that the run owns the global random generators."""

    def __init__(self, run: Run, callbacks: list[Callback], is_seeded: bool) -> None:
        self._learner: UserCode = getattr(run.learner, "ppo", run.learner)
        self._objects = [one for one in callbacks if not isinstance(one, Function)]
        self._functions, self._is_seeded = len(callbacks) - len(self._objects), is_seeded
        self._first = dict(vars(self._learner))
        self._names = set(self._first)

    def note_names(self) -> None:
        """Call before callbacks, and `warn_of_new_names` after them."""
        self._names = set(vars(self._learner))

    def warn_of_new_names(self) -> None:
        for name in vars(self._learner).keys() - self._names:
            known = [key for key in self._names if not key.startswith("_")]
            if not hasattr(type(self._learner), name):  # or it overrides a method
                notice_once(
                    f"warning: a callback set run.learner.{name}, which the learner didn't have."
                    + suggest(OTHER_NAMES.get(name, name), known)
                )

    def changed_settings(self) -> State:
        """The learner's plain attributes that are no longer what it was made with."""
        changed = {}
        for name, value in vars(self._learner).items():
            if name.startswith("_") or value is self._first.get(name, self):
                continue
            if isinstance(value, SCALAR):
                changed[name] = value
            elif name in PPO_SETTINGS:
                notice_once(f"warning: run.learner.{name} is an object now, and is not saved.")
        return changed

    def state_dict(self) -> State:
        state = {"functions": self._functions, "settings": self.changed_settings()}
        if not self._is_seeded:
            return state
        callbacks = [[type(one).__name__, _state_of(one)] for one in self._objects]
        learner = _state_of(self._learner) if self._has_own_state() else None
        return state | {"callbacks": callbacks, "learner": learner, "random": get_random_state()}

    def load_state_dict(self, state: State, changed: frozenset[str], is_own: bool) -> None:
        """Settings in `changed` were given anew. Another rank's state serves if not `is_own`."""
        if state.get("functions", 0) > self._functions:
            notice("warning: this run had a function as its callback, and goes on without it.")
        for name, value in state.get("settings", {}).items():
            if name not in changed:
                setattr(self._learner, name, value)
        waiting = list(self._objects)
        for name, saved in state.get("callbacks", []):
            callback = next((one for one in waiting if type(one).__name__ == name), None)
            if callback is not None:
                waiting.remove(callback)
                _load(callback, saved)
        if state.get("learner") is not None:
            _load(self._learner, state["learner"])
        if "random" in state and is_own:
            set_random_state(state["random"])

    def _has_own_state(self) -> bool:
        return isinstance(self._learner, PPO) and bool(overridden(self._learner, ["state_dict"]))


def _state_of(owner: Callback | PPO) -> State:
    with user_code(f"{type(owner).__name__}.state_dict()"):
        return frozen(owner.state_dict(), owner)


def _load(owner: Callback | PPO, saved: State) -> None:
    with user_code(f"{type(owner).__name__}.load_state_dict()"):
        owner.load_state_dict(thaw(saved))
