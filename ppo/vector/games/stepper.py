"""Copies of a game as a stepper, whose rollouts hold the agents' steps and not the game's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ppo.errors import InputError
from ppo.interfaces import Accelerator, Actor, State
from ppo.vector.agents.game import return_key
from ppo.vector.agents.roster import Roster, agent_leaf
from ppo.vector.buffer import StepBuffer
from ppo.vector.games.crediting import Played, credit_moves
from ppo.vector.games.sides import Opposition, Stakes, Versus
from ppo.vector.replay.episode_state import EpisodeState
from ppo.vector.stepper import Collected, Stepper


class GameStepper:
    """Wraps the `Stepper` of some `Game`s, to which it leaves all that it doesn't define."""

    def __init__(self, inner: Stepper) -> None:
        self.inner, self.roster = inner, Roster.from_plain(inner.env_info.agents or {})
        self.agent_leaf = agent_leaf(inner.env_info.observations)
        self.opposition: Callable[[], Opposition] | None = None  # asked before each rollout
        self.stakes, self._teams = Stakes(), self.roster.teams()
        self._agents_by_key = {return_key(name): k for k, name in enumerate(self.roster.names)}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    @property
    def step_count(self) -> int:
        return self.inner.step_count

    @step_count.setter
    def step_count(self, count: int) -> None:
        self.inner.step_count = count

    def draw_noise(self, rng: np.random.Generator, steps: int, correlation: float) -> np.ndarray:
        """Noise that lasts does so from round to round, and not from one agent to the next."""
        agents, actions = len(self.roster.names), self.inner.env_info.actions
        shape = -(-steps // agents), agents, self.inner.num_envs
        noise = actions.draw_noise(rng, shape, correlation)
        return noise.reshape(-1, *noise.shape[2:])[:steps]

    def collect(
        self,
        before: EpisodeState,
        actor: Actor[StepBuffer],
        noise: np.ndarray,
        info_keys: Sequence[str],
        accelerator: Accelerator | None,
    ) -> Collected:
        _refuse_memory(actor)
        buffer = self.inner.next_buffer(before.states, len(noise), before.masked)
        is_ours = self._play(buffer, actor, noise)
        self._learn_stakes(buffer)
        # What a resume replays is the game, but the episodes that count are the agents'.
        after, _ = before.after_rollout(buffer)
        played = Played(buffer, self.inner.env_info.observations, is_ours, bool(info_keys))
        moves = credit_moves(played, before.backlogs or [{}] * buffer.num_envs)
        after = replace(after, backlogs=moves.backlogs)
        steps = self.inner.collected(buffer, info_keys, before, after, moves.finished, moves.cuts)
        return steps._replace(next_rows=moves.next_rows, late_rows=moves.late_rows)

    def begin_run(self) -> None:
        self.stakes = Stakes()

    def state_dict(self) -> State:
        return {"stakes": vars(self.stakes)}

    def load_state_dict(self, state: State) -> None:
        self.stakes = Stakes(**state.get("stakes", {}))

    def _play(self, buffer: StepBuffer, actor: Actor[StepBuffer], noise: np.ndarray) -> np.ndarray:
        """Returns which moves were the learner's."""
        if self.opposition is None:
            self.inner.run(buffer, actor, noise, True)
            return np.ones(buffer.rewards.shape, bool)
        (opponent, seats), sides = self.opposition(), self.roster.sides()
        # The seats go with the noise, since that is cut into the workers' shards.
        column = np.broadcast_to(seats[:, None].astype(noise.dtype), (*noise.shape[:2], 1))
        both = Versus(actor, opponent, sides, self.agent_leaf)
        self.inner.run(buffer, both, np.concatenate([noise, column], axis=2), True)
        return sides[buffer.obs[self.agent_leaf][:-1]] != seats

    def _learn_stakes(self, buffer: StepBuffer) -> None:
        agents = self._agents_by_key
        for ending in sorted(buffer.events.endings, key=lambda ending: (ending.t, ending.env)):
            returns = {agents[k]: earned for k, earned in ending.numbers.items() if k in agents}
            self.stakes = self.stakes.after(returns, self._teams)


def _refuse_memory(actor: object) -> None:
    if getattr(getattr(actor, "policy", None), "memory_size", 0):
        raise InputError(
            "a policy with memory can't play many agents, since they would share it.\n"
            "Leave out --recurrent, and stack observations with a --wrapper."
        )
