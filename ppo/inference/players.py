"""Policies of several kinds, as actors for `play`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from ppo.engines.select import make_actor
from ppo.errors import InputError
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.batches import states_tensor, to_numpy
from ppo.networks.fit import check_fit
from ppo.utils.importing import accepts
from ppo.utils.nested import map_leaves
from ppo.vector.buffer import StepBuffer
from ppo.vector.flaws import is_usable
from ppo.vector.parallel import parallelEnv


class Player(ABC):
    """Acts in this process, for the environments that are still playing."""

    portable = False
    takes_batches = True

    def __init__(self, policy: Any, envs: parallelEnv) -> None:
        check_fit(policy, envs.observation_space, envs.action_space)
        self.policy, self.envs = policy, envs
        self.observations, self.actions = envs.stepper.env_info[:2]

    def begin(self) -> Any:
        """The actor for a new round of episodes."""
        return self

    def states(self, leaves: list[np.ndarray]) -> Any:
        return states_tensor(self.observations, leaves)

    @abstractmethod
    def choose(self, leaves: list[np.ndarray], mask: Any, noise: np.ndarray, rows: Any) -> Any:
        """Flat actions for these observations, which come from the environments `rows`."""

    def bind(self, buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
        buffer.actions[:] = self.actions.offset  # for any that must step though they aren't playing
        everyone = self.takes_batches and not self.envs.stepper.can_pause

        def act(t: int) -> bool:
            rows = np.arange(buffer.num_envs) if everyone else np.flatnonzero(buffer.playing)  # type: ignore[arg-type]
            leaves = [array[t, rows] for array in buffer.obs]
            mask = buffer.masks[t, rows] if buffer.events.masked else None
            if not is_usable(self.observations, self.actions, leaves, mask):
                return False
            buffer.actions[t, rows] = self.choose(leaves, mask, noise[t, rows], rows)
            return bool(np.isfinite(buffer.actions[t]).all())

        return act


class NetworkPlayer(Player):
    """An `ActorCritic`, with a memory of its own: that of `predict` is left alone."""

    def begin(self) -> Self:
        device = self.policy.actor.weight.device
        self._memory = torch.zeros(self.envs.num_envs, self.policy.memory_size, device=device)
        return self

    @torch.no_grad()
    def choose(self, leaves: list[np.ndarray], mask: Any, noise: np.ndarray, rows: Any) -> Any:
        policy = self.policy
        outputs, _, memory = policy(self.states(leaves), self._memory[rows])
        if memory is not None:
            self._memory[rows] = memory
        flat = policy.head.choose(outputs, policy._here(mask), policy._here(noise))
        return to_numpy(flat) if outputs.isfinite().all() else np.nan


class CompiledPlayer(NetworkPlayer):
    """The same on the compiled engine, where workers play whole episodes by themselves."""

    def begin(self) -> Any:
        return make_actor(self.policy, "compiled", self.envs.stepper.env_info, None)


class PredictPlayer(Player):
    """Anything with `predict`. It gets one observation at a time, which all such methods take."""

    takes_batches = False

    def __init__(self, policy: Any, envs: parallelEnv, deterministic: bool) -> None:
        if not hasattr(policy, "predict"):
            raise InputError(
                f"the policy needs a predict() method, and {type(policy).__name__} has none.\n"
                "Add predict(self, obs), which returns the action for one observation."
            )
        super().__init__(policy, envs)
        self.deterministic = deterministic
        if hasattr(policy, "bind_envs"):  # a planner, which may ask the environment for rewards
            policy.bind_envs(envs)

    def begin(self) -> Self:
        if hasattr(self.policy, "reset"):
            self.policy.reset()
        return self

    def choose(self, leaves: list[np.ndarray], mask: Any, noise: np.ndarray, rows: Any) -> Any:
        obs = self.observations.nest([leaf[0, ...] for leaf in leaves])
        action = predict(self.policy, obs, self.deterministic, None if mask is None else mask[0])
        return self.actions.flatten(as_batch(action), 1)


def predict(policy: Any, obs: Any, deterministic: bool, mask: Any) -> Any:
    """Call `predict` with the keywords that it takes."""
    offered = {"deterministic": deterministic, "mask": mask}
    keywords = {k: v for k, v in offered.items() if v is not None and accepts(policy.predict, k)}
    action = policy.predict(obs, **keywords)
    has_state = type(action) is tuple and len(action) == 2 and action[1] is None
    return action[0] if has_state else action  # Stable-Baselines3 returns (action, None)


def as_batch(action: Any) -> Any:
    return map_leaves(lambda part: to_numpy(part)[None], action)


def takes_batches(policy: Any) -> bool:
    return getattr(getattr(policy, "predict", None), "__func__", None) is ActorCritic.predict


def player_for(policy: Any, envs: parallelEnv, deterministic: bool) -> Player:
    if takes_batches(policy):
        return NetworkPlayer(policy, envs)
    return PredictPlayer(policy, envs, deterministic)
