"""The folder of a set or a study: its settings, a lock, and an orderly end on a signal."""

import contextlib
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv

from ppo.errors import InputError, RunError, notice
from ppo.runs.folder import RunFolder
from ppo.runs.ranks import is_launched
from ppo.runs.signals import SignalGuard
from ppo.storage.locations import LAST, seed_folders
from ppo.vector.parallel import parallelEnv


def refuse_live_envs(given: dict[str, Any]) -> None:
    if is_launched():
        raise InputError("seeds and trials share one machine's cores: start without torchrun.")
    if isinstance(given.get("env"), parallelEnv | VectorEnv):
        raise InputError(
            "each run needs environments of its own: pass a name, or a function that makes one."
        )


@contextlib.contextmanager
def stopping_on_signals(resume_command: str) -> Iterator[None]:
    with SignalGuard() as guard:
        try:
            with guard.interruptible():
                yield
        except KeyboardInterrupt:
            notice(f"Stopped. Resume with: {resume_command}")
            if guard.received in (None, signal.SIGINT):
                raise
            raise SystemExit(128 + int(guard.received or 0)) from None


@contextlib.contextmanager
def discarding_if_refused(folder: RunFolder, is_new: bool) -> Iterator[None]:
    """Wrong input that showed before anything was learned leaves no folder behind."""
    try:
        yield
    except (InputError, RunError):
        runs: list[Path] = seed_folders(folder.path)
        if is_new and folder.created and not any((run / LAST).exists() for run in runs):
            folder.close()
            shutil.rmtree(folder.path, ignore_errors=True)
        elif is_new and not runs:
            folder.discard()
        raise
