"""A training run: what it has learned and measured so far."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

from ppo.config.files import record, shown
from ppo.config.settings import Config
from ppo.errors import InputError, notice_once, transcript
from ppo.interfaces import Learner, Numbers, PathLike, Settings, State
from ppo.nn.provenance import provenance_of
from ppo.report.metrics import Metrics, margin_of, mean, mean_by_key, rate_margin
from ppo.report.timing import COLUMNS, Clock
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

if TYPE_CHECKING:
    from ppo.algorithm.rollout import Rollout
    from ppo.report.chart import Chart

RESERVED = re.compile(
    "steps|seconds|episode_(return|length)|(policy|value)_loss|entropy|kl|clip_fraction|grad_norm"
    f"|explained_variance|lr|{'|'.join(COLUMNS.values())}"
)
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

    def margins(self) -> Numbers:
        """Of the 95% intervals of the means that a progress line shows."""
        margins = {
            "episode_return": margin_of([episode.earned for episode in self.recent]),
            "episode_length": margin_of([episode.length for episode in self.recent]),
        }
        for key in self._keys.keys() & {"success", "is_success"}:
            values = [episode.numbers[key] for episode in self.recent if key in episode.numbers]
            is_rate = values and {*values} <= {0, 1}
            margin = rate_margin(mean(values), len(values)) if is_rate else margin_of(values)
            margins[f"info_{key}"] = margin
        return margins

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
        self._keys = dict.fromkeys(state["info_keys"])
        self.recent = [Episode(a, b, self._wanted(numbers)) for a, b, numbers in state["recent"]]
        self.lowest_reward, self.highest_reward = state["reward_range"]

    def _wanted(self, numbers: Numbers) -> Numbers:
        if self._keys.keys() >= numbers.keys():
            return numbers
        new = [key for key in numbers if key not in self._keys]
        room = MAX_INFO_KEYS - len(self._keys)
        self._keys |= dict.fromkeys(new[:room])
        if len(new) > room:
            notice_once(f"note: only the first {MAX_INFO_KEYS} keys of the infos get a column.")
        return {key: numbers[key] for key in self._keys if key in numbers}


class Run:
    """What `train` returns, and hands to callbacks.

    `status` is "running", "finished", "paused", "reached" (`stop_at_return`), "stopped" (by a
    callback or by `patience`), "interrupted" or "failed". `metrics` holds the rows of metrics.csv.
    """

    def __init__(
        self,
        config: Config,
        folder: Path,
        envs: parallelEnv,
        learner: "Learner[Rollout]",
        ranks: ProcessGroup,
    ) -> None:
        self.config, self.dir, self.envs, self.learner = config, folder, envs, learner
        self.policy = learner.policy
        self.metrics = Metrics()
        self.steps, self.seconds = 0, 0.0
        self.clock = Clock(transcript().began)
        self.saved_steps = 0  # at which its folder would resume it
        self.status = "running"
        self.stop_reason = "by a callback"  # of another rank, unless `stop` says
        self.eval_return: float | None = None
        self.eval_returns: list[float] = []  # of the episodes behind it
        self.margins: Numbers = {}  # of the 95% intervals of the latest scores, by their columns
        # What is logged before an update waits for its row. None once that row is there.
        self._early_logs: Numbers | None = {}
        self.history = History()
        self.advice: list[str] = []  # why it doesn't learn, as far as `Diagnosis` has found
        self.ranks = ranks
        self.steps_per_update = config.rollout_length * envs.num_envs * ranks.size

    @property
    def engine(self) -> str:
        return self.learner.engine

    @property
    def workers(self) -> int:
        """As they are now: environments that turn out to wait get more."""
        return self.envs.stepper.workers

    @property
    def parameters(self) -> int:
        """How many the policy has, frozen ones included."""
        return sum(weights.numel() for weights in getattr(self.policy, "parameters", list)())

    @property
    def total_steps(self) -> int:
        """The steps at which the run finishes: its setting, rounded up to whole rollouts."""
        size = self.steps_per_update
        return self.steps + size * max(0, math.ceil((self.config.steps - self.steps) / size))

    def is_due(self, every: int | None) -> bool:
        """Whether the latest update has reached or passed a multiple of `every` steps."""
        return bool(every and self.steps // every > (self.steps - self.steps_per_update) // every)

    def begin_row(self) -> None:
        self._early_logs = self._early_logs or {}

    def add_row(self, each_rank: list[RolloutStats], metrics: Numbers, seconds: float) -> None:
        self.steps, self.seconds = self.steps + self.steps_per_update, self.seconds + seconds
        self.history.add(each_rank)
        row = {"steps": self.steps, "seconds": round(self.seconds, 4)} | self.history.means()
        self.metrics.append(row | metrics | (self._early_logs or {}) | self.history.info_means())
        self._early_logs = None
        provenance = provenance_of(self.policy)  # what evaluating it needs of the environments
        provenance.wrappers = self.envs.tracker.wrappers
        provenance.copies_per_process = self.envs.num_envs // max(self.workers, 1)

    def end_rows(self) -> None:
        """What is logged from now on goes into the last."""
        self._early_logs = None if len(self.metrics) else {}

    def shown_return(self) -> float:
        """The recent return. In self-play, where that says nothing, the latest score."""
        if not self.config.self_play:
            return self.metrics[-1]["episode_return"]
        scores = self.metrics["eval_return"] if "eval_return" in self.metrics.columns else []
        return next((score for score in reversed(scores) if not math.isnan(score)), math.nan)

    def shown_margins(self) -> Numbers:
        """By their columns, and as "return" that of `shown_return`."""
        margins = self.history.margins() | self.margins
        shown = "eval_return" if self.config.self_play else "episode_return"
        return margins | {"return": margins.get(shown, math.nan)}

    def shown_settings(self) -> Settings:
        """What ran, as config.toml and a tracker have it."""
        return shown(record(self.config), self.envs.stepper.env_info.actions)

    def stop(self, reason: str = "by the callback") -> None:
        """From a callback: save, evaluate and return. The run can be resumed."""
        if self.status == "running":
            self.status, self.stop_reason = "stopped", reason

    def log(self, name: str, value: SupportsFloat) -> None:
        """From a callback: put a number in the column `name` of the present update's row."""
        if not isinstance(name, str) or not name.strip() or RESERVED.fullmatch(name):
            raise InputError(f"run.log() needs a name that isn't a stock column's, not {name!r}.")
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"run.log({name!r}) takes one number, not {value!r:.60}.") from None
        if self._early_logs is None:
            self.metrics.set_last(name, number)
        else:
            self._early_logs[name] = number

    def plot(self, *others: "Run | PathLike", **options: Any) -> "Chart":
        """`ppo.plot` of this run, and of any others."""
        from ppo.report.plotting import plot

        return plot(self, *others, **options)

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r}, {self.status}, steps={self.steps})"
