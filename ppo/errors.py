"""The exceptions that the trainer raises, and helpers for their messages."""

import contextlib
import difflib
import re
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from ppo.redaction import redacted_message

OURS = "ppo", "contextlib", "importlib"  # the packages through which a user's code is called
NEAR = 0.8  # the share of their letters that a slip leaves two names in common


def _redacted_args(args: tuple[object, ...]) -> tuple[object, ...]:
    return tuple(redacted_message(arg) if type(arg) is str else arg for arg in args)


class _Redacting(Exception):  # noqa: N818
    def __init__(self, *args: object) -> None:
        super().__init__(*_redacted_args(args))


class InputError(_Redacting, ValueError):
    """A setting, name, space or file is wrong. The command line exits with status 2."""


class RunError(_Redacting, RuntimeError):
    """Something failed while running. The command line exits with status 1."""


class DivergedError(RunError):
    """An update came to NaN or infinity, and was undone."""


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that names the option nearest to `word`, or nothing when none is near."""
    near = [option for option in options if _is_near(*map(_telling, (word, option)))]
    near.sort(reverse=True)  # of several versions, the latest
    nearest = max(near, key=lambda option: _likeness(word.lower(), option.lower()), default=None)
    return f" Did you mean {nearest}?" if nearest else ""


def _telling(name: str) -> str:
    """Without what unrelated names share: dashes, a folder or namespace, a version, a suffix."""
    return re.sub(r"^-+|^.*[/\\]|-v\d+$|\.(py|safetensors)$", "", name.lower())


def _is_near(word: str, option: str) -> bool:
    """A slip of the fingers, or a name's beginning or last words."""
    is_part = len(word) > 3 and (
        option.startswith(word) or option.endswith((f"-{word}", f"_{word}"))
    )
    return is_part or sorted(word) == sorted(option) or _likeness(word, option) >= NEAR


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def user_traceback(error: BaseException) -> str:
    """The traceback of `error` from the first frame that is not the trainer's own."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in OURS:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def blame(error: BaseException, who_and_when: str) -> str:
    """The user's traceback, followed by a line that says whose error it is."""
    # Python prints this error too, as the cause of ours.
    error.args = _redacted_args(error.args)
    return f"{user_traceback(error)}\n{who_and_when} {describe(error)}"


@contextlib.contextmanager
def user_code(what: str) -> Iterator[None]:
    """Report an exception as the user's traceback, followed by a line that names `what`."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise RunError(blame(error, f"{what} raised")) from error


def missing_package(purpose: str, *requirements: str) -> InputError:
    words = " ".join(f'"{requirement}"' for requirement in requirements)
    return InputError(f"{purpose} needs a package that is missing: pip install {words}")


@dataclass
class Transcript:
    """When a run began, and what it has said that is not yet in its log."""

    began: float = field(default_factory=time.perf_counter)
    lines: list[str] = field(default_factory=list)

    def take(self) -> list[str]:
        return [self.lines.pop(0) for _ in range(len(self.lines))]  # a thread may be adding more


_transcript = ContextVar[Transcript | None]("transcript", default=None)


@contextlib.contextmanager
def transcribing() -> Iterator[None]:
    token = _transcript.set(Transcript())
    try:
        yield
    finally:
        _transcript.reset(token)


def transcript() -> Transcript:
    """That of the run under way. Outside a run, it is one that nothing keeps."""
    return _transcript.get() or Transcript()


def notice(message: str) -> None:
    """Tell the user something that even a quiet run must not hide."""
    transcript().lines.append(message)
    # A closed terminal must not end the run.
    with contextlib.suppress(OSError):
        print(redacted_message(message), file=sys.stderr, flush=True)


_told: set[str] = set()


def notice_once(message: str) -> None:
    """For what would otherwise be said at every update. Each run says it anew."""
    if message not in _told:
        _told.add(message)
        notice(message)


def forget_notices() -> None:
    _told.clear()
