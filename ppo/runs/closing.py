"""How a run ends: its last save and its closing evaluation."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ppo.errors import InputError, RunError
from ppo.runs.commands import resume_command
from ppo.runs.method import Method
from ppo.runs.run import Run
from ppo.runs.signals import SignalGuard
from ppo.utils.seeds import derive_seed

if TYPE_CHECKING:
    from ppo.runs.checkpointer import Checkpointer
    from ppo.runs.evaluator import Evaluator


@contextlib.contextmanager
def saving(checkpointer: "Checkpointer", guard: SignalGuard) -> Iterator[None]:
    """Save however the block ends, and have an error say so."""
    run = checkpointer.run
    try:
        yield
    except (InputError, RunError) as error:
        if run.steps:
            try:
                checkpointer.save()
                kept = f"The run is saved up to step {checkpointer.saved_steps:,}: "
                kept += f"fix the cause, then {resume_command(run.dir)}"
            except RunError as failure:
                kept = str(failure)
            error.args = (f"{error}\n{kept}",)
        raise
    except BaseException:
        if not guard.forced:  # which may have cut an update in two
            checkpointer.save()
        raise
    else:
        checkpointer.save()
    finally:
        if not guard.forced:
            checkpointer.draw()


def closing_score(run: Run, method: Method, held_out: "Evaluator | None") -> float | None:
    from ppo.inference.playing import BrokenEpisodeError

    while run.config.eval_episodes:
        try:
            seed = derive_seed(run.config.seed, "evaluation")
            if held_out:
                return held_out.score(run, seed).mean
            return method.score(run, run.config.eval_episodes, seed)
        except BrokenEpisodeError:
            continue  # each such failure uses up a restart
        except RunError as error:
            where = f"That was in the closing evaluation. The run is saved in {run.dir}."
            error.args = (f"{error}\n{where}",)
            raise
    return None
