"""One copy of an environment, with what it takes to repeat its episodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from ppo.interfaces import Action, Info, Observation
from ppo.utils.seeds import derive_seed
from ppo.vector.buffer import Start
from ppo.vector.build.factory import EnvFactory, layers
from ppo.vector.build.old_gym import two_values
from ppo.vector.replay.randomness import PrivateGlobals, generator_slots, get_state, set_state


class EnvCopy:
    def __init__(self, factory: EnvFactory, seed: int | None) -> None:
        self._globals = PrivateGlobals(derive_seed(seed, "build"))
        self.env: gym.Env = self._globals.call(factory.build)
        self._slots = generator_slots(self.env)
        self._seed: int | None = None
        self.step: Callable[[Action], Any] = self._step_with_globals
        self.action_masks: Callable[[], object] | None = None

    def reset(
        self, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observation, Info, Start | None]:
        """Returns the observation, the info, and the start from which `replay` can repeat them."""
        if seed is None:
            own = [get_state(getattr(*slot)) for slot in self._slots]
            start: Start = {"seed": self._seed, "own": own, "global": self._globals.state()}
        else:
            self._seed_everything(seed)
            start = {"seed": seed}
        obs, info = two_values(self._globals.call(self.env.reset, seed=seed, options=options))
        if seed is not None or self._seed is None:
            self._inspect()
        return obs, info, None if options else start

    def replay(self, start: Start) -> tuple[Observation, Info]:
        """Begin the same episode as the `reset` that returned `start`."""
        # The seeded reset comes first in any case: many generators exist only after it.
        obs, info, _ = self.reset(start["seed"])
        if "own" in start:
            for slot, state in zip(self._slots, start["own"], strict=True):
                set_state(getattr(*slot), state)
            self._globals.restore(start["global"])
            obs, info, _ = self.reset()
        return obs, info

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        attribute = self.env.get_wrapper_attr(name)
        return self._globals.call(attribute, *args, **kwargs) if callable(attribute) else attribute

    def _step_with_globals(self, action: Action) -> object:
        if not self._globals.streams:  # it uses none, so later steps can go straight to it
            self.step = self.env.step
        return self._globals.call(self.env.step, action)

    def _seed_everything(self, seed: int) -> None:
        """Seed what `reset(seed=...)` leaves out, or what a forgetful `reset` does."""
        self._seed = seed
        self._globals.seed(seed)
        inner = layers(self.env)[-1]
        # Gymnasium's public `np_random` would make a generator where there is none.
        if isinstance(inner, gym.Env) and isinstance(inner._np_random, np.random.Generator | None):  # noqa: SLF001
            gym.Env.reset(inner, seed=seed)
        for name in ("observation_space", "action_space"):
            space = getattr(inner, name)
            if isinstance(space, gym.Space):
                space.seed(derive_seed(seed, name))

    def _inspect(self) -> None:
        self._slots = generator_slots(self.env)
        if self.env.has_wrapper_attr("action_masks"):
            self.action_masks = partial(self.call, "action_masks", (), {})
