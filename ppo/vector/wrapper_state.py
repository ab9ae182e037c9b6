"""What wrappers learn while an environment runs, such as the means of `NormalizeObservation`."""

import sys
from collections.abc import Callable, Sequence

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd

from ppo.interfaces import State, UserCode
from ppo.utils.nested import Nested
from ppo.utils.plain import can_pack

TENSOR = "$tensor"


class LearningWrappers:
    """Those among an environment's layers that have running means, or a `state_dict`.

    Their state is plain data by the name of each one's class, with None for what can't be stored.
    """

    def __init__(self, layers: Sequence[object]) -> None:
        self._wrappers: dict[str, UserCode] = {}
        for layer in reversed(layers):  # so that one more on the outside renames none
            if isinstance(layer, gym.Wrapper | VectorWrapper) and _learns(layer):
                name = type(layer).__name__
                while name in self._wrappers:
                    name += "+"
                self._wrappers[name] = layer
        self._held: State | None = None  # while frozen
        self._paused: list[UserCode] = []

    def __bool__(self) -> bool:
        return bool(self._wrappers)

    def state(self) -> State:
        states = {name: _to_plain(_state_of(wrapper)) for name, wrapper in self._wrappers.items()}
        return {name: state if can_pack(state) else None for name, state in states.items()}

    def load(self, state: State) -> None:
        for name, wrapper in self._wrappers.items():
            if state.get(name) is not None:
                _load_into(wrapper, _from_plain(state[name]))
        if self._held is not None:
            self._held = state

    def freeze(self, frozen: bool) -> None:
        """Stop the learning, or go on from where it was stopped."""
        if frozen and self._held is None:
            self._held = self.state()
            wrappers = self._wrappers.values()
            self._paused = [w for w in wrappers if getattr(w, "update_running_mean", False)]
        elif not frozen:
            self.rewind()
            self._held = None
        for wrapper in self._paused:
            wrapper.update_running_mean = not frozen
        if not frozen:
            self._paused = []

    def rewind(self) -> None:
        """If frozen, undo the learning of wrappers that have no switch to stop it."""
        if self._held is not None:
            self.load(self._held)


def _has_state_dict(wrapper: object) -> bool:
    # Asked of the class, since a wrapper may forward what it lacks to the next.
    return all(hasattr(type(wrapper), name) for name in ("state_dict", "load_state_dict"))


def _running_means(wrapper: object) -> dict[str, RunningMeanStd]:
    return {k: value for k, value in vars(wrapper).items() if isinstance(value, RunningMeanStd)}


def _learns(wrapper: object) -> bool:
    return _has_state_dict(wrapper) or bool(_running_means(wrapper))


def _state_of(wrapper: UserCode) -> State:
    if _has_state_dict(wrapper):
        return wrapper.state_dict()
    state: State = {name: vars(means) for name, means in _running_means(wrapper).items()}
    if isinstance(wrapper, gym.wrappers.NormalizeReward):  # it carries this through a reset
        state["discounted_reward"] = wrapper.discounted_reward
    return state


def _load_into(wrapper: UserCode, state: State) -> None:
    if _has_state_dict(wrapper):
        wrapper.load_state_dict(state)
        return
    for name, means in _running_means(wrapper).items():
        saved = state[name]
        means.mean, means.var, means.count = saved["mean"], saved["var"], saved["count"]
    if isinstance(wrapper, gym.wrappers.NormalizeReward):
        wrapper.discounted_reward = state["discounted_reward"]


def _to_plain(value: Nested) -> Nested:
    """A copy that later steps leave alone, with arrays in place of tensors."""
    if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
        return {TENSOR: value.numpy(force=True).copy()}
    return _copy(value, _to_plain)


def _from_plain(value: Nested) -> Nested:
    if isinstance(value, dict) and TENSOR in value:  # so the wrapper has imported torch
        return sys.modules["torch"].tensor(value[TENSOR])
    return _copy(value, _from_plain)


def _copy(value: Nested, convert: Callable[[Nested], Nested]) -> Nested:
    if isinstance(value, dict):
        return {key: convert(inner) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(convert, value))
    return value.copy() if isinstance(value, np.ndarray) else value
