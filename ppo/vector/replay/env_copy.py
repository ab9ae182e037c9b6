"""One copy of an environment, with what it takes to repeat its episodes."""

import contextlib
import io
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from ppo.interfaces import Action, Info, Observation, State
from ppo.utils.seeds import derive_seed
from ppo.vector.buffer import Start
from ppo.vector.making.factory import EnvFactory, attribute_names, layers
from ppo.vector.making.old_gym import two_values
from ppo.vector.masks import MASK_METHOD
from ppo.vector.replay.randomness import (
    PrivateGlobals,
    follow,
    generator_slots,
    get_state,
    nested_generators,
    parts_of,
    set_state,
)
from ppo.vector.wrapper_state import LearningWrappers

# In `call` and `set_attr`, a name with this prefix is that of a method of the copy itself, and not
# of its environment. So these commands travel to workers, and are repeated for a rebuilt copy.
OURS = "ppo:"


class EnvCopy:
    def __init__(self, factory: EnvFactory, seed: int | None) -> None:
        self._globals = PrivateGlobals(derive_seed(seed, "build"))
        self.env: gym.Env = self._globals.call(factory.build)
        self._slots = generator_slots(self.env)
        self._nested = nested_generators(self.env)
        self._space = self.env.observation_space
        self._seed: int | None = None
        self._is_new = True
        self.wrappers = LearningWrappers(layers(self.env))
        self.learns = bool(self.wrappers)
        # With no cycle through itself, a copy that is dropped lets go of its environment at once.
        self._weakly = weakref.proxy(self)
        weakref.finalize(self, _flush_files, self.env)
        self.step: Callable[[Action], Any] = partial(EnvCopy._step_with_globals, self._weakly)
        self.action_masks: Callable[[], object] | None = None

    def reset(
        self, seed: int | None = None, options: Info | None = None, keeps_start: bool = True
    ) -> tuple[Observation, Info, Start | None]:
        """Returns the observation, the info, and the start from which `replay` can repeat them."""
        if seed is not None:
            self._seed_everything(seed)
        if self.learns:
            self.wrappers.rewind()
        start = self._start(seed) if keeps_start and not options else None
        result = self._globals.call(self.env.reset, seed=seed, options=options)
        obs, info = two_values(result, self._space)
        if seed is not None or self._seed is None:
            self._inspect(thoroughly=seed is not None or self._is_new)
        return obs, info, start

    def _start(self, seed: int | None) -> Start:
        start: Start = {"seed": self._seed}
        if seed is None:
            start["own"] = [get_state(getattr(*slot)) for slot in self._slots]
            start["global"] = self._globals.state()
        if self._nested:
            start["nested"] = {name: get_state(g) for name, g in follow(self.env, self._nested)}
        if self.learns:
            start["wrappers"] = self.wrappers.state()
        return start

    def replay(self, start: Start) -> tuple[Observation, Info]:
        """Begin the same episode as the `reset` that returned `start`."""
        # The seeded reset comes first in any case: many generators exist only after it.
        self._restore_inner_state(start)
        obs, info, _ = self.reset(start["seed"])
        if "own" in start:
            self._restore_inner_state(start)
            for slot, state in zip(self._slots, start["own"], strict=True):
                set_state(getattr(*slot), state)
            self._globals.restore(start["global"])
            obs, info, _ = self.reset()
        return obs, info

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if name.startswith(OURS):
            return getattr(self, name.removeprefix(OURS))(*args)
        attribute = self.env.get_wrapper_attr(name)
        return self._globals.call(attribute, *args, **kwargs) if callable(attribute) else attribute

    def set_attr(self, name: str, value: object) -> None:
        if name.startswith(OURS):
            self.call(name, [value], {})
        else:
            self.env.set_wrapper_attr(name, value)

    def names_in_place_of(self, name: str) -> set[str] | None:
        return None if self.env.has_wrapper_attr(name) else attribute_names(self.env)

    def wrapper_state(self) -> State:
        return self.wrappers.state()

    def load_wrapper_state(self, state: State) -> None:
        self.wrappers.load(state)

    def freeze_wrappers(self, frozen: bool) -> None:
        self.wrappers.freeze(frozen)

    def _restore_inner_state(self, start: Start) -> None:
        saved = start.get("nested", {})
        for name, generator in follow(self.env, self._nested):
            if name in saved:
                set_state(generator, saved[name])
        self.wrappers.load(start.get("wrappers", {}))

    def _step_with_globals(self, action: Action) -> object:
        if not self._globals.streams:  # it uses none, so later steps can go straight to it
            self.step = self.env.step
        return self._globals.call(self.env.step, action)

    def _seed_everything(self, seed: int) -> None:
        """Seed what `reset(seed=...)` leaves out, or what a forgetful `reset` does."""
        self._seed = seed
        self._globals.seed(seed)
        inner = layers(self.env)[-1]
        if isinstance(inner, gym.Env) and isinstance(inner.np_random, np.random.Generator):
            gym.Env.reset(inner, seed=seed)
        for name in ("observation_space", "action_space"):
            space = getattr(inner, name)
            if isinstance(space, gym.Space):
                space.seed(derive_seed(seed, name))

    def _inspect(self, thoroughly: bool) -> None:
        self._slots = generator_slots(self.env)
        if thoroughly:
            self._nested, self._is_new = nested_generators(self.env), False
        if self.env.has_wrapper_attr(MASK_METHOD):
            self.action_masks = partial(EnvCopy.call, self._weakly, MASK_METHOD, (), {})


def _flush_files(env: gym.Env) -> None:
    """Python loses what is buffered in an open file if a thread or a cycle still holds it."""
    for _, file in parts_of(env, io.IOBase):
        with contextlib.suppress(Exception):  # it may be closed
            if file.writable() and file.seekable():  # a pipe might block
                file.flush()
