"""A run's metrics as a TensorBoard event file."""

import importlib.util
import math
import os
import time
from pathlib import Path
from typing import Any

from ppo.errors import missing_package
from ppo.report.metrics import Metrics

PREFIX = "events.out.tfevents."
SUFFIX = ".ppo"
SECTIONS = {"episode_": "episode/", "info_": "info/", "model_": "model/", "seconds": "time/seconds"}


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise missing_package("--tensorboard", "tensorboard")


class TensorBoardLog:
    """Keeps a file up with the metrics.

    A resumed run writes all its rows to a new file, so that steps undone by a kill don't show.
    """

    def __init__(self, folder: Path, metrics: Metrics) -> None:
        self.folder, self.metrics = folder, metrics
        self._path: Path | None = None
        self._rows = 0

    def write(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        path, self._path = self._path, None  # if this write fails, the next must start over
        events: list[dict[str, Any]] = []
        if path is None:
            for old in self.folder.glob(f"{PREFIX}*{SUFFIX}"):
                old.unlink()
            path = self.folder / f"{PREFIX}{time.time():.0f}.{os.getpid()}{SUFFIX}"
            self._rows, events = 0, [{"file_version": "brain.Event:2", "wall_time": time.time()}]
        if rows := self.metrics[self._rows :]:
            began = time.time() - rows[-1]["seconds"]
            events += [_event(row, began) for row in rows]
        with path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(Event(**event).SerializeToString())
        self._path, self._rows = path, len(self.metrics)


def _event(row: dict[str, float], began: float) -> dict[str, object]:
    values = [
        {"tag": _tag(name), "simple_value": value}
        for name, value in row.items()
        if name != "steps" and not math.isnan(value)
    ]
    return {"step": row["steps"], "wall_time": began + row["seconds"], "summary": {"value": values}}


def _tag(name: str) -> str:
    for prefix, section in SECTIONS.items():
        if name.startswith(prefix):
            return section + name.removeprefix(prefix)
    return f"learner/{name}"
