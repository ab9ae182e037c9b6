"""The random state that an environment draws on: its own generators, and the global ones."""

import contextlib
import itertools
import logging
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from ppo.utils.nested import KeyPath
from ppo.utils.seeds import borrowing_globals, derive_seed
from ppo.vector.making.factory import layers

# Swapping generators costs more than a CartPole step, so it stops for those that a copy has not
# touched in this many calls.
WATCHED_CALLS = 64
# The search for nested generators takes the nearest objects first, and stops after so many.
MAX_HOLDERS, MAX_ITEMS = 1000, 100
CONTAINERS = dict, list, tuple
ATOMS = frozenset({bool, int, float, str, type(None), np.ndarray})
NOT_STATE = type, types.ModuleType, types.FunctionType, logging.Logger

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


def nested_generators(env: gym.Env) -> dict[str, KeyPath]:
    """The paths from `layers(env)` to the generators that lie deeper, by names fit for a file.

    Without this search, a generator that decides only an episode's last reward would pass the check
    of a replay, and a resumed run would repeat its draws in silence. Nothing simpler is as safe:
    - A seed for each episode doesn't reach a generator that `reset` doesn't seed.
    - Pickle's traversal skips what `__getstate__` hides, and stops at a lock or a socket. Nor does
      it give paths, by which a checkpoint names a generator and `follow` finds a replaced one.
    """
    # The global generators are `PrivateGlobals`' business.
    known = [np.random.random.__self__, random.random.__self__]  # type: ignore[attr-defined]
    known += [getattr(*slot) for slot in generator_slots(env)]
    return {
        "/".join(map(str, path)): path
        for path, generator in parts_of(env, Generator, known)
        if not isinstance(generator, random.SystemRandom)
    }


def parts_of(env: gym.Env, kind: Any, known: Iterable[object] = ()) -> list[tuple[KeyPath, Any]]:
    """The objects of a kind in an environment's attributes, with their paths from `layers(env)`."""
    roots = layers(env)
    seen = set(map(id, [*known, *roots]))
    found: list[tuple[KeyPath, Any]] = []
    # Counted from the inside, so that a wrapper more or less changes few names.
    queue: list[tuple[KeyPath, object]] = [((-1 - i,), x) for i, x in enumerate(reversed(roots))]
    for path, holder in itertools.islice(queue, MAX_HOLDERS):  # it grows meanwhile
        for key, value in _parts(holder):
            if type(value) not in ATOMS and id(value) not in seen:
                seen.add(id(value))
                (found if issubclass(type(value), kind) else queue).append(((*path, key), value))
    return found


def follow(env: gym.Env, paths: Mapping[str, KeyPath]) -> Iterator[tuple[str, Generator]]:
    """The generators that are at these paths now: a reset may replace one, or its holder."""
    for name, path in paths.items():
        value: Any = layers(env)
        with contextlib.suppress(LookupError, TypeError, ReferenceError):
            for key in path:
                value = (value if isinstance(value, CONTAINERS) else vars(value))[key]
            if isinstance(value, Generator):
                yield name, value


def _parts(holder: Any) -> Iterable[tuple[object, object]]:
    kind = type(holder)
    with contextlib.suppress(Exception):  # it may be anything, such as a proxy for a dead object
        if issubclass(kind, CONTAINERS):
            pairs = holder.items() if issubclass(kind, dict) else enumerate(holder)
            return list(itertools.islice(pairs, MAX_ITEMS))
        if not issubclass(kind, NOT_STATE):
            return list(_attributes(holder).items())
    return ()


def _attributes(holder: object) -> dict[str, object]:
    """`vars` alone leaves an object slower: CartPole's step by an eighth, in Python 3.11.

    Most of that comes of a dict that shares its keys with the class. Taking an item out and putting
    it back ends the sharing, and with `map` no other thread runs in between.
    """
    if type(found := vars(holder)) is dict and found:
        found.update(map(dict.popitem, [found]))
    return found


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
        self._is_seeded = False  # by a reset, which a replay repeats

    def seed(self, seed: int | None) -> None:
        self._note_use()
        self.streams = {name: STREAMS[name](derive_seed(seed, name)) for name in self.streams}
        self._fresh = {name: stream.get() for name, stream in self.streams.items()}
        self._is_seeded = True

    def call(self, function: Callable[..., T], *args: object, **kwargs: object) -> T:
        if not self.streams:
            return function(*args, **kwargs)
        with borrowing_globals():
            self._swap()
            try:
                return function(*args, **kwargs)
            finally:
                self._swap()
                self._count_call()

    def state(self) -> dict[str, np.ndarray]:
        """It leaves out what seeding again gives: 15 kB an episode, for most environments."""
        states = {name: stream.get() for name, stream in self.streams.items()}
        if not self._is_seeded:
            return states
        return {k: v for k, v in states.items() if k in self._used or self._differs(k, v)}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        for name in state.keys() & self.streams.keys():
            self.streams[name].set(state[name])

    def _count_call(self) -> None:
        self._calls += 1
        if self._calls == WATCHED_CALLS:
            self._note_use()
            self.streams = {k: v for k, v in self.streams.items() if k in self._used}

    def _swap(self) -> None:
        for stream in self.streams.values():
            stream.swap()

    def _note_use(self) -> None:
        for name in (self._fresh.keys() & self.streams.keys()) - self._used:
            if self._differs(name, self.streams[name].get()):
                self._used.add(name)

    def _differs(self, name: str, state: np.ndarray) -> bool:
        return not np.array_equal(state, self._fresh[name])
