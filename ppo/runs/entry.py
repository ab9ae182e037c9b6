"""Open a run's folder and environments, and leave them in order however the run ends."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ppo.config.settings import Config
from ppo.errors import forget_notices, notice
from ppo.report.progress import in_notebook
from ppo.runs.commands import resume_command
from ppo.runs.method import Method
from ppo.runs.opening import Opened, Options, Request, open_run
from ppo.runs.ranks import RankLostError, join_group
from ppo.runs.signals import SignalGuard

if TYPE_CHECKING:
    from ppo.runs.session import Session

ChooseMethod = Callable[[Config], Method]


@contextlib.contextmanager
def open_session(
    request: Request, options: Options, method_for: ChooseMethod
) -> Iterator["Session"]:
    ranks, guard, session = join_group(), SignalGuard(), None
    forget_notices()
    with guard, contextlib.ExitStack() as stack:
        opened = open_run(request, ranks, stack)
        try:
            method = method_for(opened.spec.config)
            with guard.interruptible():
                envs = stack.enter_context(method.open_envs(opened.spec, ranks))
            opened.spec.settle(envs, ranks)
            # Only now is torch imported, while the workers load numba.
            from ppo.runs.session import Session

            starting = Session(opened, options, method, envs, ranks, guard, stack)
            with starting.running(notes_rounding="steps" in request.given and not options.reporter):
                yield (session := starting)
        except (KeyboardInterrupt, RankLostError) as error:
            # A signal to the whole job ends some ranks a moment before the others.
            if isinstance(error, RankLostError) and not guard.received:
                raise
            _end_by_signal(None if guard.forced else session, opened, guard)
        except Exception:
            if opened.folder and not request.resume and not (session and session.run.steps):
                opened.folder.discard()
            raise


def _end_by_signal(saved: "Session | None", opened: Opened, guard: SignalGuard) -> None:
    """Returns only in a notebook, where the caller would otherwise lose hold of the run."""
    if opened.folder:
        writer = saved and saved.checkpointer
        ending = f"Saved at step {writer.saved_steps:,}" if writer else "Stopped"
        notice(f"{ending}. Resume with: {resume_command(opened.folder.name)}")
    if not (saved and guard.received in (None, signal.SIGINT) and in_notebook()):
        guard.exit()
