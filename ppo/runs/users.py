"""A user's callbacks in the trainer's list, and what a resumed run must give back to their code."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from ppo.algorithm.checks import per_step
from ppo.algorithm.ppo import PPO
from ppo.algorithm.rollout import Rollout
from ppo.config.settings import OTHER_NAMES
from ppo.errors import InputError, notice, notice_once, suggest, user_code
from ppo.evaluation.scores import Evaluation
from ppo.interfaces import State, UserCode
from ppo.nn.provenance import provenance_of
from ppo.nn.random_state import get_random_state, set_random_state
from ppo.nn.state import set_switches, switches_of, thaw
from ppo.redaction import is_secret
from ppo.runs.callbacks import Callback, StockCallback
from ppo.runs.learner_setup import PPO_SETTINGS
from ppo.runs.run import Run
from ppo.runs.signals import SignalGuard
from ppo.storage.weights import frozen
from ppo.utils.importing import import_object
from ppo.utils.overrides import overridden

MOMENTS = "on_start", "on_rollout", "on_update", "on_evaluation", "on_end"
SCALAR = bool | int | float | str | np.number | None


class UsersCallback(StockCallback):
    """From a callback, its class, a function, or the name of any of these."""

    def __init__(self, given: UserCode, guard: SignalGuard) -> None:
        thing = import_object(given) if isinstance(given, str) else given
        if isinstance(thing, type) and issubclass(thing, Callback):
            with user_code(f"making the callback {thing.__name__}"):
                thing = thing()
        elif isinstance(thing, Callback) and isinstance(given, str):
            thing = copy.deepcopy(thing)  # the next seed's run must find it as it is now
        if isinstance(thing, Callback):
            _check_methods(thing)
        elif not callable(thing) or (isinstance(thing, type) and hasattr(thing, "on_update")):
            raise InputError(f"callback must be a function or a ppo.Callback, not {thing!r:.60}.")
        self.own, self._guard = thing, guard

    def on_start(self, run: Run) -> None:
        self._call("on_start", run)

    def on_rollout(self, run: Run, rollout: Rollout) -> None:
        if isinstance(self.own, Callback):
            self._call("on_rollout", run, rollout)
            rollout.rewards = per_step(rollout.rewards, rollout, "a callback left rewards")

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        self._call("on_evaluation", run, evaluation)

    def on_update(self, run: Run) -> None:
        if isinstance(self.own, Callback):
            return self._call("on_update", run)
        # A plain function has no state, so a signal may cut it short.
        with _watching(run), user_code("the callback"), self._guard.interruptible():
            _stop_if_false(run, self.own(run))

    def on_end(self, run: Run) -> None:
        if isinstance(self.own, Callback) and not self._guard.forced:
            with user_code(f"{type(self.own).__name__}.on_end()"):
                self.own.on_end(run)

    def _call(self, moment: str, run: Run, *args: object) -> None:
        if isinstance(self.own, Callback):
            with _watching(run), user_code(f"{type(self.own).__name__}.{moment}()"):
                _stop_if_false(run, getattr(self.own, moment)(run, *args))


def _check_methods(callback: Callback) -> None:
    kind = type(callback)
    for name in dir(kind):
        if name.startswith("on_") and name not in MOMENTS:
            notice(
                f"warning: {kind.__name__}.{name}() is never called by the run. "
                f"Its moments are {', '.join(MOMENTS)}."
            )
    saves = kind.state_dict is not Callback.state_dict
    if saves != (kind.load_state_dict is not Callback.load_state_dict):
        raise InputError(f"{kind.__name__} needs both state_dict() and load_state_dict().")


def _stop_if_false(run: Run, result: Any) -> None:
    """Also NumPy's and torch's, which comparing their numbers gives. Zero and None are not."""
    is_single = hasattr(result, "item") and math.prod(getattr(result, "shape", ())) == 1
    if (result.item() if is_single else result) is False:
        run.stop()


@contextlib.contextmanager
def _watching(run: Run) -> Iterator[None]:
    """For what a callback sets that would have no effect, or that no checkpoint could keep."""
    learner, attributes = ppo_of(run), provenance_of(run.policy).attributes
    before = dict(vars(learner))
    with attributes.refusing_objects(run.policy) if attributes else contextlib.nullcontext():
        yield
    for name in vars(learner).keys() - before.keys():
        if not hasattr(type(learner), name):  # or it overrides a method
            known = [key for key in before if not key.startswith("_")]
            notice_once(
                f"warning: a callback set run.learner.{name}, which the learner didn't have."
                + suggest(OTHER_NAMES.get(name, name), known)
            )


def ppo_of(run: Run) -> UserCode:
    """The learner, or the one that it stands in for."""
    return getattr(run.learner, "ppo", run.learner)


class UserState:
    """Of one rank. `is_seeded` says that the run owns the global random generators."""

    def __init__(self, run: Run, callbacks: list[UsersCallback], is_seeded: bool) -> None:
        self._learner = ppo_of(run)
        self._objects = [one.own for one in callbacks if isinstance(one.own, Callback)]
        self._functions, self._is_seeded = len(callbacks) - len(self._objects), is_seeded
        self._first = _settings_of(self._learner)
        # A setting stays among these once it is back at its first value: `on_start` may change it.
        self._changed: set[str] = set()
        is_watched = isinstance(run.policy, nn.Module) and (callbacks or is_seeded)
        self._policy = run.policy if is_watched else nn.Module()
        self._first_switches = switches_of(self._policy)

    def note_start(self) -> None:
        """After `on_start`, which a resumed run repeats."""
        self._first_attributes = list(map(_scalars_without_state, self._objects))

    def changed_settings(self) -> State:
        """The learner's plain attributes that have been changed since it was made."""
        changed, self._unsaved = {}, set[str]()
        for name, value in _settings_of(self._learner).items():
            is_first = value is self._first.get(name, self) and name not in self._changed
            if name.startswith("_") or is_first or is_secret(name, value):
                continue
            if isinstance(value, SCALAR):
                changed[name] = value
            elif name in PPO_SETTINGS:
                self._unsaved.add(name)
        self._changed |= changed.keys()
        return changed

    def state_dict(self) -> State:
        state = {"functions": self._functions, "settings": self.changed_settings()}
        state |= {"switches": self._changed_switches(), "unsaved": sorted(self._unsaved)}
        if not self._is_seeded:
            return state
        callbacks = [[type(one).__name__, _state_of(one)] for one in self._objects]
        learner = _state_of(self._learner) if self._has_own_state() else None
        state["lost"] = [
            f"{type(one).__name__}.{name}"
            for one, first in zip(self._objects, self._first_attributes, strict=False)
            for name, value in _scalars_without_state(one).items()
            if value != first.get(name)
        ]
        return state | {"callbacks": callbacks, "learner": learner, "random": get_random_state()}

    def load_switches(self, state: State) -> None:
        """Before the optimizer's state, which is that of the weights that aren't frozen."""
        set_switches(self._policy, state.get("switches", {}))
        self._changed.update(state.get("switches", {}))

    def load_state_dict(self, state: State, changed: frozenset[str], is_own: bool) -> None:
        """Settings in `changed` were given anew. Another rank's state serves if not `is_own`."""
        if state.get("functions", 0) > self._functions:
            notice("warning: this run had a function as its callback, and goes on without it.")
        if lost := state.get("lost"):
            notice(
                f"warning: {', '.join(lost)} had changed, and can't be restored: give the callback "
                "state_dict() and load_state_dict()."
            )
        for name in set(state.get("unsaved", ())) - changed:
            if not callable(getattr(self._learner, name)):
                raise InputError(
                    f"a callback had set run.learner.{name} to a function, which is not saved.\n"
                    f"Pass it as `{name}`, or set it in a Callback's on_start."
                )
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


def _scalars_without_state(callback: Callback) -> State:
    if type(callback).state_dict is not Callback.state_dict:
        return {}
    return {name: value for name, value in vars(callback).items() if isinstance(value, SCALAR)}


def _state_of(owner: Callback | PPO) -> State:
    with user_code(f"{type(owner).__name__}.state_dict()"):
        return frozen(owner.state_dict(), owner)


def _load(owner: Callback | PPO, saved: State) -> None:
    with user_code(f"{type(owner).__name__}.load_state_dict()"):
        owner.load_state_dict(thaw(saved))
