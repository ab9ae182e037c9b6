"""`parallelEnv`: many copies of an environment, and the episodes running in them."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import numpy as np

from ppo.config.settings import DEFAULTS, parse_argument
from ppo.interfaces import Action, EnvSource, Info, Observation, UserCode
from ppo.vector.making.factory import close
from ppo.vector.making.simulators import is_made
from ppo.vector.process_env import factory_for, one_each, require_all_keys
from ppo.vector.sources import Running, open_source
from ppo.vector.stepper import Stepper
from ppo.vector.tracker import EpisodeTracker


class parallelEnv:  # noqa: N801 (the name that existing notebooks import)
    """`n` copies of an environment that step together. A finished one restarts in the same step.

    `env_name` is a registered id, `module:Id`, `module:Class`, `file.py:Class`, any callable that
    makes an environment, a list of these with one for each copy, or an environment already made.
    What is made may be one copy, a vector environment of Gymnasium, Stable-Baselines3 or SuperSuit,
    or a simulator on tensors. A list, an object, and a function that makes many copies but takes no
    `num_envs`, decide `n`. Environment i is seeded with `seed + i`. The keywords mean what the
    flags of `ppo train` do; `rollout_length` serves only to refuse early what memory can't hold.
    `with_state` adds `state()` to the observations of a PettingZoo environment, and of no other.
    """

    def __init__(
        self,
        env_name: EnvSource,
        n: int = 4,
        seed: int | None = None,
        *,
        workers: int | None = None,
        env_kwargs: Mapping[str, object] | None = None,
        wrappers: Sequence[UserCode] = (),
        backend: str = "subprocess",
        max_episode_steps: int | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
        rollout_length: int | None = None,
        with_state: bool = False,
        ignore_unsupported_keys: bool = False,
        max_elements: int = DEFAULTS.max_elements,
        max_edges: int = DEFAULTS.max_edges,
    ) -> None:
        seed, backend = parse_argument("seed", seed), parse_argument("backend", backend)
        factory = factory_for(
            env_name, env_kwargs, wrappers, max_episode_steps, with_state, max_elements, max_edges
        )
        running = Running(
            parse_argument("workers", workers),
            parse_argument("step_timeout", step_timeout),
            parse_argument("max_restarts", max_restarts),
            rollout_length,
            ignore_unsupported_keys,
        )
        with contextlib.ExitStack() as stack:
            opened = open_source(
                factory, parse_argument("num_envs", n), seed, backend, running, stack
            )
            self.vector_env, self.stepper, self.n, self.is_whole, self.is_only_one = opened
            require_all_keys(self.stepper, ignore_unsupported_keys)
            self._own, self._lent = stack.pop_all(), env_name if is_made(env_name) else None
        self.num_envs = self.stepper.num_envs
        self.ps = tuple(range(self.num_envs))
        self.observation_space = self.stepper.env_info.observations.space
        self.action_space = self.stepper.env_info.actions.space
        if self.stepper.env_info.agents:
            from ppo.vector.games.stepper import GameStepper

            self.stepper = cast(Stepper, GameStepper(self.stepper))
        self.tracker = EpisodeTracker(self.stepper, seed)

    def reset(self, *, seed: int | None = None) -> Observation:
        """Start new episodes and return their observations. Only the first call seeds itself."""
        buffer = self.stepper.next_buffer(self.tracker.reset(seed).states, 0)
        return self.stepper.env_info.observations.nest([array[0] for array in buffer.obs])

    def step(self, actions: Action) -> tuple[Observation, np.ndarray, np.ndarray, list[Info]]:
        """Returns (observations, rewards, dones, infos). Box actions are clipped to the space.

        A finished environment's info is that of its last step, with `final_obs` and `truncated`.
        """
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Action) -> None:
        self.tracker.pending.refuse_another()
        layout = self.stepper.env_info.actions
        flat = layout.bound(layout.flatten(actions, self.num_envs))
        self._steps = self.tracker.take_for_steps()
        self.tracker.pending.finish = self.stepper.begin_step(flat, True, None)

    def step_wait(self) -> tuple[Observation, np.ndarray, np.ndarray, list[Info]]:
        finish = self.tracker.pending.take()
        result = self._steps.step(finish)
        self.tracker.put_back(self._steps)
        return result

    def action_masks(self) -> np.ndarray | None:
        """The (n, choices) masks for the latest observations, or None if there are none."""
        self.tracker.put_back(steps := self.tracker.take_for_steps())
        return steps.buffer.masks[1].copy() if steps.buffer.events.masked else None

    def call(self, name: str, *args: object, **kwargs: object) -> list[Any]:
        """Call a method of each environment."""
        self.tracker.refuse_while_stepping()
        return self.stepper.call(name, args, kwargs)

    def get_attr(self, name: str) -> list[Any]:
        self.tracker.refuse_while_stepping()
        return getattr(self.stepper, "get_attr", self.call)(name)

    def set_attr(self, name: str, values: object) -> None:
        """Set an attribute. A list or tuple holds one value for each environment."""
        self.tracker.set_attr(name, one_each(values, self.num_envs))

    def close(self) -> None:
        self._own.close()
        close(self._lent)

    def leaving_open(self) -> Self:
        """From now on, closing spares an environment that the caller made."""
        self._lent = None
        return self

    def lent(self) -> Self:
        """The same environments, in an object whose `close` does nothing."""
        twin = copy.copy(self)
        vars(twin).update(_own=contextlib.ExitStack(), _lent=None)
        return twin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
