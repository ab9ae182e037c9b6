"""The stepper and the tracker that `parallelEnv` has for a game of many agents."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from ppo.errors import InputError, notice_once
from ppo.interfaces import Actor, Info
from ppo.spaces.actions import ActionLayout
from ppo.vector.agents.roster import Roster, agent_leaf
from ppo.vector.buffer import Flags, History, StepBuffer
from ppo.vector.games.regrouping import GameBuffer, regroup
from ppo.vector.games.versus import Opposition, Versus
from ppo.vector.replay.episode_state import EpisodeState, Finished
from ppo.vector.stepper import BaseStepper, FinishStep, Seeds
from ppo.vector.tracker import EpisodeTracker

# With fewer moves than this for each agent in a rollout, a good share of them is left open.
FEW_MOVES = 8


class GameStepper(BaseStepper):
    """Copies of a `Game`, whose rollouts it regroups. All else is left to the stepper inside."""

    def __init__(self, inner: BaseStepper) -> None:
        self.inner, self.roster = inner, Roster.from_plain(inner.env_info.agents or {})
        self.num_envs = self.total_envs = inner.num_envs
        self.workers, info = inner.workers, inner.env_info
        self.env_info = info._replace(actions=TurnActions(info.actions, len(self.roster.names)))
        self.agent_leaf = agent_leaf(info.observations)
        self.opposition: Callable[[], Opposition] | None = None  # asked before each rollout

    def next_buffer(self, states: Sequence[np.ndarray], length: int) -> StepBuffer:
        return GameBuffer(super().next_buffer(states, length).arrays)

    def run(
        self, buffer: StepBuffer, actor: Actor[StepBuffer], noise: np.ndarray, infos: bool = False
    ) -> None:
        if buffer.playing is not None or not isinstance(buffer, GameBuffer):
            return self.inner.run(buffer, actor, noise, infos)  # whole games, to be scored
        _check_fit(buffer.length, len(self.roster.names), actor)
        played = buffer.as_played = self.inner.next_buffer(
            [array[0] for array in buffer.states], buffer.length
        )
        played.events.masked = buffer.events.masked
        is_ours = self._play(played, actor, noise)
        order = regroup(buffer, self.env_info.observations, is_ours, infos)
        # What a policy's `act` returned beside its actions is kept by the actor, in order of time.
        if extras := hasattr(actor, "extras") and actor.extras():
            rows = (order * self.num_envs + np.arange(self.num_envs)).ravel()
            vars(actor)["extras"] = lambda: {name: one[rows] for name, one in extras.items()}

    def _play(self, played: StepBuffer, actor: Actor[StepBuffer], noise: np.ndarray) -> np.ndarray:
        """Returns which moves were the learner's."""
        if self.opposition is None:
            self.inner.run(played, actor, noise, True)
            return np.ones(played.rewards.shape, bool)
        (opponent, seats), sides = self.opposition(), self.roster.sides()
        # The seats go with the noise, since that is cut into the workers' shards.
        column = np.broadcast_to(seats[:, None].astype(noise.dtype), (*noise.shape[:2], 1))
        both = Versus(actor, opponent, sides, self.agent_leaf)
        self.inner.run(played, both, np.concatenate([noise, column], axis=2), True)
        return sides[played.obs[self.agent_leaf][:-1]] != seats

    @property
    def ticks(self) -> int:
        return self.inner.ticks

    @ticks.setter
    def ticks(self, ticks: int) -> None:
        self.inner.ticks = ticks

    def reset(
        self, buffer: StepBuffer, seeds: Seeds, options: Info | None = None, only: Flags = None
    ) -> None:
        self.inner.reset(buffer, seeds, options, only)

    def step(
        self,
        actions: np.ndarray,
        buffer: StepBuffer,
        t: int,
        infos: bool = False,
        only: Flags = None,
    ) -> None:
        self.inner.step(actions, buffer, t, infos, only)

    def begin_step(self, actions: np.ndarray, infos: bool, only: Flags) -> FinishStep:
        return self.inner.begin_step(actions, infos, only)

    def replay(self, buffer: StepBuffer, episodes: Sequence[History | None]) -> list[float | None]:
        return self.inner.replay(buffer, episodes)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        return self.inner.call(name, args, kwargs)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        self.inner.set_attr(name, values)

    def warm_up(self, module: str) -> None:
        self.inner.warm_up(module)

    def settle(self) -> None:
        self.inner.settle()

    def close(self) -> None:
        self.inner.close()


class GameTracker(EpisodeTracker):
    def take(self, reset: bool = False) -> EpisodeState:
        return GameState(**vars(super().take(reset)))


class GameState(EpisodeState):
    """What is replayed on a resume is the game, but the episodes that count are the agents'."""

    def after_rollout(
        self, buffer: StepBuffer, memory: np.ndarray | None
    ) -> tuple[EpisodeState, Finished]:
        regrouped = cast(GameBuffer, buffer)
        return super().after_rollout(regrouped.as_played, memory)[0], regrouped.finished


class TurnActions(ActionLayout):
    """Noise that lasts does so from round to round, and not from one agent to the next."""

    def __init__(self, layout: ActionLayout, agents: int) -> None:
        super().__init__(layout.space)
        self._agents = agents

    def draw_noise(
        self, rng: np.random.Generator, shape: tuple[int, ...], correlation: float = 0.0
    ) -> np.ndarray:
        moves, *rest = shape
        noise = super().draw_noise(
            rng, (-(-moves // self._agents), self._agents, *rest), correlation
        )
        return noise.reshape(-1, *rest, self.width)[:moves]


def _check_fit(length: int, agents: int, actor: object) -> None:
    if getattr(getattr(actor, "policy", None), "memory_size", 0):
        raise InputError(
            "a policy with memory can't play many agents, since they would share it.\n"
            "Leave out --recurrent, and stack observations with a --wrapper."
        )
    advice = f"Raise --rollout-length to {4 * FEW_MOVES * agents} or more."
    if length <= agents:
        raise InputError(f"a rollout of {length} moves is too short for {agents} agents. {advice}")
    if length < FEW_MOVES * agents:
        notice_once(
            f"warning: up to {agents - 1} of a rollout's {length} moves have no outcome yet when "
            f"it ends, and are not learned from. {advice}"
        )
