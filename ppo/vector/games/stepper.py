"""Copies of a game as a stepper, whose rollouts hold the agents' steps and not the game's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ppo.interfaces import Accelerator, Actor, Numbers, State
from ppo.vector.agents.game import return_key
from ppo.vector.agents.roster import Roster
from ppo.vector.buffer import Flags, StepBuffer
from ppo.vector.env_info import agent_leaf
from ppo.vector.games.crediting import Played, credit_moves
from ppo.vector.games.sides import Opposition, Stakes, Versus
from ppo.vector.replay.episode_state import EpisodeState, Finished
from ppo.vector.stepper import Collected, Stepper, seats_of, turn_takers


class GameStepper:
    """Wraps the `Stepper` of some games, to which it leaves all that it doesn't define."""

    def __init__(self, inner: Stepper) -> None:
        self.inner, self.roster = inner, Roster.from_plain(inner.env_info.agents or {})
        self.agent_leaf = agent_leaf(inner.env_info.observations)
        # Asked before each rollout, with the games as they are so far.
        self.opposition: Callable[[EpisodeState], Opposition] | None = None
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
        agents, actions = turn_takers(self.inner.env_info), self.inner.env_info.actions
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
        cuts: Flags = None,
    ) -> Collected:
        inner, seats = self.inner, None
        if self.opposition:
            opponent, seats = self.opposition(before)
            actor = Versus(actor, opponent, self.roster.sides(), self.agent_leaf)
            # The seats go with the noise, since that is cut into the workers' shards.
            column = np.broadcast_to(seats[:, None].astype(noise.dtype), (*noise.shape[:2], 1))
            noise = np.concatenate([noise, column], axis=2)
        keys = info_keys if inner.on_tensors else ()  # else they come with the credits
        steps = inner.collect(before, actor, noise, keys, accelerator, cuts)
        for numbers in steps.episode_infos[:: seats_of(inner.env_info)]:
            self.stakes = self.stakes.after(self.returns_in(numbers), self._teams)
        if inner.on_tensors:
            return steps if seats is None else self._ours_alone(steps, seats)
        return self._credited(steps, seats, info_keys)

    def returns_in(self, numbers: Numbers) -> dict[int, float]:
        """By the index of each agent, from the numbers of a game's last info."""
        agents = self._agents_by_key
        return {agents[key]: earned for key, earned in numbers.items() if key in agents}

    def begin_run(self) -> None:
        self.inner.begin_run()
        self.stakes = Stakes()

    def state_dict(self) -> State:
        return self.inner.state_dict() | {"stakes": vars(self.stakes)}

    def load_state_dict(self, state: State) -> None:
        self.inner.load_state_dict(state)
        self.stakes = Stakes(**state.get("stakes", {}))

    def _credited(
        self, steps: Collected, seats: np.ndarray | None, info_keys: Sequence[str]
    ) -> Collected:
        """What a resume replays is the game, but the episodes that count are the agents'."""
        buffer, before = steps.buffer, steps.before
        movers = buffer.obs[self.agent_leaf][:-1]
        is_ours = (
            np.ones_like(movers, bool) if seats is None else self.roster.sides()[movers] != seats
        )
        played = Played(buffer, steps.env_info.observations, is_ours, bool(info_keys))
        moves = credit_moves(played, before.backlogs or [{}] * buffer.num_envs)
        after = replace(steps.after, backlogs=moves.backlogs)
        steps = self.inner.collected(buffer, info_keys, before, after, moves.finished, moves.cuts)
        return steps._replace(next_rows=moves.next_rows, late_rows=moves.late_rows)

    def _ours_alone(self, steps: Collected, seats: np.ndarray) -> Collected:
        """Where each agent has a column, the opponent's are not valid."""
        buffer, (_, terminated, truncated, invalid) = steps.buffer, steps.outcomes
        is_theirs = np.resize(self.roster.sides(), len(seats)) == seats
        ended = np.flatnonzero(~is_theirs[np.nonzero((terminated | truncated) & ~invalid)[1]])
        lasts = np.flatnonzero(~is_theirs[steps.last_rows % len(seats)])
        invalid |= is_theirs
        buffer.invalid |= buffer.place(is_theirs)
        return steps._replace(
            last_rows=steps.last_rows[lasts],
            last_obs=[leaf[lasts] for leaf in steps.last_obs],
            finished=Finished._make([each[k] for k in ended] for each in steps.finished),
            episode_infos=[steps.episode_infos[k] for k in ended],
        )
