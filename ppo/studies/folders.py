"""The folder of a set or a study: its settings, a lock, and an orderly end on a signal."""

import contextlib
import shutil
from collections.abc import Iterator

from gymnasium.vector import VectorEnv

from ppo.config.files import record_chosen, shown
from ppo.errors import InputError, RunError, notice
from ppo.interfaces import Settings
from ppo.runs.folder import RunFolder, writing_in
from ppo.runs.ranks import is_launched
from ppo.runs.signals import SignalGuard
from ppo.runs.spec import Request, RunSpec
from ppo.storage.locations import CONFIG, LAST, seed_folders
from ppo.storage.settings_file import write_settings
from ppo.vector.making.simulators import is_simulator
from ppo.vector.parallel import parallelEnv


def create_folder(request: Request, spec: RunSpec, stack: contextlib.ExitStack) -> RunFolder:
    folder = RunFolder.create(request.out, spec.config.subject)
    stack.callback(folder.close)
    stack.enter_context(_discarding_if_refused(folder))
    write_config(folder, CONFIG, spec.chosen)
    return folder


def write_config(folder: RunFolder, name: str, chosen: Settings) -> None:
    with writing_in(folder.name):
        write_settings(folder.path / name, shown(record_chosen(chosen)))


def refuse_live_envs(given: Settings) -> None:
    if is_launched():
        raise InputError("seeds and trials share one machine's cores: start without torchrun.")
    envs = given.get("env"), given.get("eval_env")
    if any(isinstance(env, parallelEnv | VectorEnv) or is_simulator(env) for env in envs):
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
            guard.exit()


@contextlib.contextmanager
def _discarding_if_refused(folder: RunFolder) -> Iterator[None]:
    """Wrong input that showed before anything was learned leaves no folder behind."""
    try:
        yield
    except (InputError, RunError):
        runs = seed_folders(folder.path)
        if folder.created and not any((run / LAST).exists() for run in runs):
            folder.close()
            shutil.rmtree(folder.path, ignore_errors=True)
        elif not runs:
            folder.discard()
        raise
