"""A training run: what it has learned and measured so far."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

from ppo.config.settings import Config
from ppo.errors import InputError
from ppo.interfaces import Learner, Numbers, PathLike
from ppo.report.advice import Facts, advise
from ppo.report.metrics import Metrics
from ppo.runs.history import History
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

if TYPE_CHECKING:
    from ppo.algorithm.rollout import Rollout
    from ppo.report.chart import Chart

RESERVED = re.compile(
    "steps|seconds|episode_(return|length)|(policy|value)_loss|entropy|kl|clip_fraction|grad_norm"
    "|explained_variance|lr"
)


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
        self.workers: int = envs.stepper.workers
        self.metrics = Metrics()
        self.steps, self.seconds = 0, 0.0
        self.status = "running"
        self.stop_reason = "by the callback"
        self.eval_return: float | None = None
        # What is logged before an update waits for its row. None once that row is there.
        self.early_logs: Numbers | None = {}
        self.history = History()
        self.ranks = ranks
        self.steps_per_update = config.rollout_length * envs.num_envs * ranks.size

    @property
    def engine(self) -> str:
        return self.learner.engine

    @property
    def total_steps(self) -> int:
        """The steps at which the run finishes: its setting, rounded up to whole rollouts."""
        size = self.steps_per_update
        return self.steps + size * max(0, math.ceil((self.config.steps - self.steps) / size))

    def stop(self) -> None:
        """From a callback: save, evaluate and return. The run can be resumed."""
        if self.status == "running":
            self.status = "stopped"

    def log(self, name: str, value: SupportsFloat) -> None:
        """From a callback: put a number in the column `name` of the present update's row."""
        if not isinstance(name, str) or not name.strip() or RESERVED.fullmatch(name):
            raise InputError(f"run.log() needs a name that isn't a stock column's, not {name!r}.")
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"run.log({name!r}) takes one number, not {value!r:.60}.") from None
        if self.early_logs is None:
            self.metrics.set_last(name, number)
        else:
            self.early_logs[name] = number

    @property
    def advice(self) -> list[str]:
        """What has plainly gone wrong so far, each with a flag to try."""
        history, env_info = self.history, self.envs.stepper.env_info
        rewards = history.lowest_reward, history.highest_reward
        needs_mask = self.policy.provenance.needs_mask
        return advise(Facts(self.metrics, self.config, env_info, *rewards, needs_mask))

    def plot(self, *others: "Run | PathLike", **options: Any) -> "Chart":
        """`ppo.plot` of this run, and of any others."""
        from ppo.report.plotting import plot

        return plot(self, *others, **options)

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r}, {self.status}, steps={self.steps})"
