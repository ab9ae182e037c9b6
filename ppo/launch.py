"""Open a run's folder and environments, train, and leave them in order however the run ends."""

import contextlib
import signal
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ppo.config.files import record, record_chosen, shown
from ppo.config.settings import parse_argument
from ppo.config.stored import over
from ppo.errors import InputError, RunError, forget_notices, notice, transcribing
from ppo.redaction import redacted
from ppo.report.progress import in_notebook
from ppo.runs.commands import resume_command
from ppo.runs.env_setup import open_envs
from ppo.runs.folder import RunFolder, writing_in
from ppo.runs.ranks import RankLostError, join_group
from ppo.runs.resuming import resumed_run_spec
from ppo.runs.signals import SignalGuard
from ppo.runs.spec import OBJECTS, Request, RunSpec, new_run_spec
from ppo.storage.locations import CONFIG, STUDY
from ppo.storage.settings_file import write_settings
from ppo.utils.importing import loading_libraries
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

if TYPE_CHECKING:
    from ppo.runs.run import Run

# Settings that may be live objects, of which each rank has its own.
LOCAL = "env", "env_kwargs", "wrapper", "encoder", "teacher", *OBJECTS


def train_one(request: Request, reporter: Any = None) -> "Run":
    """A run that is one of many has a `reporter`, a callback that tells the leading process."""
    ranks, guard, run = join_group(), SignalGuard(), None
    forget_notices()
    with guard, transcribing(), contextlib.ExitStack() as stack:
        spec, name, folder = _open_run(request, ranks, stack)
        try:
            with guard.interruptible():
                envs = stack.enter_context(_open_envs(spec, ranks))
            spec.settle(envs, ranks)
            # Only now is torch imported, while the workers load numba.
            with loading_libraries(for_good=guard.owns_process):
                from ppo.features import callbacks_for, make_run
                from ppo.trainer import Trainer

                run = make_run(spec, name, envs, ranks, stack)
            callbacks = callbacks_for(run, spec, request, folder, reporter, guard, stack)
            Trainer(run, callbacks, guard).train()
        except (KeyboardInterrupt, RankLostError) as error:
            # A signal to the whole job ends some ranks a moment before the others.
            if isinstance(error, RankLostError) and not guard.received:
                raise
            _end_by_signal(run, folder, guard)
        except Exception:
            if folder and not request.resume and not (run and run.steps):
                folder.discard()
            raise
    return cast("Run", run)


def _open_envs(
    spec: RunSpec, ranks: ProcessGroup
) -> contextlib.AbstractContextManager[parallelEnv]:
    if not spec.config.offline:
        return open_envs(spec.config, ranks)
    from ppo.world.runs import offline_envs

    return contextlib.nullcontext(offline_envs(spec, ranks))


def _end_by_signal(run: "Run | None", folder: RunFolder | None, guard: SignalGuard) -> None:
    """Returns only in a notebook, where the caller would otherwise lose hold of the run."""
    saved = run if run and run.status == "interrupted" and not guard.forced else None
    if folder:
        ending = f"Saved at step {saved.saved_steps:,}" if saved else "Stopped"
        notice(f"{ending}. Resume with: {resume_command(folder.name)}")
    if not (saved and guard.received in (None, signal.SIGINT) and in_notebook()):
        guard.exit()


def _open_run(
    request: Request, ranks: ProcessGroup, stack: contextlib.ExitStack
) -> tuple[RunSpec, Path, RunFolder | None]:
    """Only rank 0 reads and holds the folder, so that the machines need no shared disk."""
    own = {name: request.given[name] for name in LOCAL if name in request.given}
    if ranks.rank:
        spec, name = ranks.share(cast(Any, None))
        if isinstance(spec, Exception):
            raise spec
        return replace(spec, chosen=over(spec.chosen, own)), name, None
    try:
        spec, folder = _claim(request, stack)
    except (InputError, RunError) as error:
        ranks.share((error, None))
        raise
    if ranks.size > 1:
        sent, plain = {k: v for k, v in spec.chosen.items() if k not in own}, record(spec.config)
        # Of arguments, a rank may have been given the secrets alone.
        sent |= {k: redacted(parse_argument(k, plain[k])) for k in own if k.endswith("kwargs")}
        ranks.share((replace(spec, chosen=sent), folder.name))
    return spec, folder.name, folder


def _claim(request: Request, stack: contextlib.ExitStack) -> tuple[RunSpec, RunFolder]:
    if request.resume:
        folder = RunFolder.reopen(request.resume, request.out)
        stack.callback(folder.close)
        if (folder.path / STUDY).exists():
            raise InputError(f"{folder.name} is a study: resume it with the command `tune`.")
        return resumed_run_spec(folder.path, request.given), folder
    spec = new_run_spec(request.given, request.use_preset)
    folder = RunFolder.create(request.out, spec.config.subject)
    stack.callback(folder.close)
    try:
        with writing_in(folder.name):
            write_settings(folder.path / CONFIG, shown(record_chosen(spec.chosen)))
    except RunError:
        folder.discard()
        raise
    return spec, folder
