"""One copy of an environment, with what it takes to repeat its episodes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from ppo.utils.seeds import derive_seed
from ppo.vector.build.factory import EnvFactory, layers
from ppo.vector.build.old_gym import two_values
from ppo.vector.replay.randomness import PrivateGlobals, generator_slots, get_state, set_state


class EnvCopy:
    def __init__(self, factory: EnvFactory, seed: int | None) -> None:
        self._globals = PrivateGlobals(derive_seed(seed, "build"))
        self.env: gym.Env = self._globals.call(factory.build)
        self._slots = generator_slots(self.env)
        self._seed: int | None = None
        self.step: Callable[[Any], Any] = self._step_with_globals
        self.action_masks: Any = None

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any, Any]:
        """Returns the observation, the info, and the start from which `replay` can repeat them."""
        if seed is None:
            own = [get_state(getattr(*slot)) for slot in self._slots]
            start: Any = {"seed": self._seed, "own": own, "global": self._globals.state()}
        else:
            self._seed_everything(seed)
            start = {"seed": seed}
        obs, info = two_values(self._call(self.env.reset, seed=seed, options=options))
        if seed is not None or self._seed is None:
            self._inspect()
        return obs, info, None if options else start

    def replay(self, start: Any) -> tuple[Any, Any]:
        """Begin the same episode as the `reset` that returned `start`."""
        # The seeded reset comes first in any case: many generators exist only after it.
        obs, info, _ = self.reset(start["seed"])
        if "own" in start:
            for slot, state in zip(self._slots, start["own"], strict=True):
                set_state(getattr(*slot), state)
            self._globals.restore(start["global"])
            obs, info, _ = self.reset()
        return obs, info

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        attribute = self.env.get_wrapper_attr(name)
        return self._call(attribute, *args, **kwargs) if callable(attribute) else attribute

    def _step_with_globals(self, action: Any) -> Any:
        if not self._globals.streams:  # it uses none, so later steps can go straight to it
            self.step = self.env.step
        return self._call(self.env.step, action)

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._globals.streams:
            return self._globals.call(function, *args, **kwargs)
        return function(*args, **kwargs)

    def _seed_everything(self, seed: int) -> None:
        """Seed what `reset(seed=...)` leaves out, or what a forgetful `reset` does."""
        self._seed = seed
        self._globals.seed(seed)
        inner = layers(self.env)[-1]
        if isinstance(inner, gym.Env) and isinstance(inner._np_random, np.random.Generator | None):
            gym.Env.reset(inner, seed=seed)
        for name in ("observation_space", "action_space"):
            space = getattr(inner, name)
            if isinstance(space, gym.Space):
                space.seed(derive_seed(seed, name))

    def _inspect(self) -> None:
        self._slots = generator_slots(self.env)
        if self.env.has_wrapper_attr("action_masks"):
            self.action_masks = partial(self.call, "action_masks", (), {})
