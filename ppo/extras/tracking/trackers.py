"""One run in Weights & Biases or MLflow. Each takes its server and account from the environment."""

import math
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ppo.errors import notice
from ppo.interfaces import Numbers, Settings

FINAL_SCORE = "final_return"


class About(NamedTuple):
    """What a tracker shows of a run, beside its numbers."""

    project: str
    name: str
    group: str | None  # its set of seeds, or its study
    settings: Settings


class Tracked(NamedTuple):
    """A run in a tracker."""

    id: str
    steps: int  # of the last row that it is known to have
    is_ours: bool = True  # False if this folder may be a copy of the one that began it


class Tracker(Protocol):
    """It is made before training starts, and may ask the user to log in. Its methods may block."""

    def begin(self) -> Tracked:
        """The run that it was made with, if that can go on, and else a new one."""

    def send(self, rows: list[Numbers]) -> None: ...

    def finish(self, status: str, steps: int, score: float | None, policy: Path | None) -> None: ...


class Wandb:
    def __init__(self, about: About, earlier: Tracked | None) -> None:
        import wandb

        chosen = wandb.setup().settings
        self._run = wandb.init(
            id=earlier.id if earlier else None,
            resume="allow" if earlier else None,
            project=chosen.project or about.project,
            name=chosen.run_name or about.name,
            group=chosen.run_group or about.group,
            reinit="create_new",  # the user's program may have a run of its own open
            settings=wandb.Settings(console="off", quiet=True),  # it would record the live bar
        )
        self._run.config.update(about.settings, allow_val_change=True)
        self._earlier = earlier

    def begin(self) -> Tracked:
        if self._earlier and self._run.settings.mode == "online":
            return Tracked(self._run.id, self._run.step - 1)  # the server knows the next step
        return Tracked(self._run.id, self._earlier.steps if self._earlier else 0)

    def send(self, rows: list[Numbers]) -> None:
        for row in rows:
            self._run.log(_known(row), step=int(row["steps"]), commit=True)

    def finish(self, status: str, steps: int, score: float | None, policy: Path | None) -> None:
        try:
            if score is not None:
                self._run.summary[FINAL_SCORE] = score
            if policy:
                self._run.log_artifact(policy, f"policy-{self._run.id}", "model")
        finally:
            self._run.finish(exit_code=int(status in ("failed", "interrupted")))


class Mlflow:
    """Through a client of its own, which leaves alone any run that the user's program has open."""

    MAX_NAME, MAX_VALUE = 250, 6000

    def __init__(self, about: About, earlier: Tracked | None) -> None:
        import mlflow

        self._mlflow, self._about, self._earlier = mlflow, about, earlier

    def begin(self) -> Tracked:
        self._client = client = self._mlflow.MlflowClient()
        if (run := self._earlier_run()) is None:
            tags = {"set": self._about.group} if self._about.group else {}
            run = client.create_run(self._experiment(), tags=tags, run_name=self._about.name)
            self._earlier = Tracked(run.info.run_id, 0)  # in case what follows is tried again
        self._id, had = run.info.run_id, run.data.params
        client.update_run(self._id, "RUNNING")
        now = {name: str(value)[: self.MAX_VALUE] for name, value in self._about.settings.items()}
        new = [self._mlflow.entities.Param(k, v) for k, v in now.items() if k not in had]
        client.log_batch(self._id, params=new)
        for name in now.keys() & had.keys():
            if now[name] != had[name]:  # a parameter can't be written again
                client.set_tag(self._id, f"changed.{name}", now[name])
        return Tracked(self._id, int(run.data.metrics.get("steps", 0)))

    def send(self, rows: list[Numbers]) -> None:
        metrics = [
            self._mlflow.entities.Metric(self._allowed(name), value, when, int(row["steps"]))
            for row in rows
            for when in [int(1000 * (time.time() - rows[-1]["seconds"] + row["seconds"]))]
            for name, value in _known(row).items()
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, status: str, steps: int, score: float | None, policy: Path | None) -> None:
        try:
            if score is not None:
                self._client.log_metric(self._id, FINAL_SCORE, score, step=steps)
            if policy:
                self._client.log_artifact(self._id, str(policy))
        finally:
            ending = {"failed": "FAILED", "interrupted": "KILLED"}.get(status, "FINISHED")
            self._client.set_terminated(self._id, ending)

    def _earlier_run(self) -> Any:
        """MLflow's record of it, or None if there is none to go on with."""
        if not (earlier := self._earlier):
            return None
        try:
            run = self._client.get_run(earlier.id)
            # A run is named after the folder that began it.
            is_named_so = (
                Path(run.info.run_name or "").resolve() == Path(self._about.name).resolve()
            )
            if run.info.lifecycle_stage == "active" and (earlier.is_ours or is_named_so):
                return run
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        notice(
            f"note: MLflow's run {earlier.id} is gone, or is another folder's. "
            "All rows go into a new one."
        )
        return None

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return chosen
        found = self._client.get_experiment_by_name(name := name or self._about.project)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _allowed(self, name: str) -> str:
        """MLflow takes few signs in a name, and none that could lead out of a folder."""
        return re.sub(r"[^\w ./-]|(?<!\w)[./]|[./](?!\w)", "_", name[: self.MAX_NAME])


def _known(row: Numbers) -> Numbers:
    return {name: value for name, value in row.items() if not math.isnan(value)}


TRACKERS: dict[str, type[Wandb | Mlflow]] = {"wandb": Wandb, "mlflow": Mlflow}
