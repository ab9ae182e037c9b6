"""Progress as a live bar on a terminal, as one in a notebook, or as plain lines for a log."""

import contextlib
import html
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from ppo.interfaces import Numbers
from ppo.report.metrics import margin_of, mean, one_line, rate_margin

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
UNSHOWN |= {"grad_norm", "lr", "model_steps"}
MAX_OWN = 6  # metrics.csv has the rest


def shown_columns(columns: Iterable[str]) -> list[str]:
    """Those to watch beside the return: the stock ones, and then the first of the user's own."""
    columns = [name for name in columns if name not in UNSHOWN]
    own = [name for name in columns if name not in LABELS and not name.startswith("info_")]
    return [name for name in LABELS if name in columns] + own[:MAX_OWN]


def say(text: str) -> None:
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

    def __init__(self, done: int, total: int, draw: Draw | None, interval: float) -> None:
        self.first, self._done, self._total = done, done, total
        self._draw, self._interval = draw, interval
        self._began, self._drawn_at, self._undrawn = time.monotonic(), -math.inf, ""
        self._metrics: Numbers = {}

    def note(self, row: Numbers) -> None:
        """Take in a row of metrics. One that isn't in every row keeps its latest value."""
        self._metrics |= {name: value for name, value in row.items() if not math.isnan(value)}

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
            details = [
                f"{LABELS.get(name) or one_line(name)} {score(self._metrics[name], 3)}"
                for name in shown_columns(self._metrics)
            ]
            with contextlib.suppress(OSError):
                self._draw(self._done, text, details)


@contextlib.contextmanager
def open_progress(done: int, total: int, unit: str, quiet: bool) -> Iterator[Progress]:
    def print_line(done: int, text: str, details: list[str]) -> None:
        say("  ".join([f"{done / total:4.0%}  {unit} {done:,}  {text}", *details]))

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
