"""The Gymnasium environment that stands for one copy of a PettingZoo environment."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ppo.errors import InputError
from ppo.interfaces import Action, Info, Numbers, Observation, UserCode
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.padded import Limits
from ppo.spaces.tree import LARGEST_FLOAT32, as_numbers
from ppo.vector.adapter import Adapter, has_many_agents
from ppo.vector.agents.roster import MASK, Agent, Roster
from ppo.vector.agents.turns import Sequential, Simultaneous, Turn
from ppo.vector.buffer import NUMBER, own_info
from ppo.vector.infos import numbers_in
from ppo.vector.masks import MASK_KEYS, MASK_METHOD, mask_in, masked_actions

CREDITS = "ppo_credits"  # the key of a step's info
RETURNS = "ppo_returns"  # an attribute: the latest game's, by the index of each agent in it
MOST_AT_ONCE = "ppo_most_at_once"  # another: the most agents that it has had in play
KEPT = (*NUMBER, np.ndarray, list, tuple)


class Exit(NamedTuple):
    """How one agent's episode ended."""

    terminated: bool
    obs: Observation
    earned: float
    length: int
    numbers: Numbers


class Credit(NamedTuple):
    """The outcome of an agent's latest move: known when it is due again, or has left."""

    agent: int
    reward: float
    info: Info
    exit: Exit | None
    is_late: bool = False  # paid after it left, and so to be added to its last credit


class Life:
    """One agent's episode so far. An agent that leaves and comes back begins another."""

    def __init__(self, obs: Observation) -> None:
        self.obs, self.earned, self.moves = obs, 0.0, 0


class Game(Adapter):
    """Each observation is that of the agent due to move, and an episode is the whole game.

    The rewards add up to the mean return of the agents that took part. What each agent's move
    earned is in the infos, as `Credit`s. `limit` cuts the game after so many steps of a parallel
    environment, or moves of one agent in a turn-based one.
    """

    def __init__(
        self, env: UserCode, limit: int | None, with_state: bool, limits: Limits | None = None
    ) -> None:
        super().__init__(env)
        self.roster = roster_of(env, _state_space(env) if with_state else None, limits)
        self.agents, self.left_out = self.roster.as_plain(), self.roster.left_out
        self.observation_space = self.roster.observation_space
        self.action_space = self.roster.action_space
        self._turns = (Sequential if hasattr(env, "last") else Simultaneous)(env, with_state)
        self._indices = {agent: k for k, agent in enumerate(env.possible_agents)}
        self._limit = limit or math.inf

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observation, Info]:
        self._turns.reset(seed, options)
        self._lives: dict[int, Life] = {}
        self._returns: dict[int, float] = {}
        self._last_credits: dict[int, Credit] = {}  # of those that have left
        self._paid, self._most_at_once = 0.0, 0
        self._credits: list[Credit] = []
        if (info := self._advance()) is None:
            raise InputError("no agent is in play after reset().")
        return self._obs, info

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, Info]:
        agent, k = self._due, self._indices[self._due]
        self._lives[k].moves += 1
        self._credits = []
        try:
            self._turns.play(agent, self.roster.own_action(k, action))
        except Exception as error:
            error.add_note(f"That was the move of agent {agent!r}.")
            raise
        info = self._advance()
        mean = sum(self._returns.values()) / len(self._returns)
        reward, self._paid = mean - self._paid, mean
        if info is not None:
            return self._obs, reward, False, False, info | {CREDITS: tuple(self._credits)}
        exits = [credit.exit for credit in self._credits if credit.exit and not credit.is_late]
        is_cut = not all(one.terminated for one in exits)
        numbers = {key: value for one in exits for key, value in one.numbers.items()}
        numbers |= {self._return_key(k): earned for k, earned in sorted(self._returns.items())}
        return self._obs, reward, not is_cut, is_cut, numbers | {CREDITS: tuple(self._credits)}

    def has_wrapper_attr(self, name: str) -> bool:
        # A method can't say whose mask it gives.
        return name != MASK_METHOD and hasattr(self._holder(name), name)

    def get_wrapper_attr(self, name: str) -> Any:
        if name in (RETURNS, MOST_AT_ONCE):
            return self._returns if name == RETURNS else self._most_at_once
        return getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        # PettingZoo's wrappers pass on the reading of an attribute, but not its setting.
        is_outer = name in vars(self.env)
        setattr(self.env if is_outer else getattr(self.env, "unwrapped", self.env), name, value)
        return True

    def _holder(self, name: str) -> object:
        return self.env if hasattr(self.env, name) else getattr(self.env, "unwrapped", self.env)

    def _advance(self) -> Info | None:
        """Go on to the agent that must move. Returns an info with its mask, or None at the end."""
        while turn := self._turns.next():
            if turn.terminated or turn.truncated:
                self._take(turn)
            elif self._turns.clock(turn.agent) >= self._limit:
                for one in [turn, *self._turns.waiting()]:
                    self._take(one._replace(truncated=True))
                break
            else:
                self._due = turn.agent
                return self._take(turn)
        return None

    def _take(self, turn: Turn) -> Info:
        k, has_ended = self._index(turn), turn.terminated or turn.truncated
        life, masks = self._lives.get(k), {}
        has_left = life is None and k in self._last_credits
        try:
            reward = _checked_reward(turn.reward)
            if not has_ended or (turn.obs is not None and not has_left):
                self._obs = self.roster.shared_observation(k, turn.obs, turn.state)
            elif life:
                self._obs = life.obs
            info = turn.info if isinstance(turn.info, dict) else {}
            if not has_ended and (mask := mask_in(info)) is not None:
                masks = {MASK: self.roster.shared_mask(k, mask)}
        except InputError as error:
            raise InputError(f"agent {turn.agent!r} was given {error}.") from None
        self._returns[k] = self._returns.get(k, 0.0) + reward
        if has_left and reward:
            self._pay_late(k, reward)
            reward = 0.0
        if life is None and has_ended:  # before its first move, or after its last
            return masks
        life = self._lives[k] = life or Life(self._obs)
        life.obs, life.earned = self._obs, life.earned + reward
        self._most_at_once = max(self._most_at_once, len(self._lives))
        if has_ended:
            self._leave(k, reward, bool(turn.terminated), info)
        elif life.moves:
            self._credits.append(Credit(k, reward, _sendable(info), None))
        return masks

    def _leave(self, k: int, reward: float, terminated: bool, info: Info) -> None:
        life = self._lives.pop(k)
        numbers = {self._return_key(k): life.earned} | numbers_in(info)
        exit = Exit(terminated, life.obs, life.earned, life.moves, numbers)
        self._last_credits[k] = Credit(k, reward, _sendable(info), exit)
        self._credits.append(self._last_credits[k])

    def _pay_late(self, k: int, reward: float) -> None:
        """What an agent is paid after it has left belongs to its last move and episode."""
        last = self._last_credits[k]
        assert last.exit
        earned = last.exit.earned + reward
        numbers = last.exit.numbers | {self._return_key(k): earned}
        exit = last.exit._replace(earned=earned, numbers=numbers)
        self._last_credits[k] = Credit(k, reward, last.info, exit, is_late=True)
        self._credits.append(self._last_credits[k])

    def _return_key(self, k: int) -> str:
        return return_key(self.roster.names[k])

    def _index(self, turn: Turn) -> int:
        if turn.agent not in self._indices:
            raise InputError(f"agent {turn.agent!r} is in play, but not in possible_agents.")
        return self._indices[turn.agent]


def return_key(name: str) -> str:
    """Of an agent's return, among the numbers of a last info."""
    return f"return/{name}"


def wrapped(env: UserCode, wrappers: Iterable[Callable[[UserCode], UserCode]]) -> UserCode:
    advice = "With many agents, --wrapper takes PettingZoo's or SuperSuit's, and not Gymnasium's."
    for wrapper in wrappers:
        try:
            env = wrapper(env)
        except Exception as error:
            error.add_note(advice)
            raise
        if not has_many_agents(env):
            raise InputError(f"a wrapper returned a {type(env).__name__}. {advice}")
    return env


def _sendable(info: Info) -> Info:
    """What `info_keys` may ask for. A worker sends it back for every move."""
    if not info:
        return {}
    return own_info({k: v for k, v in info.items() if isinstance(v, KEPT) and k not in MASK_KEYS})


def _checked_reward(reward: object) -> float:
    number = float(reward if isinstance(reward, NUMBER) else as_numbers(reward, (), "a reward"))
    if not abs(number) <= LARGEST_FLOAT32:
        raise InputError(f"{number:g} as a reward")
    return number


def roster_of(env: UserCode, state: gym.Space | None, limits: Limits | None = None) -> Roster:
    if not getattr(env, "possible_agents", None):
        raise InputError(
            "the environment has no possible_agents: list there every agent that may take part."
        )
    agents, first_mask = [], functools.cache(functools.partial(_first_mask, env))
    for agent in env.possible_agents:
        sees, does = env.observation_space(agent), env.action_space(agent)
        try:
            seen = ObservationLayout(sees, limits)
            agents.append(Agent(str(agent), seen, masked_actions(seen, does, first_mask)))
        except InputError as error:
            raise InputError(f"agent {agent!r}: {error}") from None
    return Roster(agents, state, limits)


def _first_mask(env: UserCode) -> object:
    result = env.reset(seed=0)
    infos = env.infos if hasattr(env, "last") else result[1]
    return next((mask for mask in map(mask_in, infos.values()) if mask is not None), None)


def _state_space(env: UserCode) -> gym.Space:
    if isinstance(space := getattr(env, "state_space", None), gym.Space):
        return space
    try:  # many have the method and no space for it
        env.reset(seed=0)
        return gym.spaces.Box(-np.inf, np.inf, np.shape(env.state()))
    except NotImplementedError:
        raise InputError(
            "--critic-only state needs the environment's state(), and this one has none."
        ) from None
