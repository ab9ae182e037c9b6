"""From a run's settings to its learner and its list of callbacks. A feature loads only if used."""

import contextlib
from pathlib import Path

from ppo.engines.select import useful_threads
from ppo.nn.encoders import in_bfloat16
from ppo.nn.random_state import get_random_state, seed_globals, set_random_state
from ppo.nn.threads import torch_threads
from ppo.runs.best import Best, Stopping
from ppo.runs.callbacks import StockCallback
from ppo.runs.checkpointer import Checkpointer
from ppo.runs.diagnosis import Diagnosis
from ppo.runs.display import Announcement, Display
from ppo.runs.evaluator import Evaluator
from ppo.runs.folder import RunFolder
from ppo.runs.learner_setup import make_learner, share_weights
from ppo.runs.recorder import Recorder
from ppo.runs.run import Run
from ppo.runs.signals import SignalGuard
from ppo.runs.spec import Request, RunSpec
from ppo.runs.state import Horizon, RunState
from ppo.runs.teachers import KeptTeacher
from ppo.runs.timing import Timing
from ppo.runs.users import UsersCallback
from ppo.utils.machine import keep_freed_memory
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

# A simulator has no workers that need the cores, and so many copies repay torch's threads.
THREADED_COPIES = 2048


def make_run(
    spec: RunSpec, name: Path, envs: parallelEnv, ranks: ProcessGroup, stack: contextlib.ExitStack
) -> Run:
    config = spec.config
    if config.runs_own_code:  # alike on all ranks, so that they make the same modules
        stack.callback(set_random_state, get_random_state())
        seed_globals(config.seed)
    if config.method:
        from ppo.world.runs import model_learner

        learner = model_learner(spec, envs, ranks)
    else:
        learner = make_learner(spec, envs, ranks)
    run = Run(spec.config, name, envs, learner, ranks)
    share_weights(run)  # machines may round even the first ones differently
    is_wide = envs.stepper.on_tensors and envs.num_envs >= THREADED_COPIES
    is_wide = is_wide and envs.stepper.device == "cpu"
    threads = ranks.cores() if is_wide else useful_threads(run.policy, ranks.cores())
    stack.enter_context(torch_threads(threads))
    if envs.stepper.env_info.observations.has_image:
        keep_freed_memory()
    if config.bfloat16:
        stack.enter_context(in_bfloat16(run.policy))
    return run


def callbacks_for(
    run: Run,
    spec: RunSpec,
    request: Request,
    folder: RunFolder | None,
    reporter: StockCallback | None,
    guard: SignalGuard,
    stack: contextlib.ExitStack,
) -> list[StockCallback]:
    """First those that judge an update, then the user's, and then those that save and report it."""
    config, quiet = run.config, request.quiet or run.ranks.rank > 0
    users = [UsersCallback(one, guard) for one in config.callback]
    evaluator, extras = _evaluator_and_extras(run, spec, quiet, guard, stack)
    best = Best(run, spec)
    callbacks = [Horizon(), Diagnosis(spec), *extras, evaluator, Timing(), best]
    callbacks += [Stopping(request.pause_at), *users]
    callbacks.append(state := RunState(run, spec, callbacks, guard, stack))
    if folder:
        announcement = Announcement(spec, quiet, "steps" in request.given and not reporter)
        callbacks.insert(len(callbacks) if spec.resumed else 0, announcement)
        callbacks += [
            Checkpointer(run, spec, folder, state, best, guard),
            Recorder(run, folder, stack),
        ]
    if folder and config.track:
        from ppo.extras.tracking.callback import Tracking

        callbacks.append(Tracking(config.track))
    callbacks += [reporter] if reporter else []
    return [*callbacks, Display(quiet)] if folder else callbacks


def _evaluator_and_extras(
    run: Run, spec: RunSpec, quiet: bool, guard: SignalGuard, stack: contextlib.ExitStack
) -> tuple[Evaluator, list[StockCallback]]:
    config, is_new, extras = run.config, not spec.resumed, list[StockCallback]()
    if config.pretrain and not config.planner:
        from ppo.episodes.cloning import Cloning

        extras.append(Cloning(is_new, quiet, guard))
    if teaching := getattr(run.learner, "teaching", None):
        extras.append(KeptTeacher(teaching.policy))
    if is_new and (config.offline or (config.pretrain and config.planner)):
        from ppo.world.runs import FirstFit

        extras.append(FirstFit(quiet, guard))
    if config.self_play:
        from ppo.extras.selfplay.pool import OpponentPool
        from ppo.extras.selfplay.scoring import Referee

        pool = OpponentPool(run, stack)
        return Referee(pool, run, guard, stack), [*extras, pool]
    if run.envs.stepper.env_info.agents:
        from ppo.extras.selfplay.scoring import GameEvaluator

        return GameEvaluator(run, guard, stack), extras
    return Evaluator(run, guard, stack), extras
