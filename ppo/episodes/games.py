"""A recorded game, in which agents take turns, as a trajectory for each agent."""

from dataclasses import dataclass, field

import numpy as np

from ppo.episodes.trajectory import Trajectory
from ppo.interfaces import Info, Observation
from ppo.utils import nested
from ppo.vector.agents.game import CREDITS, Credit, Exit
from ppo.vector.env_info import AGENT


def by_agent(game: Trajectory) -> list[Trajectory]:
    """A move counts once it has its outcome. An agent that comes back begins another episode."""
    lives: list[Life] = []
    latest: dict[int, Life] = {}
    for t, (agent, info) in enumerate(zip(game.obs[AGENT].tolist(), game.infos, strict=False)):
        if agent not in latest or latest[agent].exit:
            latest[agent] = Life()
            lives.append(latest[agent])
        latest[agent].moves.append(t)
        for credit in info[CREDITS]:
            latest[credit.agent].take(credit, nested.rows(game.obs, t + 1))
    return [life.trajectory(game) for life in lives if life.rewards]


@dataclass
class Life:
    """One agent's episode in a game."""

    moves: list[int] = field(default_factory=list)  # the game's steps
    rewards: list[float] = field(default_factory=list)
    infos: list[Info] = field(default_factory=list)
    last_obs: Observation = None
    exit: Exit | None = None

    def take(self, credit: Credit, following: Observation) -> None:
        if credit.is_late:
            self.rewards[-1] += credit.reward
            return
        self.rewards.append(credit.reward)
        self.infos.append(credit.info)
        self.exit, self.last_obs = credit.exit, credit.exit.obs if credit.exit else following

    def trajectory(self, game: Trajectory) -> Trajectory:
        seen, acts = nested.rows((game.obs, game.acts), self.moves[: len(self.rewards)])
        obs = nested.map_leaves(
            lambda x, last: np.concatenate([x, np.asarray(last, x.dtype)[None]]),
            seen,
            self.last_obs,
        )
        terminal = bool(self.exit and self.exit.terminated)
        return Trajectory(obs, acts, self.rewards, self.infos, terminal, seed=game.seed)
