"""Claim a run's folder and settle its settings, on one rank for all."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from ppo.config.files import record, write_settings
from ppo.errors import InputError, RunError
from ppo.interfaces import PathLike, Settings
from ppo.report.tensorboard_log import require_tensorboard
from ppo.runs.auto_defaults import without
from ppo.runs.callbacks import Callback
from ppo.runs.folder import RunFolder
from ppo.runs.resuming import resumed_run_spec
from ppo.runs.spec import OBJECTS, RunSpec, new_run_spec
from ppo.storage.locations import CONFIG, STUDY
from ppo.utils.process_group import ProcessGroup

# Settings that may be live objects, of which each rank has its own.
LOCAL = "env", "env_kwargs", "wrapper", "encoder", *OBJECTS


class Request(NamedTuple):
    """What the caller of `train` asked for."""

    given: Settings
    out: PathLike | None
    resume: PathLike | bool
    use_preset: bool


class Options(NamedTuple):
    """What holds for one call of `train`, and is no part of the run's settings."""

    pause_at: int | None
    quiet: bool
    reporter: Callback | None = None  # of a run that is one of many, to the process that leads them


class Opened(NamedTuple):
    spec: RunSpec
    name: Path  # of the folder
    folder: RunFolder | None  # which only rank 0 holds


def open_run(request: Request, ranks: ProcessGroup, stack: contextlib.ExitStack) -> Opened:
    """Only rank 0 reads the folder, so that the machines need no shared disk."""
    own = {name: request.given[name] for name in LOCAL if name in request.given}
    if ranks.rank:
        spec, name = ranks.share(cast(Any, None))
        if isinstance(spec, Exception):
            raise spec
        return Opened(replace(spec, config=replace(spec.config, **own)), name, None)
    try:
        spec, folder = _claim(request, ranks, stack)
    except (InputError, RunError) as error:
        ranks.share((error, None))
        raise
    unsent: Settings = dict.fromkeys(own)
    ranks.share((replace(spec, config=replace(spec.config, **unsent)), folder.name))
    return Opened(spec, folder.name, folder)


def _claim(
    request: Request, ranks: ProcessGroup, stack: contextlib.ExitStack
) -> tuple[RunSpec, RunFolder]:
    if request.resume:
        folder = RunFolder.reopen(request.resume, request.out)
        stack.callback(folder.close)
        if (folder.path / STUDY).exists():
            raise InputError(f"{folder.name} is a study: resume it with the command `tune`.")
        return _checked(resumed_run_spec(folder.path, request.given), ranks), folder
    spec = _checked(new_run_spec(request.given, request.use_preset), ranks)
    folder = RunFolder.create(request.out, spec.config.subject)
    stack.callback(folder.close)
    try:
        with writing_in(folder.name):
            write_settings(folder.path / CONFIG, without(record(spec.config), spec.pending))
    except RunError:
        folder.discard()
        raise
    return spec, folder


def _checked(spec: RunSpec, ranks: ProcessGroup) -> RunSpec:
    if spec.config.tensorboard:
        require_tensorboard()
    if spec.config.method and ranks.size > 1:
        raise InputError("a run with a learned model takes one process: start it without torchrun.")
    return spec


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"can't write in {folder}: {error.strerror}.") from error
