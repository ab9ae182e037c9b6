"""What a run does about its scores: it keeps the best policy, and stops at its goal."""

import contextlib
import hashlib
import math
import sys
from pathlib import Path

from ppo.algorithm.rollout import Rollout
from ppo.config.files import record
from ppo.config.settings import Config
from ppo.errors import notice
from ppo.evaluation.scores import Evaluation
from ppo.interfaces import State
from ppo.runs.callbacks import StockCallback
from ppo.runs.run import Episode, History, Run
from ppo.runs.spec import RunSpec
from ppo.storage.checkpoint import describe_policy
from ppo.storage.checkpoint_file import write_checkpoint
from ppo.storage.locations import BEST
from ppo.utils.files import write_atomically
from ppo.utils.importing import split_name

# After a change in one of these, returns can't be compared with earlier ones.
OF_THE_TASK = {"env_kwargs", "wrapper", "max_episode_steps", "reward", "penalty"}
OF_THE_SCORE = {"eval_env", "eval_env_kwargs", "eval_episodes", "eval_games"}


class Stopping(StockCallback):
    """Ends the run at its total, its goal or its pause."""

    def __init__(self, pause_at: int | None) -> None:
        self._pause_at = pause_at

    def on_update(self, run: Run) -> None:
        goal = run.config.stop_at_return
        recent = None if goal is None else run.history.settled_return()
        if run.config.self_play and len(run.metrics):  # whose mean return says nothing
            recent = run.metrics[-1].get("eval_return")
        if run.steps >= run.config.steps:
            run.status = "finished"
        elif goal is not None and recent is not None and recent >= goal:
            run.status = "reached"
        elif self._pause_at is not None and run.steps >= self._pause_at and run.status == "running":
            run.status = "paused"

    on_start = on_update


class Best(StockCallback):
    """Keeps the best policy and those of `keep_every`, and counts towards `patience`.

    With `eval_every` the best is by that score, and else by the recent training return. In a
    zero-sum game either gives way to wins less losses against random play.
    """

    _return: float
    _score: float
    _by_wins: bool | None  # whether the score counts wins, or is a return
    _stale: int  # the evaluations since it last rose

    def __init__(self, run: Run, spec: RunSpec) -> None:
        self._run, self._spec, self._digest = run, spec, digest_of_files(run.config)
        self._folder = run.dir.absolute()
        self.unwritten: dict[str, State] = {}  # by the name of the file
        self._last_of_old_task: Episode | None = None
        self._is_first_after_resuming = bool(spec.resumed)
        self._forget()
        # Gathering them takes longer than copying them, but a user's code may replace them.
        is_stock = not (run.config.callback or run.config.policy or run.config.learner)
        self._tensors = run.policy.state_dict(keep_vars=True) if is_stock else None

    def on_start(self, run: Run) -> None:
        if self._spec.changed & OF_THE_TASK:
            run.history = History()

    def on_rollout(self, run: Run, rollout: Rollout) -> None:
        """A changed object has no file to show it, but its rewards may be unlike all before."""
        if self._is_first_after_resuming:
            self._is_first_after_resuming, history = False, run.history
            lowest, highest = rollout.reward_range()
            is_unlike = highest < history.lowest_reward or lowest > history.highest_reward
            if all(run.ranks.gather(is_unlike and lowest <= highest)) and history.recent:
                self._start_over()

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        is_gain = self._judge(evaluation.merit, by_wins=evaluation.wins is not None)
        self._stale = 0 if is_gain else self._stale + 1
        if run.config.patience and self._stale >= run.config.patience:
            run.stop(f"after {self._stale} evaluations with no gain")

    def on_update(self, run: Run) -> None:
        if run.is_due(run.config.keep_every):
            self._keep(f"step-{run.steps}.safetensors")
        is_measured = is_zero_sum(run) and not run.config.is_scored
        if is_measured and not math.isnan(wins := run.metrics[-1].get("win_rate_random", math.nan)):
            self._judge(wins - run.metrics[-1]["loss_rate_random"], by_wins=True)
        if (run.config.is_scored or is_measured) and self._score > -math.inf:
            self._return = -math.inf
        elif (recent := self._training_merit(run)) is None or recent > self._return:
            self._keep(BEST)
            self._return, self._score = -math.inf if recent is None else recent, -math.inf

    def write(self, folder: Path) -> None:
        for name in list(self.unwritten):
            write_checkpoint(folder / name, self.unwritten[name])
            del self.unwritten[name]

    def state_dict(self) -> State:
        scores: State = {"best_return": self._return, "best_score": self._score}
        scores |= {"task_digest": self._digest, "episodes_of_old_task": self._old_episodes()}
        return scores | {"best_by_wins": self._by_wins, "stale_evaluations": self._stale}

    def load_state_dict(self, state: State) -> None:
        run = self._run
        self._return, self._score = state["best_return"], state["best_score"]
        self._by_wins, self._stale = state["best_by_wins"], state["stale_evaluations"]
        if old := state.get("episodes_of_old_task"):
            self._last_of_old_task = next(iter(run.history.recent[old - 1 :]), None)
        scoring = OF_THE_SCORE if run.config.is_scored else {"eval_every"}
        if run.ranks.share(is_new_task(self._spec, state)) or self._spec.changed & scoring:
            self._start_over()

    def _judge(self, score: float, by_wins: bool) -> bool:
        """Whether it is a gain. Wins and returns can't be compared."""
        is_gain = score > self._score or self._by_wins not in (None, by_wins)
        # Once every game is won, the later policy is likely the stronger.
        if is_gain or (by_wins and score == self._score):
            self._keep(BEST)
            self._score, self._by_wins = score, by_wins
        return is_gain

    def _keep(self, name: str) -> None:
        if not self._run.ranks.rank:
            self.unwritten[name] = describe_policy(self._run.policy, self._tensors)

    def _forget(self) -> None:
        self._return = self._score = -math.inf
        self._by_wins, self._stale = None, 0

    def _start_over(self) -> None:
        self._forget()
        run, name = self._run, f"best-until-{self._run.steps}.safetensors"
        self._last_of_old_task = run.history.recent[-1] if run.history.recent else None
        if not run.ranks.rank and (self._folder / BEST).is_file():
            if not (self._folder / name).exists():
                write_atomically(self._folder / name, (self._folder / BEST).read_bytes())
            notice(f"note: earlier scores don't compare with new ones. The best so far is {name}.")

    def _old_episodes(self) -> int:
        """How many of the recent ones are from before the task changed."""
        recent = enumerate(self._run.history.recent, 1) if self._last_of_old_task else ()
        return next((k for k, episode in recent if episode is self._last_of_old_task), 0)

    def _training_merit(self, run: Run) -> float | None:
        """None while the recent episodes say nothing."""
        recent = run.history.settled_return()
        if recent is None or self._old_episodes() or is_zero_sum(run):
            return None
        # ManiSkill ends an episode on success, which then earns less than a slow failure.
        if run.envs.stepper.on_tensors:
            return run.history.info_means().get("info_success", recent)
        return recent


def is_zero_sum(run: Run) -> bool:
    """Whether it trains on a game whose mean return has said nothing so far."""
    stakes = getattr(run.envs.stepper, "stakes", None)
    return bool(stakes and stakes.is_zero_sum)


def is_new_task(spec: RunSpec, saved: State) -> bool:
    """As far as its settings and files show. Rewards that overlap the old ones would not."""
    was_edited = saved["task_digest"] not in (None, digest_of_files(spec.config))
    return was_edited or bool(spec.changed & OF_THE_TASK)


def digest_of_files(config: Config) -> str:
    """Of those that the settings name for the task, since an edit there may change the rewards."""
    digest, settings = hashlib.sha256(), record(config)
    for name in (settings["env"], settings["eval_env"], settings["reward"], *settings["wrapper"]):
        place = split_name(name or "")[0]
        module = sys.modules.get(place)
        if file := place if place.endswith(".py") else getattr(module, "__file__", None):
            with contextlib.suppress(OSError):
                digest.update(Path(file).read_bytes())
    return digest.hexdigest()
