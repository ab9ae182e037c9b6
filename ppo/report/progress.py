"""Progress as a live bar on a terminal, as one in a notebook, or as plain lines for a log."""

import contextlib
import html
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from ppo.errors import transcript
from ppo.interfaces import Numbers
from ppo.report.metrics import margin_of, mean, one_line, rate_margin
from ppo.report.timing import COLUMNS

Draw = Callable[[int, str, list[str]], None]  # the units done, the text beside them, more below

# The metrics that are shown beside the return, in order, with their labels.
LABELS = {
    "eval_return": "evaluation",
    "episode_length": "length",
    "info_is_success": "success",
    "info_success": "success",
    "win_rate_random": "wins vs random",
    "loss_rate_random": "losses vs random",
    "win_rate_pool": "wins vs pool",
    "loss_rate_pool": "losses vs pool",
    "kl": "KL",
    "entropy": "entropy",
    "explained_variance": "explained variance",
    "model_loss": "model loss",
}
UNSHOWN = {"steps", "seconds", "episode_return", "policy_loss", "value_loss", "clip_fraction"}
UNSHOWN |= {"grad_norm", "lr", "model_steps", *COLUMNS.values()}
MAX_OWN = 6  # metrics.csv has the rest
LOG_SECONDS = 30.0  # between the lines of progress in a run's log


def shown_columns(columns: Iterable[str]) -> list[str]:
    """Those to watch beside the return: the stock ones, and then the first of the user's own."""
    columns = [name for name in columns if name not in UNSHOWN]
    own = [name for name in columns if name not in LABELS and not name.startswith("info_")]
    return [name for name in LABELS if name in columns] + own[:MAX_OWN]


def say(text: str, quiet: bool = False) -> None:
    """A run's log has it even if it is `quiet`."""
    transcript().lines.append(text)
    if not quiet:
        _print(text)


def _print(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed pipe must not end the run
        print(_printable(text), flush=True)


def _printable(text: str) -> str:
    """Nor must a name of the user's that the output's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    is_strict = getattr(sys.stdout, "errors", None) == "strict"
    return text.encode(encoding, "backslashreplace").decode(encoding) if is_strict else text


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def score(value: float, digits: int = 4) -> str:
    """A return to about so many digits, whatever its scale."""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def mean_with_margin(values: Sequence[float]) -> str:
    """As in "-57 ± 22": the mean, and half the width of its 95% interval."""
    return with_margin(mean(values), margin_of(values))


def with_margin(value: float, margin: float) -> str:
    """To the margin's second digit. One that is NaN, as that of a single episode, shows as "?"."""
    if not math.isfinite(value):
        return score(value)
    margin = 0 if margin < 1e-6 * abs(value) else margin  # it is that of rounding
    if not 1e-6 < margin < math.inf:
        return f"{score(value)} ± {'?' if math.isnan(margin) else score(margin, 2)}"
    places = max(0, 1 - math.floor(math.log10(margin)))
    return f"{value:z,.{places}f} ± {margin:,.{places}f}"


def rate_with_margin(rate: float, trials: int) -> str:
    """As in "92% ± 6%"."""
    margin = rate_margin(rate, trials)
    places = 0 if margin >= 0.01 else 1 if margin >= 0.001 else 2
    return f"{rate:.{places}%} ± {margin:.{places}%}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{seconds:.1f} s"


class Progress:
    """Follows a job from `done` to `total` units, and draws at most once in `interval` seconds."""

    def __init__(self, done: int, total: int, unit: str) -> None:
        self.first, self._done, self._total, self._unit = done, done, total, unit
        self.draw: Draw = lambda *_: None
        self.interval = LOG_SECONDS
        self.margins: Callable[[], Numbers] = dict  # by the metrics' names, and of the "return"
        self._began, self._drawn_at, self._logged_at = time.monotonic(), -math.inf, -math.inf
        self._undrawn: tuple[float, int, float] | None = None
        self._metrics: Numbers = {}

    def note(self, row: Numbers) -> None:
        """Take in a row of metrics. One that isn't in every row keeps its latest value."""
        self._metrics |= {name: value for name, value in row.items() if not math.isnan(value)}

    def show(self, done: int, recent_return: float, steps: int) -> None:
        """`steps` counts the environment steps since this display opened."""
        if done == self._done:
            return
        now, self._done = time.monotonic(), done
        self._undrawn = recent_return, steps, max(now - self._began, 1e-6)
        if now - self._drawn_at >= self.interval:
            self._drawn_at = now
            self.flush(is_logged=now - self._logged_at >= LOG_SECONDS or done >= self._total)

    def flush(self, is_logged: bool = True) -> None:
        if not self._undrawn:
            return
        (recent_return, steps, seconds), self._undrawn = self._undrawn, None
        left = duration(seconds * (self._total - self._done) / (self._done - self.first))
        margins = self.margins()

        def shown(name: str, value: float, digits: int) -> str:
            return with_margin(value, margins[name]) if name in margins else score(value, digits)

        speed = f"{steps / seconds:,.0f} steps/s"
        text = f"return {shown('return', recent_return, 4)}  {speed}  {left} left"
        details = [
            f"{LABELS.get(name) or one_line(name)} {shown(name, self._metrics[name], 3)}"
            for name in shown_columns(self._metrics)
        ]
        with contextlib.suppress(OSError):
            self.draw(self._done, text, details)
        if is_logged:
            self._logged_at = time.monotonic()
            say(self.as_line(self._done, text, details), quiet=True)

    def as_line(self, done: int, text: str, details: list[str]) -> str:
        return "  ".join([f"{done / self._total:4.0%}  {self._unit} {done:,}  {text}", *details])


@contextlib.contextmanager
def open_progress(done: int, total: int, unit: str, quiet: bool) -> Iterator[Progress]:
    progress = Progress(done, total, unit)
    with contextlib.ExitStack() as stack:
        if quiet:
            pass
        elif in_notebook():
            progress.draw, progress.interval = _notebook_bar(total), 0.25
        elif sys.stdout and sys.stdout.isatty():
            progress.draw, progress.interval = stack.enter_context(_bar(done, total)), 0.1
        else:
            progress.draw, progress.interval = lambda *shown: _print(progress.as_line(*shown)), 5
        stack.callback(progress.flush)
        yield progress


@contextlib.contextmanager
def _bar(done: int, total: int) -> Iterator[Draw]:
    from rich import console, live, progress, text

    columns = progress.BarColumn(28), progress.TaskProgressColumn(), "{task.description}"
    bar = progress.Progress(*columns)
    task = bar.add_task("", total=total, completed=done)
    screen = live.Live(bar, auto_refresh=False)

    def draw(done: int, beside: str, details: list[str]) -> None:
        bar.update(task, completed=done, description=beside)
        # As Text, so that brackets in a user's name aren't taken for markup.
        lines = [text.Text(_printable(line)) for line in _lines(details, screen.console.width)]
        screen.update(console.Group(bar, *lines), refresh=True)

    screen.start()
    try:
        screen.console.show_cursor()  # a run that is killed couldn't bring it back
        yield draw
    finally:
        with contextlib.suppress(OSError):
            screen.stop()


def _lines(details: list[str], width: int) -> list[str]:
    """As many on a line as fit, so that no name is parted from its number."""
    lines: list[str] = []
    for detail in details:
        if lines and len(joined := f"{lines[-1]}  {detail}") <= width:
            lines[-1] = joined
        else:
            lines.append(detail)
    return lines


def _notebook_bar(total: int) -> Draw:
    handle = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)

    def draw(done: int, text: str, details: list[str]) -> None:
        lines = list(filter(None, [f"{done / total:.0%}  {text}", "  ".join(details)]))
        # In <code>, since a notebook would set text between dollars as mathematics.
        shown = "<br>".join(html.escape(line).replace("  ", "&nbsp; ") for line in lines)
        bar = f'<progress value="{done}" max="{total}"></progress> <code>{shown}</code>'
        handle.update({"text/html": bar, "text/plain": "\n".join(lines)}, raw=True)

    return draw
