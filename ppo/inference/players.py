"""Policies of several kinds, as actors for `play`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ppo.engines.select import make_actor
from ppo.errors import InputError
from ppo.interfaces import Action, Actor, Observation, UserCode
from ppo.networks.actor_critic import ActorCritic, choose
from ppo.networks.batches import device_of, states_tensor, to_numpy
from ppo.networks.custom import ActChooser, PredictByAct
from ppo.networks.fit import check_fit
from ppo.networks.predictor import Choose
from ppo.utils.importing import accepts
from ppo.utils.nested import map_leaves, rows
from ppo.vector.buffer import StepBuffer
from ppo.vector.flaws import is_usable
from ppo.vector.parallel import parallelEnv

StateFilter = Callable[[Observation], Observation]


class Turn(NamedTuple):
    """What the environments that are still playing show at one step."""

    envs: np.ndarray  # which they are
    leaves: list[np.ndarray]
    mask: np.ndarray | None
    noise: np.ndarray


@dataclass(eq=False)
class Player(ABC):
    """Acts in this process, for the environments that are still playing."""

    policy: UserCode
    envs: parallelEnv
    deterministic: bool
    state_filter: StateFilter | None = None  # from one state to what a network sees of it
    portable = False
    takes_batches = True

    def __post_init__(self) -> None:
        check_fit(self.policy, self.envs.observation_space, self.envs.action_space)
        env_info = self.envs.stepper.env_info
        self.observations, self.actions = env_info.observations, env_info.actions

    def begin(self) -> Actor[StepBuffer]:
        """The actor for a new round of episodes."""
        return self

    def states(self, leaves: list[np.ndarray]) -> Observation:
        states = states_tensor(self.observations, leaves)
        if self.state_filter is None:
            return states
        each = [self.state_filter(rows(states, i)) for i in range(len(leaves[0]))]
        stacked = map_leaves(lambda *parts: torch.stack([torch.as_tensor(p) for p in parts]), *each)
        return map_leaves(lambda x: x.float() if x.is_floating_point() else x, stacked)

    @abstractmethod
    def choose(self, turn: Turn) -> np.ndarray:
        """Flat actions, one for each environment."""

    def noise(self, rngs: list[np.random.Generator], steps: int) -> np.ndarray:
        if self.deterministic:
            return self.actions.no_noise((steps, self.envs.num_envs))
        return np.stack([self.actions.draw_noise(rng, (steps,)) for rng in rngs], axis=1)

    def bind(self, buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
        buffer.actions[:] = self.actions.offset  # for any that must step though they aren't playing
        everyone = self.takes_batches and not self.envs.stepper.can_pause

        def act(t: int) -> bool:
            envs = np.arange(buffer.num_envs) if everyone else np.flatnonzero(buffer.playing)  # type: ignore[arg-type]
            leaves = [array[t, envs] for array in buffer.obs]
            mask = buffer.masks[t, envs] if buffer.events.masked else None
            if not is_usable(self.observations, self.actions, leaves, mask):
                return False
            buffer.actions[t, envs] = self.choose(Turn(envs, leaves, mask, noise[t, envs]))
            return bool(np.isfinite(buffer.actions[t]).all())

        return act


class NetworkPlayer(Player):
    """An `ActorCritic` or any `act`, with a memory of its own: that of `predict` is left alone."""

    def begin(self) -> Actor[StepBuffer]:
        policy, size = self.policy, getattr(self.policy, "memory_size", 0)
        self._memory = torch.zeros(self.envs.num_envs, size, device=device_of(policy))
        self._choose: Choose = partial(choose, policy)
        if not isinstance(policy, ActorCritic) or isinstance(policy.predict, PredictByAct):
            self._choose = ActChooser(policy, self.actions, self.deterministic)
        return self

    @torch.no_grad()
    def choose(self, turn: Turn) -> np.ndarray:
        states, memory = self.states(turn.leaves), self._memory[turn.envs]
        flat, kept = self._choose(states, turn.mask, memory, turn.noise)
        if kept is not None and memory.numel():
            self._memory[turn.envs] = kept
        return flat


class CompiledPlayer(NetworkPlayer):
    """The same on the compiled engine, where workers play whole episodes by themselves."""

    def begin(self) -> Actor[StepBuffer]:
        return make_actor(self.policy, "compiled", self.envs.stepper.env_info, None)


class PredictPlayer(Player):
    """Anything with `predict`. It gets one observation at a time, which all such methods take."""

    takes_batches = False

    def __post_init__(self) -> None:
        if not hasattr(self.policy, "predict"):
            raise InputError(
                f"the policy needs a predict() method, and {type(self.policy).__name__} has none.\n"
                "Add predict(self, obs), which returns the action for one observation."
            )
        super().__post_init__()
        if hasattr(self.policy, "bind_envs"):  # a planner, which may ask them for rewards
            self.policy.bind_envs(self.envs)

    def begin(self) -> Actor[StepBuffer]:
        if hasattr(self.policy, "reset"):
            self.policy.reset()
        return self

    def choose(self, turn: Turn) -> np.ndarray:
        obs = self.observations.nest([leaf[0, ...] for leaf in turn.leaves])
        action = predict(self.policy, obs, self.deterministic, rows(turn.mask, 0))
        return self.actions.flatten(as_batch(action), 1)


def predict(
    policy: UserCode, obs: Observation, deterministic: bool, mask: object, agent: str | None = None
) -> Action:
    """Call `predict` with the keywords that it takes."""
    offered = {"deterministic": deterministic, "mask": mask, "agent": agent}
    keywords = {k: v for k, v in offered.items() if v is not None and accepts(policy.predict, k)}
    action = policy.predict(obs, **keywords)
    has_state = type(action) is tuple and len(action) == 2 and action[1] is None
    return action[0] if has_state else action  # Stable-Baselines3 returns (action, None)


def as_batch(action: Action) -> Action:
    return map_leaves(lambda part: to_numpy(part)[None], action)


def takes_batches(policy: object) -> bool:
    """Whether `predict` is ours, or is left to us."""
    predict = getattr(policy, "predict", None)
    if predict is None:
        return hasattr(policy, "act")
    return (
        isinstance(predict, PredictByAct)
        or getattr(predict, "__func__", None) is ActorCritic.predict
    )


def player_for(policy: UserCode, envs: parallelEnv, deterministic: bool) -> Player:
    return (NetworkPlayer if takes_batches(policy) else PredictPlayer)(policy, envs, deterministic)
