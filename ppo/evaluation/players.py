"""Policies as actors for `play`: one player for all that have `act`, and one for any `predict`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ppo.engines.select import choose_engine, make_actor
from ppo.errors import InputError, notice_once
from ppo.interfaces import Actor, Observation, UserCode
from ppo.nn.actor_critic import fitted
from ppo.nn.batches import states_tensor
from ppo.nn.choosing import Chooser, as_batch, predict
from ppo.nn.memory import Memory
from ppo.nn.predictor import predicts_by_act
from ppo.nn.provenance import check_fit, provenance_of, spaces_of
from ppo.nn.views import view_to_play
from ppo.spaces.padded import unpadded
from ppo.utils.nested import map_leaves, pick, rows
from ppo.vector.buffer import StepBuffer
from ppo.vector.flaws import is_usable
from ppo.vector.parallel import parallelEnv
from ppo.vector.stepper import seats_of, turn_takers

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

    @property
    def episodes_at_once(self) -> int:
        copies = self.envs.num_envs // seats_of(self.envs.stepper.env_info)
        return copies if self.takes_batches else 1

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
        self.policy = fitted(self.policy, self.envs.action_space)
        self._view = view_to_play(self.policy, self.envs.observation_space, self.envs.action_space)
        self._chooser = Chooser(self.policy, self.actions)

    def begin(self) -> Actor[StepBuffer]:
        info, size = self.envs.stepper.env_info, getattr(self.policy, "memory_size", 0)
        self._memory = Memory(size, self.envs.num_envs, turn_takers(info))
        if self.engine == "compiled" and not self._view.sources:
            return make_actor(self.policy, "compiled", info, None)
        return self

    def choose(self, turn: Turn) -> np.ndarray:
        states, copies = self._states(turn.leaves), torch.from_numpy(turn.envs)
        given = self._view(states), turn.mask, self._memory.read(states, copies), turn.noise
        flat, kept = self._chooser.choose(*given, self.deterministic)
        if kept is not None and self._memory.table.numel():
            self._memory.write(states, torch.as_tensor(kept), copies)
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
        # Copies that must all step may be the agents of one game, or refuse a masked action.
        stepper = self.envs.stepper
        if not (stepper.can_pause or stepper.on_tensors or self.per_agent):
            self.takes_batches = not hasattr(self.policy, "reset")
            if not self.takes_batches and self.envs.is_whole and self.envs.num_envs > 1:
                notice_once(
                    "note: a policy with reset() plays the first copy alone. The others repeat "
                    "one action, which spoils the score if they are agents in the same game."
                )

    def begin(self) -> Actor[StepBuffer]:
        if hasattr(self.policy, "reset"):
            self.policy.reset()
        self._stand_ins: dict[int, UserCode] = {}
        return self

    def choose(self, turn: Turn) -> np.ndarray:
        return np.concatenate([self._choose_one(turn, row) for row in range(len(turn.envs))])

    def _choose_one(self, turn: Turn, row: int) -> np.ndarray:
        obs, mask = self.observations.nest([x[row, ...] for x in turn.leaves]), rows(turn.mask, row)
        obs = unpadded(self.observations.space, obs)
        if self.per_agent:
            return self._choose_for_agent(obs, mask)
        # Stepping bypasses a VecNormalize, which a model that was loaded without one still needs.
        if getattr(self.policy, "get_vec_normalize_env", bool)() is None:
            obs = getattr(self.envs.vector_env, "normalize_obs", lambda obs: obs)(obs)
        action = predict(self.policy, obs, self.deterministic, mask)
        return self.actions.flatten(as_batch(action), 1)

    def _choose_for_agent(self, shared: Observation, mask: Observation) -> np.ndarray:
        stepper: UserCode = self.envs.stepper
        roster, k = stepper.roster, int(shared["agent"])
        name, _, actions = roster.agents[k]
        obs = pick(shared, "observation", roster.own_path(k))
        mask = rows(mask, roster.own_choices(k)) if actions.mask_size else None
        if spaces_of(self.policy) and not provenance_of(self.policy).agents:
            action = predict(self._stand_in(k), obs, self.deterministic, mask)
        else:
            action = predict(self.policy, obs, self.deterministic, mask, name)
        flat = self.actions.offset[None].copy()
        try:
            flat[:, roster.own_columns(k)] = actions.flatten(as_batch(action), 1)
        except InputError as error:
            raise InputError(f"for agent {name!r}, predict() {error}") from None
        return flat

    def _stand_in(self, k: int) -> UserCode:
        """A network that was made for one agent's spaces plays each with a memory of its own."""
        if getattr(self.policy, "memory_size", 0) and k not in self._stand_ins:
            self._stand_ins[k] = copy.deepcopy(self.policy)
        return self._stand_ins.get(k, self.policy)


def player_for(
    policy: UserCode, envs: parallelEnv, deterministic: bool, engine: str = "torch"
) -> Player:
    if not predicts_by_act(policy):
        return PredictPlayer(policy, envs, deterministic)
    return NetworkPlayer(policy, envs, deterministic, engine=choose_engine(policy, engine)[0])
