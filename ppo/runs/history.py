"""The recent episodes of a run, from which its metrics come."""

import math
from typing import TYPE_CHECKING, NamedTuple

from ppo.errors import notice_once
from ppo.interfaces import Numbers, State
from ppo.report.metrics import mean, mean_by_key

if TYPE_CHECKING:
    from ppo.algorithm.rollout import Rollout

# The fewest episodes behind the recent mean return. A rollout in which more end counts them all.
RECENT_EPISODES = 20
MAX_INFO_KEYS = 64


class Episode(NamedTuple):
    earned: float
    length: int
    numbers: Numbers  # in its last info


class RolloutStats(NamedTuple):
    """What the metrics need of a rollout."""

    episodes: list[Episode]
    lowest_reward: float
    highest_reward: float

    @classmethod
    def of(cls, rollout: "Rollout") -> "RolloutStats":
        ended = rollout.episode_returns, rollout.episode_lengths, rollout.episode_infos
        return cls(list(map(Episode, *ended)), *rollout.reward_range())


class History:
    def __init__(self) -> None:
        self.recent: list[Episode] = []
        self._keys: dict[str, None] = {}  # of the infos, in the order in which they first came
        self.lowest_reward, self.highest_reward = math.inf, -math.inf

    def add(self, each_rank: list[RolloutStats]) -> None:
        ended = [episode for stats in each_rank for episode in stats.episodes]
        ended = [e._replace(numbers=self._wanted(e.numbers)) if e.numbers else e for e in ended]
        self.recent = (self.recent + ended)[-max(RECENT_EPISODES, len(ended)) :]
        self.lowest_reward = min(self.lowest_reward, *(s.lowest_reward for s in each_rank))
        self.highest_reward = max(self.highest_reward, *(s.highest_reward for s in each_rank))

    def means(self) -> Numbers:
        return {
            "episode_return": mean([episode.earned for episode in self.recent]),
            "episode_length": mean([episode.length for episode in self.recent]),
        }

    def info_means(self) -> Numbers:
        # The prefix also keeps a spreadsheet from reading a key as a formula.
        means = mean_by_key([episode.numbers for episode in self.recent])
        return {f"info_{key}": value for key, value in means.items()}

    def settled_return(self) -> float | None:
        """The recent mean return, once it has enough episodes: the first to end are the short."""
        return self.means()["episode_return"] if len(self.recent) >= RECENT_EPISODES else None

    def state_dict(self) -> State:
        rewards = [self.lowest_reward, self.highest_reward]
        return {
            "recent": list(map(tuple, self.recent)),
            "reward_range": rewards,
            "info_keys": list(self._keys),
        }

    def load_state_dict(self, state: State) -> None:
        self._keys = dict.fromkeys(state.get("info_keys", ()))
        self.recent = [Episode(a, b, self._wanted(numbers)) for a, b, numbers in state["recent"]]
        self.lowest_reward, self.highest_reward = state.get("reward_range", [-math.inf, math.inf])

    def _wanted(self, numbers: Numbers) -> Numbers:
        if self._keys.keys() >= numbers.keys():
            return numbers
        new = [key for key in numbers if key not in self._keys]
        room = MAX_INFO_KEYS - len(self._keys)
        self._keys |= dict.fromkeys(new[:room])
        if len(new) > room:
            notice_once(f"note: only the first {MAX_INFO_KEYS} keys of the infos get a column.")
        return {key: numbers[key] for key in self._keys if key in numbers}
