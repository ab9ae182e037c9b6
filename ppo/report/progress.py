"""Progress as a live bar on a terminal, as one in a notebook, or as plain lines for a log."""

import contextlib
import html
import math
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ppo.runs.run import Run


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not end the run
        print(text, flush=True)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def score(value: float) -> str:
    """A return to about four figures, whatever its scale."""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{seconds:.1f} s"


class Progress:
    """Shows nothing. Subclasses draw, at most once in `interval` seconds."""

    interval = math.inf

    def __init__(self, run: "Run") -> None:
        self.run = run
        self._start = run.steps, run.seconds
        self._shown_at, self._shown_steps = -math.inf, run.steps

    def show(self, final: bool = False) -> None:
        run, now = self.run, time.monotonic()
        if run.steps == self._shown_steps or not (final or now - self._shown_at >= self.interval):
            return
        self._shown_at, self._shown_steps = now, run.steps
        speed = (run.steps - self._start[0]) / (run.seconds - self._start[1])
        text = (
            f"return {score(run.metrics[-1]['episode_return'])}  {speed:,.0f} steps/s  "
            f"{duration((run.total_steps - run.steps) / speed)} left"
        )
        with contextlib.suppress(OSError):
            self.draw(run.steps / run.total_steps, text)

    def draw(self, share: float, text: str) -> None:
        pass

    def close(self) -> None:
        self.show(final=True)


class Lines(Progress):
    interval = 5.0

    def draw(self, share: float, text: str) -> None:
        say(f"{share:4.0%}  step {self.run.steps:,}  {text}")


class Bar(Progress):
    interval = 0.1

    def __init__(self, run: "Run") -> None:
        from rich import progress

        super().__init__(run)
        columns = progress.BarColumn(28), progress.TaskProgressColumn(), "{task.description}"
        self._bar = progress.Progress(*columns, auto_refresh=False)
        self._task = self._bar.add_task("", total=run.total_steps, completed=run.steps)
        self._bar.start()
        self._bar.console.show_cursor()  # a run that is killed couldn't bring it back

    def draw(self, share: float, text: str) -> None:
        self._bar.update(self._task, completed=self.run.steps, description=text, refresh=True)

    def close(self) -> None:
        super().close()
        with contextlib.suppress(OSError):
            self._bar.stop()


class NotebookBar(Progress):
    interval = 0.25

    def __init__(self, run: "Run") -> None:
        super().__init__(run)
        self._handle = sys.modules["IPython"].display.display(
            {"text/plain": ""}, raw=True, display_id=True
        )

    def draw(self, share: float, text: str) -> None:
        text = f"{share:.0%}  {text}"
        bar = f'<progress value="{share:.3f}"></progress> <code>{html.escape(text)}</code>'
        self._handle.update({"text/html": bar, "text/plain": text}, raw=True)


@contextlib.contextmanager
def open_progress(run: "Run", quiet: bool) -> Iterator[Progress]:
    kind = NotebookBar if in_notebook() else Bar if sys.stdout and sys.stdout.isatty() else Lines
    with contextlib.closing(Progress(run) if quiet else kind(run)) as progress:
        yield progress
