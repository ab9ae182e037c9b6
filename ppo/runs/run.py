"""A training run: what it has learned and measured so far."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ppo.config.settings import Config
from ppo.report.advice import advise
from ppo.report.metrics import Metrics, mean, mean_by_key
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

if TYPE_CHECKING:
    from ppo.algorithm.ppo import PPO
    from ppo.algorithm.rollout import Rollout

# The fewest episodes behind the recent mean return. A rollout in which more end counts them all.
RECENT_EPISODES = 20
MAX_INFO_METRICS = 64


class RolloutStats(NamedTuple):
    """What the metrics need of a rollout."""

    episodes: list[Any]
    lowest_reward: float
    highest_reward: float

    @classmethod
    def of(cls, rollout: "Rollout") -> "RolloutStats":
        ended = rollout.episode_returns, rollout.episode_lengths, rollout.episode_infos
        rewards = rollout.rewards[rollout.valid]
        lowest, highest = rewards.min(initial=math.inf), rewards.max(initial=-math.inf)
        return cls(list(zip(*ended, strict=True)), float(lowest), float(highest))


class Run:
    """What `train` returns, and hands to a callback after each update.

    `status` is "running", "finished", "paused", "reached" (`stop_at_return`), "stopped" (by the
    callback) or "interrupted". `metrics` holds the rows of metrics.csv.
    """

    def __init__(
        self, config: Config, folder: Path, envs: parallelEnv, learner: "PPO", ranks: ProcessGroup
    ) -> None:
        self.config, self.dir, self.envs, self.learner = config, folder, envs, learner
        self.policy = learner.policy
        self.engine: str = learner.engine
        self.workers: int = envs.stepper.workers
        self.metrics = Metrics()
        self.steps, self.seconds = 0, 0.0
        self.status = "running"
        self.eval_return: float | None = None
        self._recent: list[Any] = []  # (return, length, numbers in the last info) of episodes
        self._reward_range = [math.inf, -math.inf]
        self.ranks = ranks
        self.steps_per_update = config.rollout_length * envs.num_envs * ranks.size

    @property
    def total_steps(self) -> int:
        """The steps at which the run finishes: its setting, rounded up to whole rollouts."""
        size = self.steps_per_update
        return self.steps + size * max(0, math.ceil((self.config.steps - self.steps) / size))

    def stop(self) -> None:
        """From a callback: save, evaluate and return. The run can be resumed."""
        if self.status == "running":
            self.status = "stopped"

    @property
    def advice(self) -> list[str]:
        """What has plainly gone wrong so far, each with a flag to try."""
        return advise(self)

    def plot(self, *others: Any, **options: Any) -> Any:
        """`ppo.plot` of this run, and of any others."""
        from ppo.report.plotting import plot

        return plot(self, *others, **options)

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r}, {self.status}, steps={self.steps})"

    def _record(
        self, tallies: list[RolloutStats], metrics: dict[str, float], seconds: float
    ) -> None:
        """Count an update, given each rank's tally."""
        self.steps += self.steps_per_update
        self.seconds += seconds
        ended = [episode for tally in tallies for episode in tally.episodes]
        self._reward_range = [
            min(self._reward_range[0], *(tally.lowest_reward for tally in tallies)),
            max(self._reward_range[1], *(tally.highest_reward for tally in tallies)),
        ]
        self._recent = recent = (self._recent + ended)[-max(RECENT_EPISODES, len(ended)) :]
        row = {
            "steps": self.steps,
            "seconds": round(self.seconds, 4),
            "episode_return": mean([episode[0] for episode in recent]),
            "episode_length": mean([episode[1] for episode in recent]),
        }
        row |= metrics
        # The prefix also keeps a spreadsheet from reading a key as a formula.
        means = {f"info_{k}": v for k, v in mean_by_key([e[2] for e in recent]).items()}
        self.metrics.append(row | means, most_columns=len(row) + MAX_INFO_METRICS)

    def _settled_return(self) -> float | None:
        """The recent mean return, once it has enough episodes: the first to end are the short."""
        returns = [episode[0] for episode in self._recent]
        return mean(returns) if len(returns) >= RECENT_EPISODES else None
