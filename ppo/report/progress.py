"""Progress as a live bar on a terminal, as one in a notebook, or as plain lines for a log."""

import contextlib
import html
import math
import sys
import time
from collections.abc import Callable, Iterator

Draw = Callable[[int, str], None]  # the units done, and the text beside them


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not end the run
        print(text, flush=True)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def score(value: float) -> str:
    """A return to about four digits, whatever its scale."""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{seconds:.1f} s"


class Progress:
    """Follows a job from `done` to `total` units, and draws at most once in `interval` seconds."""

    def __init__(self, done: int, total: int, draw: Draw | None, interval: float) -> None:
        self.first, self._done, self._total = done, done, total
        self._draw, self._interval = draw, interval
        self._began, self._drawn_at, self._undrawn = time.monotonic(), -math.inf, ""

    def show(self, done: int, recent_return: float, steps: int) -> None:
        """`steps` counts the environment steps since this display opened."""
        if done == self._done or not self._draw:
            return
        now, self._done = time.monotonic(), done
        seconds = max(now - self._began, 1e-6)
        left = duration(seconds * (self._total - done) / (done - self.first))
        speed = f"{steps / seconds:,.0f} steps/s"
        self._undrawn = f"return {score(recent_return)}  {speed}  {left} left"
        if now - self._drawn_at >= self._interval:
            self._drawn_at = now
            self.flush()

    def flush(self) -> None:
        text, self._undrawn = self._undrawn, ""
        if text and self._draw:
            with contextlib.suppress(OSError):
                self._draw(self._done, text)


@contextlib.contextmanager
def open_progress(done: int, total: int, unit: str, quiet: bool) -> Iterator[Progress]:
    def print_line(done: int, text: str) -> None:
        say(f"{done / total:4.0%}  {unit} {done:,}  {text}")

    with contextlib.ExitStack() as stack:
        if quiet:
            progress = Progress(done, total, None, interval=math.inf)
        elif in_notebook():
            progress = Progress(done, total, _notebook_bar(total), interval=0.25)
        elif sys.stdout and sys.stdout.isatty():
            progress = Progress(done, total, stack.enter_context(_bar(done, total)), interval=0.1)
        else:
            progress = Progress(done, total, print_line, interval=5)
        stack.callback(progress.flush)
        yield progress


@contextlib.contextmanager
def _bar(done: int, total: int) -> Iterator[Draw]:
    from rich import progress

    columns = progress.BarColumn(28), progress.TaskProgressColumn(), "{task.description}"
    bar = progress.Progress(*columns, auto_refresh=False)
    task = bar.add_task("", total=total, completed=done)
    bar.start()
    try:
        bar.console.show_cursor()  # a run that is killed couldn't bring it back
        yield lambda done, text: bar.update(task, completed=done, description=text, refresh=True)
    finally:
        with contextlib.suppress(OSError):
            bar.stop()


def _notebook_bar(total: int) -> Draw:
    handle = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)

    def draw(done: int, text: str) -> None:
        text = f"{done / total:.0%}  {text}"
        bar = f'<progress value="{done}" max="{total}"></progress> {html.escape(text)}'
        handle.update({"text/html": bar, "text/plain": text}, raw=True)

    return draw
