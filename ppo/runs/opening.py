"""Claim a run's folder and settle its settings, on one rank for all."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ppo.config.files import record, write_settings
from ppo.errors import InputError, RunError
from ppo.report.tensorboard_log import require_tensorboard
from ppo.runs.folder import RunFolder
from ppo.runs.ranks import Team
from ppo.runs.spec import Plan, plan_new_run, plan_resumed_run
from ppo.storage.locations import CONFIG, STUDY

# Settings that may be live objects, of which each rank has its own.
LOCAL = "env", "env_kwargs", "wrapper", "encoder"


class Request(NamedTuple):
    """What the caller of `train` asked for."""

    given: dict[str, Any]
    out: Any
    resume: Any
    use_preset: bool


class Opened(NamedTuple):
    plan: Plan
    name: Path  # of the folder
    folder: RunFolder | None  # which only rank 0 holds


def open_run(request: Request, team: Team, stack: contextlib.ExitStack) -> Opened:
    """Only rank 0 reads the folder, so that the machines need no shared disk."""
    own = {name: request.given[name] for name in LOCAL if name in request.given}
    if team.rank:
        plan, name = team.share(None)
        if isinstance(plan, Exception):
            raise plan
        return Opened(replace(plan, config=replace(plan.config, **own)), name, None)
    try:
        plan, folder = _claim(request, team, stack)
    except (InputError, RunError) as error:
        team.share((error, None))
        raise
    unsent: dict[str, Any] = dict.fromkeys(own)
    team.share((replace(plan, config=replace(plan.config, **unsent)), folder.name))
    return Opened(plan, folder.name, folder)


def _claim(request: Request, team: Team, stack: contextlib.ExitStack) -> tuple[Plan, RunFolder]:
    if request.resume:
        folder = RunFolder.reopen(request.resume, request.out)
        stack.callback(folder.close)
        if (folder.path / STUDY).exists():
            raise InputError(f"{folder.name} is a study: resume it with the command `tune`.")
        return _checked(plan_resumed_run(folder.path, request.given), team), folder
    plan = _checked(plan_new_run(request.given, request.use_preset), team)
    folder = RunFolder.create(request.out, plan.config.subject)
    stack.callback(folder.close)
    try:
        with writing_in(folder.name):
            write_settings(folder.path / CONFIG, record(plan.config))
    except RunError:
        folder.discard()
        raise
    return plan, folder


def _checked(plan: Plan, team: Team) -> Plan:
    if plan.config.tensorboard:
        require_tensorboard()
    if plan.config.method and team.size > 1:
        raise InputError("a run with a learned model takes one process: start it without torchrun.")
    return plan


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"can't write in {folder}: {error.strerror}.") from error
