"""What a user's learner and callbacks hold, which a resumed run must get back."""

import numpy as np
from torch import nn

from ppo.algorithm.ppo import PPO
from ppo.config.settings import OTHER_NAMES
from ppo.errors import notice, notice_once, suggest, user_code
from ppo.interfaces import State, UserCode
from ppo.networks.frozen import thaw
from ppo.networks.switches import set_switches, switches_of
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
        self._first = _settings_of(self._learner)
        self._names = set(vars(self._learner))
        # A setting stays among these once it is back at its first value: `on_start` may change it.
        self._changed: set[str] = set()
        is_watched = isinstance(run.policy, nn.Module) and (callbacks or is_seeded)
        self._policy = run.policy if is_watched else nn.Module()
        self._first_switches = switches_of(self._policy)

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
        """The learner's plain attributes that have been changed since it was made."""
        changed = {}
        for name, value in _settings_of(self._learner).items():
            is_first = value is self._first.get(name, self) and name not in self._changed
            if name.startswith("_") or is_first:
                continue
            if isinstance(value, SCALAR):
                changed[name] = value
            elif name in PPO_SETTINGS:
                notice_once(f"warning: run.learner.{name} is an object now, and is not saved.")
        self._changed |= changed.keys()
        return changed

    def state_dict(self) -> State:
        state = {"functions": self._functions, "settings": self.changed_settings()}
        state["switches"] = self._changed_switches()
        if not self._is_seeded:
            return state
        callbacks = [[type(one).__name__, _state_of(one)] for one in self._objects]
        learner = _state_of(self._learner) if self._has_own_state() else None
        return state | {"callbacks": callbacks, "learner": learner, "random": get_random_state()}

    def load_switches(self, state: State) -> None:
        """Before the optimizer's state, which is that of the weights that aren't frozen."""
        set_switches(self._policy, state.get("switches", {}))
        self._changed.update(state.get("switches", {}))

    def load_state_dict(self, state: State, changed: frozenset[str], is_own: bool) -> None:
        """Settings in `changed` were given anew. Another rank's state serves if not `is_own`."""
        if state.get("functions", 0) > self._functions:
            notice("warning: this run had a function as its callback, and goes on without it.")
        for name, value in state.get("settings", {}).items():
            if name not in changed:
                setattr(self._learner, name, value)
                self._changed.add(name)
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

    def _changed_switches(self) -> dict[str, bool]:
        now = switches_of(self._policy)
        self._changed.update(k for k, on in now.items() if on != self._first_switches.get(k, True))
        return {name: on for name, on in now.items() if name in self._changed}

    def _has_own_state(self) -> bool:
        return isinstance(self._learner, PPO) and bool(overridden(self._learner, ["state_dict"]))


def _settings_of(learner: UserCode) -> State:
    if not isinstance(learner, PPO):
        return dict(vars(learner))
    return vars(learner) | {"engine": learner.engine_choice.wanted, "compile": learner.compile}


def _state_of(owner: Callback | PPO) -> State:
    with user_code(f"{type(owner).__name__}.state_dict()"):
        return frozen(owner.state_dict(), owner)


def _load(owner: Callback | PPO, saved: State) -> None:
    with user_code(f"{type(owner).__name__}.load_state_dict()"):
        owner.load_state_dict(thaw(saved))
