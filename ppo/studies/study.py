"""An Optuna study in a folder, which outlives the process that runs it."""

import contextlib
import math
import sqlite3
import threading
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import TypeVar

import optuna
from optuna.trial import FrozenTrial, Trial, TrialState

from ppo.config.files import record, record_chosen
from ppo.config.literals import for_files
from ppo.config.settings import Config, flag
from ppo.config.stored import over
from ppo.errors import InputError, RunError
from ppo.interfaces import Numbers, Settings
from ppo.runs.folder import RunFolder
from ppo.runs.spec import Request, RunSpec, check_settings, new_run_spec
from ppo.storage.locations import CONFIG, RUNS, STUDY
from ppo.storage.settings_file import read_settings
from ppo.studies.jobs import STAGES, Report, create_folder
from ppo.utils.seeds import derive_seed

T = TypeVar("T")
NAME = "ppo"
DEFAULT_TRIALS, RANDOM_TRIALS, UNPRUNED_TRIALS = 20, 8, 4
FIRST_PRUNED_STAGE = 4
# Settings that a resumed study may be given again, since they don't change what a score means.
FREE = "workers", "step_timeout", "max_restarts", "device", "track"

# What is searched: among a list's values, or between a tuple's on a log scale. Discounts matter by
# their distance from 1.
FOR_PPO: Settings = {
    "rollout_length": [64, 128, 256, 512, 1024],
    "minibatch_size": [64, 128, 256, 512],
    "epochs": [4, 10, 20],
    "entropy_coef": [0.0, 0.001, 0.01, 0.03],
    "lr": (5e-5, 3e-3),
    "1 - gamma": (1e-4, 0.05),
    "1 - gae_lambda": (0.01, 0.2),
}
FOR_A_PLANNER: Settings = {"horizon": [5, 10, 20, 40], "candidates": [32, 64, 128, 256]}
MIN_UPDATES = 8  # or a trial would show nothing


class Study:
    def __init__(self, folder: RunFolder, spec: RunSpec, fixed: set[str]) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.folder, self.spec, self.base = folder, spec, spec.config
        self._lock = threading.Lock()
        engine = {
            "creator": lambda: sqlite3.connect(folder.path / STUDY, 60, check_same_thread=False)
        }
        storage = optuna.storages.RDBStorage("sqlite:///study", engine_kwargs=engine)
        self.close = storage.engine.dispose
        self._study = study = optuna.create_study(
            storage=storage,
            study_name=NAME,
            direction="maximize",
            load_if_exists=True,
            pruner=optuna.pruners.MedianPruner(UNPRUNED_TRIALS, FIRST_PRUNED_STAGE),
        )
        # Seeded by its place, or a resumed study would draw its first trials again.
        seed = derive_seed(self.base.seed, "search", len(study.trials))
        study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
        for trial in study.get_trials(states=[TrialState.RUNNING]):  # cut short by a stop
            study.tell(trial.number, state=TrialState.FAIL)
        self.fixed = set(self.remembered("fixed", lambda: sorted(fixed)))
        self._has_baseline = {} in [trial.user_attrs["settings"] for trial in self._finished()]

    def total_trials(self, wanted: int | None) -> int:
        total = wanted or self._study.user_attrs.get("trials", DEFAULT_TRIALS)
        self._study.set_user_attr("trials", total)
        return int(total)

    def done(self) -> int:
        return len(self._finished())

    def ask(self) -> tuple[Trial, Numbers]:
        """A new trial, and the settings that it changes. The baseline comes first, with none."""
        with self._lock:
            is_baseline, self._has_baseline = not self._has_baseline, True
            trial = self._study.ask()
            return trial, {} if is_baseline else _propose(trial, self.base, self.fixed)

    def is_behind(self, trial: Trial, report: Report) -> bool:
        """The answer to a job's report: whether it is below the median of the earlier trials."""
        if math.isnan(report.recent_return) or report.steps == report.total_steps:
            return False
        trial.report(report.recent_return, STAGES * report.steps // report.total_steps)
        return bool(trial.params and trial.should_prune())

    def tell(self, trial: Trial, settings: Numbers, earned: float | None) -> None:
        """None stands for a pruned trial, and NaN for one that failed."""
        trial.set_user_attr("settings", settings)
        if earned is None or math.isnan(earned):
            self._study.tell(trial, state=TrialState.FAIL if earned else TrialState.PRUNED)
        else:
            self._study.tell(trial, earned)

    def winner(self) -> Numbers:
        if not self._study.get_trials(states=[TrialState.COMPLETE]):
            raise RunError("no trial ran to its end.")
        return dict(self._study.best_trial.user_attrs["settings"])

    def remembered(self, key: str, compute: Callable[[], T]) -> T:
        if key not in self._study.user_attrs:
            value = compute()
            with self._lock:
                self._study.set_user_attr(key, value)
        return self._study.user_attrs[key]

    def _finished(self) -> list[FrozenTrial]:
        trials = self._study.get_trials(deepcopy=False)
        return [t for t in trials if t.state.is_finished() and "settings" in t.user_attrs]


def _searched(base: Config, fixed: Container[str]) -> Settings:
    space = FOR_A_PLANNER if base.planner else FOR_PPO
    return {label: x for label, x in space.items() if label.removeprefix("1 - ") not in fixed}


def _propose(trial: Trial, base: Config, fixed: set[str]) -> Numbers:
    values: Settings = {}
    for label, options in _searched(base, fixed).items():
        name = label.removeprefix("1 - ")
        if isinstance(options, list):
            values[name] = trial.suggest_categorical(name, options)
        else:
            value = float(f"{trial.suggest_float(label, *options, log=True):.2g}")
            values[name] = value if name == label else round(1 - value, 6)
    if "rollout_length" in values:
        longest = max(1, base.steps // (MIN_UPDATES * base.num_envs))
        values["rollout_length"] = min(values["rollout_length"], longest)
    return values


def open_study(request: Request, stack: contextlib.ExitStack) -> Study:
    # Outside the folder's own clean-up, which takes our errors for a study that never began.
    outermost = stack.enter_context(contextlib.ExitStack())
    if request.resume:
        place = (request.out or _newest_study()) if request.resume is True else request.resume
        folder = RunFolder.reopen(place, request.out)
        stack.callback(folder.close)
        base = _resumed_base(folder, request.given)
    else:
        base = _new_base(request)
        folder = create_folder(request, base, stack)
    try:
        if request.resume:
            _check_whole(folder.path / STUDY)
        study = Study(folder, base, set(request.given))
    except Exception as error:  # damaged rows fail in any way as Optuna parses them
        raise InputError(f"can't open {_trouble(folder, error)}") from None
    stack.callback(study.close)
    outermost.enter_context(_naming_trouble(folder))
    return study


def _check_whole(path: Path) -> None:
    """Optuna would meet a damaged page hours later, and take an emptied file for a new study."""
    with contextlib.closing(sqlite3.connect(path)) as database:
        (verdict,) = database.execute("PRAGMA integrity_check").fetchone()
        if verdict != "ok" or not database.execute("SELECT * FROM studies").fetchone():
            raise sqlite3.DatabaseError("it is damaged")


@contextlib.contextmanager
def _naming_trouble(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(_first_cause(error), sqlite3.Error):
            raise
        raise RunError(f"can't use {_trouble(folder, error)}") from None


def _trouble(folder: RunFolder, error: BaseException) -> str:
    return (
        f"{folder.name / STUDY}: {_first_cause(error)!s:.200}. If the disk has room and the file "
        "may be written, put back a copy of it or start a new study."
    )


def _first_cause(error: BaseException) -> BaseException:
    """Optuna and SQLAlchemy each wrap SQLite's plain message."""
    return _first_cause(error.__cause__) if error.__cause__ else error


def _new_base(request: Request) -> RunSpec:
    spec = new_run_spec(request.given, request.use_preset)
    base = spec.config
    if not base.eval_episodes or base.env is base.eval_env is None:
        raise InputError("trials are scored on --eval-episodes, at least 1, in an --env.")
    if not _searched(base, request.given):
        names = ", ".join(label.removeprefix("1 - ") for label in _searched(base, ()))
        raise InputError(f"nothing is left to search: leave out some of {names}.")
    return spec


def _resumed_base(folder: RunFolder, given: Settings) -> RunSpec:
    if not (folder.path / STUDY).is_file():
        raise InputError(f"{folder.name} holds no study.")
    written = read_settings(folder.path / CONFIG)
    base = RunSpec(over(written, given))
    before, after = for_files(record_chosen(written)), for_files(record(base.config))
    for name in given:
        if (was := before.get(name, "left to the spaces")) != after[name] and name not in FREE:
            raise InputError(f"{flag(name)} can't change when a study resumes: it is {was}.")
    check_settings(base.config)
    return base


def _newest_study() -> Path:
    if not (files := list(RUNS.glob(f"*/*/{STUDY}"))):
        raise InputError(f"there is no study under {RUNS}/ to resume.")
    return max(files, key=lambda file: file.stat().st_mtime).parent
