"""The random state that an environment draws on: its own generators, and the global ones."""

import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from ppo.utils.seeds import derive_seed
from ppo.vector.build.factory import layers

# Swapping generators costs more than a CartPole step, so it stops for those that a copy has not
# touched in this many calls.
PROBATION_CALLS = 64

Generator = np.random.Generator | np.random.RandomState | random.Random
T = TypeVar("T")


def get_state(generator: Generator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1]), state[2]))


def generator_slots(env: gym.Env) -> list[tuple[object, str]]:
    """(holder, attribute) of each generator on an environment, its wrappers and their spaces."""
    *wrappers, inner = layers(env)
    return [
        (holder, name)
        for holder in (*wrappers, inner, inner.observation_space, inner.action_space)
        for name, value in getattr(holder, "__dict__", {}).items()
        if isinstance(value, Generator) and not isinstance(value, random.SystemRandom)
    ]


class _NumpyStream:
    def __init__(self, seed: int) -> None:
        self.bits: Any = np.random.MT19937(seed)

    def swap(self) -> None:
        outside = np.random.mtrand.get_bit_generator()
        np.random.mtrand.set_bit_generator(self.bits)
        self.bits = outside

    def get(self) -> np.ndarray:
        state = self.bits.state["state"]
        return np.append(state["key"], state["pos"])

    def set(self, state: np.ndarray) -> None:
        inner = {"key": state[:-1].astype(np.uint32), "pos": int(state[-1])}
        self.bits.state = {"bit_generator": "MT19937", "state": inner}


class _PythonStream:
    def __init__(self, seed: int) -> None:
        self.state = random.Random(seed).getstate()

    def swap(self) -> None:
        outside = random.getstate()
        random.setstate(self.state)
        self.state = outside

    def get(self) -> np.ndarray:
        # The last entry is the spare normal sample, if there is one.
        return np.array(
            [*self.state[1], *([] if self.state[2] is None else [self.state[2]])], float
        )

    def set(self, state: np.ndarray) -> None:
        spare = float(state[625]) if len(state) > 625 else None
        self.state = (self.state[0], tuple(state[:625].astype(np.int64).tolist()), spare)


class _TorchStream:
    def __init__(self, seed: int) -> None:
        self.torch = sys.modules["torch"]
        self.state = self.torch.Generator().manual_seed(seed).get_state()

    def swap(self) -> None:
        outside = self.torch.get_rng_state()
        self.torch.set_rng_state(self.state)
        self.state = outside

    def get(self) -> np.ndarray:
        return self.state.numpy().copy()

    def set(self, state: np.ndarray) -> None:
        self.state = self.torch.tensor(state)


STREAMS = {"numpy": _NumpyStream, "random": _PythonStream, "torch": _TorchStream}


class PrivateGlobals:
    """One copy's own `numpy.random`, `random` and torch generators, swapped in around its calls.

    Copies that shared them would give results that depend on how they are spread over workers.
    """

    def __init__(self, seed: int | None) -> None:
        self.streams: dict[str, Any] = {name: None for name in STREAMS if name in sys.modules}
        self._used: set[str] = set()
        self._calls = 0
        self._fresh: dict[str, np.ndarray] = {}
        self.seed(seed)

    def seed(self, seed: int | None) -> None:
        self._note_use()
        self.streams = {name: STREAMS[name](derive_seed(seed, name)) for name in self.streams}
        self._fresh = self.state()

    def call(self, function: Callable[..., T], *args: object, **kwargs: object) -> T:
        if not self.streams:
            return function(*args, **kwargs)
        self._swap()
        try:
            return function(*args, **kwargs)
        finally:
            self._swap()
            self._calls += 1
            if self._calls == PROBATION_CALLS:
                self._note_use()
                self.streams = {k: v for k, v in self.streams.items() if k in self._used}

    def state(self) -> dict[str, np.ndarray]:
        return {name: stream.get() for name, stream in self.streams.items()}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        for name in state.keys() & self.streams.keys():
            self.streams[name].set(state[name])

    def _swap(self) -> None:
        for stream in self.streams.values():
            stream.swap()

    def _note_use(self) -> None:
        for name in self._fresh.keys() & self.streams.keys():
            if not np.array_equal(self.streams[name].get(), self._fresh[name]):
                self._used.add(name)
