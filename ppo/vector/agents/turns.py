"""PettingZoo's two interfaces as one: a series of turns."""

from collections import Counter, deque
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ppo.errors import InputError
from ppo.interfaces import Action, Info, Observation, UserCode

FROM_STEP = "observations", "rewards", "terminations", "truncations", "infos"


class Turn(NamedTuple):
    """What an agent learns when it is due to move, or when its episode has ended."""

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
        self._has_ended = False

    def reset(self, seed: int | None, options: Info | None) -> None:
        self._env.reset(seed=seed, options=options)
        self._has_ended, self._moves = False, Counter[Hashable]()

    def next(self) -> Turn | None:
        """None once the game is over."""
        env = self._env
        if self._has_ended:  # only now, since this step may overwrite the last observation
            env.step(None)
        if not env.agents:
            return None
        obs, reward, terminated, truncated, info = env.last()
        self._has_ended = terminated or truncated
        return Turn(env.agent_selection, obs, reward, terminated, truncated, info, self._state())

    def play(self, agent: Hashable, action: Action) -> None:
        self._moves[agent] += 1
        self._env.step(action)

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
            if a != env.agent_selection
        ]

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
        self._actions, self._steps = {}, 0
        self._line_up(observations, {}, {}, {}, infos)

    def next(self) -> Turn | None:
        if not self._queue and self._actions:
            self._line_up(*_dicts(self._env.step(dict(self._actions)), "step()", FROM_STEP))
            self._actions, self._steps = {}, self._steps + 1
        return self._queue.popleft() if self._queue else None

    def play(self, agent: Hashable, action: Action) -> None:
        self._actions[agent] = action

    def clock(self, agent: Hashable) -> int:
        return self._steps

    def waiting(self) -> list[Turn]:
        return list(self._queue)

    def _line_up(self, *results: Mapping[Hashable, Any]) -> None:
        """Those that have left go first, and then all that are in play, newcomers included."""
        observations, rewards, terminations, truncations, infos = results
        state = self._env.state() if self._with_state else None
        present, leaving, staying = dict.fromkeys(self._env.agents), [], []
        for agent in present | self._actions:
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (truncated or agent in present)
            obs, reward, info = observations.get(agent), rewards.get(agent, 0), infos.get(agent, {})
            turn = Turn(agent, obs, reward, terminated, truncated, info, state)
            if not (terminated or truncated):
                staying.append(turn)
            elif agent in self._actions:
                leaving.append(turn)
        self._queue += leaving + staying


def _dicts(result: object, method: str, names: tuple[str, ...]) -> list[Mapping[Hashable, Any]]:
    parts = list(result) if isinstance(result, tuple | list) else []
    if len(parts) != len(names) or not all(isinstance(part, Mapping) for part in parts):
        raise InputError(
            f"{method} returned {result!r:.60}, not dicts by agent of ({', '.join(names)})."
        )
    return parts
