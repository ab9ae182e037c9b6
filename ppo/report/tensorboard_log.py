"""A run's metrics as a TensorBoard event file."""

import io
import math
import os
import time
from pathlib import Path
from typing import Any

from ppo.interfaces import Numbers
from ppo.report.metrics import GrowingFile, Metrics

PREFIX = "events.out.tfevents."
SUFFIX = ".ppo"
SECTIONS = "episode", "eval", "info", "loss", "model"


class TensorBoardLog:
    """Keeps a file up with the metrics.

    A resumed run writes all its rows to a new file, so that steps undone by a kill don't show.
    """

    def __init__(self, folder: Path, metrics: Metrics) -> None:
        self.folder, self.metrics = folder, metrics
        self._file: GrowingFile | None = None
        self._rows = 0
        self._last_row: Numbers = {}

    def write(self, sync: bool = False) -> None:
        if self._file and self._file.is_as_left():
            self._file.append(_records(self._news()), sync)
        else:
            for old in self.folder.glob(f"{PREFIX}*{SUFFIX}"):
                old.unlink(missing_ok=True)
            name = f"{PREFIX}{time.time():.0f}.{os.getpid()}{SUFFIX}"
            self._file, self._rows, self._last_row = GrowingFile(self.folder / name), 0, {}
            opening = {"file_version": "brain.Event:2", "wall_time": time.time()}
            self._file.replace(_records([opening, *self._news()]))
        self._rows = len(self.metrics)
        self._last_row = self.metrics[-1] if self._rows else {}

    def _news(self) -> list[dict[str, Any]]:
        """The rows not yet written, after any cells that were set since in the last that was."""
        rows = self.metrics[max(0, self._rows - 1) :]
        events = []
        for k, row in enumerate(rows):
            written = {} if k else self._last_row
            values = [
                {"tag": _tag(name), "simple_value": value}
                for name, value in row.items()
                if name != "steps" and not math.isnan(value) and value != written.get(name)
            ]
            when = time.time() - rows[-1].get("seconds", 0) + row.get("seconds", 0)
            events.append({"step": row["steps"], "wall_time": when, "summary": {"value": values}})
        return [event for event in events if event["summary"]["value"]]


def _records(events: list[dict[str, Any]]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer = RecordWriter(stream := io.BytesIO())
    for event in events:
        writer.write(Event(**event).SerializeToString())
    return stream.getvalue()


def _tag(name: str) -> str:
    section, _, rest = name.partition("_")
    if section in SECTIONS and rest:
        return f"{section}/{rest}"
    return f"time/{name}" if section == "seconds" else f"learner/{name}"
