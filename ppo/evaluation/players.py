"""Policies as actors for `play`: one player for all that have `act`, and one for any `predict`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ppo.engines.select import make_actor
from ppo.errors import InputError
from ppo.interfaces import Action, Actor, Observation, UserCode
from ppo.nn.batches import device_of, states_tensor, to_numpy
from ppo.nn.choosing import Chooser
from ppo.nn.predictor import predicts_by_act
from ppo.nn.provenance import check_fit, provenance_of, spaces_of
from ppo.utils.importing import accepts
from ppo.utils.nested import map_leaves, pick, rows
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
    portable = False
    takes_batches = True

    def __post_init__(self) -> None:
        env_info = self.envs.stepper.env_info
        self.observations, self.actions = env_info.observations, env_info.actions

    def begin(self) -> Actor[StepBuffer]:
        """The actor for a new round of episodes."""
        return self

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


@dataclass(eq=False)
class NetworkPlayer(Player):
    """Anything with `act`. It has a memory of its own: that of `predict` is left alone."""

    state_filter: StateFilter | None = None  # from one state to what the network sees of it
    engine: str = "torch"  # on the compiled one, workers play whole episodes by themselves

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fit(self.policy, self.envs.observation_space, self.envs.action_space)
        self._chooser = Chooser(self.policy, self.actions)

    def begin(self) -> Actor[StepBuffer]:
        if self.engine == "compiled":
            return make_actor(self.policy, "compiled", self.envs.stepper.env_info, None)
        size = getattr(self.policy, "memory_size", 0)
        self._memory = torch.zeros(self.envs.num_envs, size, device=device_of(self.policy))
        return self

    def choose(self, turn: Turn) -> np.ndarray:
        states, memory = self._states(turn.leaves), self._memory[turn.envs]
        flat, kept = self._chooser.choose(states, turn.mask, memory, turn.noise, self.deterministic)
        if kept is not None and memory.numel():
            self._memory[turn.envs] = kept
        return flat

    def _states(self, leaves: list[np.ndarray]) -> Observation:
        states = states_tensor(self.observations, leaves)
        if self.state_filter is None:
            return states
        each = [self.state_filter(rows(states, i)) for i in range(len(leaves[0]))]
        stacked = map_leaves(lambda *parts: torch.stack([torch.as_tensor(p) for p in parts]), *each)
        return map_leaves(lambda x: x.float() if x.is_floating_point() else x, stacked)


@dataclass(eq=False)
class PredictPlayer(Player):
    """Anything with `predict`. It gets one observation at a time, which all such methods take."""

    per_agent: bool = False  # in a game: whether it deals in each agent's own spaces
    takes_batches = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(self.policy, "predict"):
            raise InputError(
                f"the policy needs a predict() method, and {type(self.policy).__name__} has none.\n"
                "Add predict(self, obs), which returns the action for one observation."
            )
        if not self.per_agent:
            check_fit(self.policy, self.envs.observation_space, self.envs.action_space)
        if hasattr(self.policy, "bind_envs"):  # a planner, which may ask them for rewards
            self.policy.bind_envs(self.envs)

    def begin(self) -> Actor[StepBuffer]:
        if hasattr(self.policy, "reset"):
            self.policy.reset()
        return self

    def choose(self, turn: Turn) -> np.ndarray:
        obs, mask = self.observations.nest([x[0, ...] for x in turn.leaves]), rows(turn.mask, 0)
        if self.per_agent:
            return self._choose_for_agent(turn, obs, mask)
        return self.actions.flatten(
            as_batch(predict(self.policy, obs, self.deterministic, mask)), 1
        )

    def _choose_for_agent(self, turn: Turn, shared: Observation, mask: Observation) -> np.ndarray:
        stepper: UserCode = self.envs.stepper
        roster, k = stepper.roster, int(turn.leaves[stepper.agent_leaf][0])
        name, _, actions = roster.agents[k]
        obs = pick(shared, "observation", roster.own_path(k))
        mask = rows(mask, roster.own_choices(k)) if actions.mask_size else None
        # A network that was made for one agent's own spaces plays whichever is due.
        is_for_one = spaces_of(self.policy) and not provenance_of(self.policy).agents
        action = predict(self.policy, obs, self.deterministic, mask, None if is_for_one else name)
        flat = self.actions.offset[None].copy()
        try:
            flat[:, roster.own_columns(k)] = actions.flatten(as_batch(action), 1)
        except InputError as error:
            raise InputError(f"for agent {name!r}, predict() {error}") from None
        return flat


def player_for(policy: UserCode, envs: parallelEnv, deterministic: bool) -> Player:
    kind = NetworkPlayer if predicts_by_act(policy) else PredictPlayer
    return kind(policy, envs, deterministic)


def predict(
    policy: UserCode, obs: Observation, deterministic: bool, mask: object, agent: str | None = None
) -> Action:
    """Call `predict` with the keywords that it takes."""
    offered = {"deterministic": deterministic, "mask": mask, "agent": agent}
    keywords = {k: v for k, v in offered.items() if v is not None and accepts(policy.predict, k)}
    if mask is not None and _names(policy.predict, "action_masks"):  # as MaskablePPO's does
        keywords["action_masks"] = mask
    # A model of Stable-Baselines3 keeps its normalizer in its environment.
    if hasattr(policy, "get_vec_normalize_env") and (normalizer := policy.get_vec_normalize_env()):
        obs = normalizer.normalize_obs(obs)
    action = policy.predict(obs, **keywords)
    has_state = type(action) is tuple and len(action) == 2 and action[1] is None
    return action[0] if has_state else action  # Stable-Baselines3 returns (action, None)


def _names(function: Callable[..., object], keyword: str) -> bool:
    """Whether it has that very parameter. One with `**kwargs` may pass them on to anything."""
    try:
        return keyword in inspect.signature(function).parameters
    except (TypeError, ValueError):  # compiled code may have no signature
        return False


def as_batch(action: Action) -> Action:
    return map_leaves(lambda part: to_numpy(part)[None], action)
