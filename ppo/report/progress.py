"""Progress as a live bar on a terminal, as one in a notebook, or as plain lines for a log."""

import contextlib
import html
import math
import sys
import time
from collections.abc import Iterator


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
    """Follows a job from `done` to `total` units. This one shows nothing; subclasses draw."""

    interval = math.inf  # the least seconds between two drawings

    def __init__(self, done: int, total: int, unit: str) -> None:
        self.first, self.total, self.unit = done, total, unit
        self._began, self._done = time.monotonic(), done
        self._drawn_at = -math.inf
        self._undrawn: tuple[int, float, int, float] | None = None

    def show(self, done: int, recent_return: float, steps: int) -> None:
        """`steps` counts the environment steps since this display opened."""
        if done == self._done:
            return
        now, self._done = time.monotonic(), done
        self._undrawn = done, recent_return, steps, max(now - self._began, 1e-6)
        if now - self._drawn_at >= self.interval:
            self._drawn_at = now
            self._flush()

    def draw(self, done: int, text: str) -> None:
        pass

    def close(self) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._undrawn:
            (done, recent_return, steps, seconds), self._undrawn = self._undrawn, None
            left = duration(seconds * (self.total - done) / (done - self.first))
            text = f"return {score(recent_return)}  {steps / seconds:,.0f} steps/s  {left} left"
            with contextlib.suppress(OSError):
                self.draw(done, text)


class Lines(Progress):
    interval = 5.0

    def draw(self, done: int, text: str) -> None:
        say(f"{done / self.total:4.0%}  {self.unit} {done:,}  {text}")


class Bar(Progress):
    interval = 0.1

    def __init__(self, done: int, total: int, unit: str) -> None:
        from rich import progress

        super().__init__(done, total, unit)
        columns = progress.BarColumn(28), progress.TaskProgressColumn(), "{task.description}"
        self._bar = progress.Progress(*columns, auto_refresh=False)
        self._task = self._bar.add_task("", total=total, completed=done)
        self._bar.start()
        self._bar.console.show_cursor()  # a run that is killed couldn't bring it back

    def draw(self, done: int, text: str) -> None:
        self._bar.update(self._task, completed=done, description=text, refresh=True)

    def close(self) -> None:
        super().close()
        with contextlib.suppress(OSError):
            self._bar.stop()


class NotebookBar(Progress):
    interval = 0.25

    def __init__(self, done: int, total: int, unit: str) -> None:
        super().__init__(done, total, unit)
        display = sys.modules["IPython"].display.display
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def draw(self, done: int, text: str) -> None:
        text = f"{done / self.total:.0%}  {text}"
        bar = f'<progress value="{done}" max="{self.total}"></progress> {html.escape(text)}'
        self._handle.update({"text/html": bar, "text/plain": text}, raw=True)


@contextlib.contextmanager
def open_progress(done: int, total: int, unit: str, quiet: bool) -> Iterator[Progress]:
    kind = NotebookBar if in_notebook() else Bar if sys.stdout and sys.stdout.isatty() else Lines
    with contextlib.closing((Progress if quiet else kind)(done, total, unit)) as progress:
        yield progress
