"""PettingZoo's two interfaces as one: a series of turns."""

from collections import Counter, deque
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ppo.errors import InputError
from ppo.interfaces import Action, Info, Observation, UserCode
from ppo.vector.buffer import NUMBER

FROM_STEP = "observations", "rewards", "terminations", "truncations", "infos"
MOST_IDLE_TURNS = 10_000  # in a row, of agents that have finished


class Turn(NamedTuple):
    """What an agent learns when it is due to move, when its episode has ended, or if paid later."""

    agent: Hashable
    obs: Observation  # None if an agent that has left was given none
    reward: Any  # all since its last move, unchecked
    terminated: bool
    truncated: bool
    info: Info
    state: Observation  # None unless it is asked for


class Sequential:
    """An AEC environment."""

    def __init__(self, env: UserCode, with_state: bool) -> None:
        self._env, self._with_state = env, with_state

    def reset(self, seed: int | None, options: Info | None) -> None:
        self._env.reset(seed=seed, options=options)
        self._moves, self._queue = Counter[Hashable](), deque[Turn]()
        self._is_in_play: dict[Hashable, bool] = {}  # of each agent that has had a turn
        self._unremoved: set[Hashable] = set()  # finished, but still in `agents`
        self._leaving: list[Hashable] = []  # the agent whose last turn was the latest, if any
        self._is_over = False

    def next(self) -> Turn | None:
        """None once the game is over."""
        if self._leaving:  # only now, since this step may overwrite the last observation
            self._dismiss(self._leaving.pop())
        for _ in range(MOST_IDLE_TURNS):
            if self._queue:
                return self._queue.popleft()
            if self._is_over or not self._env.agents:
                self._is_over = True
                self._queue += self._absent({})
                return self._queue.popleft() if self._queue else None
            if turn := self._selected():
                return turn
        raise InputError(
            f"agent {self._env.agent_selection!r} has finished, but the turn never passes to those "
            "still in play.\nIts step(None) must take it out of `agents`: call _was_dead_step()."
        )

    def play(self, agent: Hashable, action: Action) -> None:
        self._moves[agent] += 1
        self._env.step(action)
        self._queue += self._absent(getattr(self._env, "rewards", {}))

    def clock(self, agent: Hashable) -> int:
        """How long the game has lasted, for a time limit: the moves of the agent that is due."""
        return self._moves[agent]

    def waiting(self) -> list[Turn]:
        """What the others would learn if the game were cut short in this turn."""
        env = self._env
        # PettingZoo's only public way to these is `last()`, for the agent that is due.
        rewards, state = env._cumulative_rewards, self._state()  # noqa: SLF001
        return [
            Turn(a, env.observe(a), rewards[a], env.terminations[a], True, env.infos[a], state)
            for a in env.agents
            if a != env.agent_selection and a not in self._unremoved
        ]

    def _selected(self) -> Turn | None:
        """The turn of the agent that is due, unless it has had its last."""
        env, agent = self._env, self._env.agent_selection
        obs, reward, terminated, truncated, info = env.last()
        if agent in self._unremoved:
            if terminated or truncated:
                self._pass_over()
                return None
            self._unremoved.remove(agent)
            reward = 0  # `_absent` has given it all since it finished
        self._is_in_play[agent] = not (terminated or truncated)
        self._leaving = [] if self._is_in_play[agent] else [agent]
        return Turn(agent, obs, reward, terminated, truncated, info, self._state())

    def _dismiss(self, agent: Hashable) -> None:
        self._env.step(None)
        if agent in self._env.agents:
            self._unremoved.add(agent)

    def _pass_over(self) -> None:
        """A game that keeps its finished agents is over once all have finished."""
        env = self._env
        others = [agent for agent in env.agents if agent not in self._unremoved]
        flags = [getattr(env, name, {}) for name in ("terminations", "truncations")]
        if all(any(table.get(agent) for table in flags) for agent in others):
            self._queue += self.waiting() if others else []
            self._is_in_play |= dict.fromkeys(others, False)
            self._is_over = True
        else:
            self._dismiss(env.agent_selection)

    def _absent(self, rewards: Mapping[Hashable, Any]) -> list[Turn]:
        """What `last()` will never tell: who was taken out unannounced, and later `rewards`."""
        turns, present = [], () if self._is_over else set(self._env.agents) - self._unremoved
        for agent in [agent for agent in self._is_in_play if agent not in present]:
            reward = rewards.get(agent, 0)
            if self._is_in_play[agent]:
                reward = getattr(self._env, "_cumulative_rewards", {}).get(agent, reward)
            if self._is_in_play[agent] or _is_paid(reward):
                turns.append(_without_observation(agent, reward))
            self._is_in_play[agent] = False
        return turns

    def _state(self) -> Observation:
        return self._env.state() if self._with_state else None


class Simultaneous:
    """A parallel environment. It steps once all have chosen, so none sees another's choice."""

    def __init__(self, env: UserCode, with_state: bool) -> None:
        self._env, self._with_state = env, with_state
        self._queue: deque[Turn] = deque()
        self._actions: dict[Hashable, Action] = {}

    def reset(self, seed: int | None, options: Info | None) -> None:
        result = self._env.reset(seed=seed, options=options)
        observations, infos = _dicts(result, "reset()", ("observations", "infos"))
        self._queue.clear()
        self._actions, self._steps, self._have_moved = {}, 0, set[Hashable]()
        self._line_up(observations, {}, {}, {}, infos)

    def next(self) -> Turn | None:
        if not self._queue and self._actions:
            self._line_up(*_dicts(self._env.step(dict(self._actions)), "step()", FROM_STEP))
            self._actions, self._steps = {}, self._steps + 1
        return self._queue.popleft() if self._queue else None

    def play(self, agent: Hashable, action: Action) -> None:
        self._actions[agent] = action
        self._have_moved.add(agent)

    def clock(self, agent: Hashable) -> int:
        return self._steps

    def waiting(self) -> list[Turn]:
        return list(self._queue)

    def _line_up(self, *results: Mapping[Hashable, Any]) -> None:
        """Those that have left go first, and then all that are in play, newcomers included."""
        observations, rewards, terminations, truncations, infos = results
        state = self._env.state() if self._with_state else None
        present, leaving, staying = dict.fromkeys(self._env.agents), [], []
        paid = {a: None for a in rewards if a in self._have_moved and _is_paid(rewards[a])}
        for agent in present | self._actions | paid:
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (truncated or agent in present)
            obs, reward, info = observations.get(agent), rewards.get(agent, 0), infos.get(agent, {})
            turn = Turn(agent, obs, reward, terminated, truncated, info, state)
            if not (terminated or truncated):
                staying.append(turn)
            elif agent in self._actions:
                leaving.append(turn)
            elif agent in paid:
                leaving.append(_without_observation(agent, reward))
        self._queue += leaving + staying


def _without_observation(agent: Hashable, reward: object) -> Turn:
    return Turn(agent, None, reward, True, False, {}, None)


def _is_paid(reward: object) -> bool:
    """What is no plain number counts too, and is checked later."""
    return reward is not None and not (isinstance(reward, NUMBER) and reward == 0)


def _dicts(result: object, method: str, names: tuple[str, ...]) -> list[Mapping[Hashable, Any]]:
    parts = list(result) if isinstance(result, tuple | list) else []
    if len(parts) != len(names) or not all(isinstance(part, Mapping) for part in parts):
        raise InputError(
            f"{method} returned {result!r:.60}, not dicts by agent of ({', '.join(names)})."
        )
    return parts
