"""An Optuna study in a folder, which outlives the process that runs it."""

import contextlib
import math
import sqlite3
import threading
from collections.abc import Callable
from typing import Any

from ppo.config.files import read_settings, record, write_settings
from ppo.config.settings import Config, flag
from ppo.errors import InputError, RunError, missing_package
from ppo.runs.folder import RunFolder
from ppo.runs.opening import Request, writing_in
from ppo.runs.spec import new_run_spec
from ppo.storage.locations import CONFIG, RUNS, STUDY
from ppo.studies.jobs import STAGES
from ppo.studies.search import SEARCHED
from ppo.utils.seeds import derive_seed

NAME = "ppo"
RANDOM_TRIALS, UNPRUNED_TRIALS = 8, 4
FIRST_PRUNED_STAGE = 4
# Settings that a resumed study may be given again, since they don't change what a score means.
FREE = "workers", "step_timeout", "max_restarts", "device"


class Study:
    def __init__(self, folder: RunFolder, base: Config, fixed: set[str]) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.folder, self.base = folder, base
        self._states, self._lock = optuna.trial.TrialState, threading.Lock()
        engine = {
            "creator": lambda: sqlite3.connect(folder.path / STUDY, 60, check_same_thread=False)
        }
        try:
            storage = optuna.storages.RDBStorage("sqlite:///study", engine_kwargs=engine)
        except Exception as error:
            raise InputError(f"can't open {folder.name / STUDY}: {error!s:.200}") from None
        self.close = storage.engine.dispose
        self._study = study = optuna.create_study(
            storage=storage,
            study_name=NAME,
            direction="maximize",
            load_if_exists=True,
            pruner=optuna.pruners.MedianPruner(UNPRUNED_TRIALS, FIRST_PRUNED_STAGE),
        )
        # Seeded by its place, or a resumed study would draw its first trials again.
        seed = derive_seed(base.seed, "search", len(study.trials))
        study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
        for trial in study.get_trials(states=[self._states.RUNNING]):  # cut short by a stop
            study.tell(trial.number, state=self._states.FAIL)
        self.fixed = set(self.remembered("fixed", lambda: sorted(fixed)))
        self._has_baseline = {} in [trial.user_attrs["settings"] for trial in self._finished()]

    def total_trials(self, wanted: int | None, default: int) -> int:
        total = wanted or self._study.user_attrs.get("trials", default)
        self._study.set_user_attr("trials", total)
        return int(total)

    def done(self) -> int:
        return len(self._finished())

    def ask(self) -> tuple[Any, bool]:
        """A new trial, and whether it is to try the untuned settings."""
        is_baseline, self._has_baseline = not self._has_baseline, True
        return self._study.ask(), is_baseline

    def pruner(self, trial: Any) -> Callable[[Any], bool]:
        """Answers a job's reports: whether it is behind the median of the earlier trials."""

        def is_behind(report: tuple[int, int, float]) -> bool:
            steps, total, recent = report
            if math.isnan(recent) or steps == total:
                return False
            trial.report(recent, STAGES * steps // total)
            return bool(trial.params and trial.should_prune())

        return is_behind

    def tell(self, trial: Any, settings: dict[str, Any], earned: float | None) -> None:
        """None stands for a pruned trial, and NaN for one that failed."""
        trial.set_user_attr("settings", settings)
        if earned is None or math.isnan(earned):
            self._study.tell(trial, state=self._states.FAIL if earned else self._states.PRUNED)
        else:
            self._study.tell(trial, earned)

    def winner(self) -> dict[str, Any]:
        if not self._study.get_trials(states=[self._states.COMPLETE]):
            raise RunError("no trial ran to its end.")
        return dict(self._study.best_trial.user_attrs["settings"])

    def remembered(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self._study.user_attrs:
            value = compute()
            with self._lock:
                self._study.set_user_attr(key, value)
        return self._study.user_attrs[key]

    def _finished(self) -> list[Any]:
        trials = self._study.get_trials(deepcopy=False)
        return [t for t in trials if t.state.is_finished() and "settings" in t.user_attrs]


def open_study(request: Request, stack: contextlib.ExitStack) -> Study:
    try:
        import optuna  # noqa: F401
    except ImportError:
        raise missing_package("tuning", "optuna") from None
    folder, base = _reopen(request, stack) if request.resume else _create(request, stack)
    study = Study(folder, base, set(request.given))
    stack.callback(study.close)
    return study


def _create(request: Request, stack: contextlib.ExitStack) -> tuple[RunFolder, Config]:
    base = new_run_spec(request.given, request.use_preset).config
    if base.method == "plan" or base.env is None:
        raise InputError("tuning searches PPO's settings, and scores them in the environment.")
    if not base.eval_episodes:
        raise InputError("trials are scored on --eval-episodes, which must be at least 1.")
    if set(request.given) >= SEARCHED:
        raise InputError(
            f"nothing is left to search: leave out some of {', '.join(sorted(SEARCHED))}."
        )
    folder = RunFolder.create(request.out, base.env)
    stack.callback(folder.close)
    with writing_in(folder.name):
        write_settings(folder.path / CONFIG, record(base))
    return folder, base


def _reopen(request: Request, stack: contextlib.ExitStack) -> tuple[RunFolder, Config]:
    place = (request.out or _newest_study()) if request.resume is True else request.resume
    folder = RunFolder.reopen(place, request.out)
    stack.callback(folder.close)
    if not (folder.path / STUDY).is_file():
        raise InputError(f"{folder.name} holds no study.")
    written = read_settings(folder.path / CONFIG)
    base = Config(**written | request.given)
    before, after = record(Config(**written)), record(base)
    for name in request.given:
        if before[name] != after[name] and name not in FREE:
            raise InputError(
                f"{flag(name)} can't change when a study resumes: it is {before[name]}."
            )
    return folder, base


def _newest_study() -> Any:
    if not (files := list(RUNS.glob(f"*/*/{STUDY}"))):
        raise InputError(f"there is no study under {RUNS}/ to resume.")
    return max(files, key=lambda file: file.stat().st_mtime).parent
