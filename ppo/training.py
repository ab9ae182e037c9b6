"""The training loop."""

import os
from collections.abc import Callable
from typing import Any

from ppo.config.files import read_settings
from ppo.config.parsing import count, function, optional
from ppo.config.settings import parse_settings, parse_value
from ppo.extensions import train_seeds
from ppo.runs.folder import resumes_a_set
from ppo.runs.opening import Request
from ppo.runs.run import Run
from ppo.runs.supervisor import Supervisor

PathLike = str | os.PathLike[str]


def train(
    env: Any = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    resume: PathLike | bool = False,
    pause_at: int | str | None = None,
    seeds: int | str | None = None,
    no_preset: bool = False,
    quiet: bool = False,
    callback: Callable[[Run], Any] | None = None,
    **settings: Any,
) -> Any:
    """Train a policy, keeping the run in a folder. Every flag of `ppo train` is a keyword.

    `env` is anything that `parallelEnv` takes, or a `parallelEnv`. `callback(run)` is called after
    each update; it stops the run by calling `run.stop()` or by returning False.
    Returns a `Run`, or with `seeds` a `RunSet`.
    """
    given = read_settings(config) if config else {}
    given |= parse_settings(settings if env is None else {"env": env, **settings})
    request = Request(given, out, resume, not no_preset)
    parse_value("callback", callback, optional(function))
    pause = parse_value("pause_at", pause_at, optional(count(0)))
    if seeds is not None or resumes_a_set(resume, out):
        return train_seeds(request, seeds, pause, quiet, callback)

    supervisor = Supervisor(pause, quiet)
    with supervisor.running(request) as run:
        from ppo.algorithm.rollout import (
            collect_trajectories,  # torch loads only after the workers start
        )

        length, correlation = run.config.rollout_length, run.config.noise_correlation
        while run.status == "running":
            with supervisor.interruptible():
                rollout = collect_trajectories(
                    run.envs, run.policy, length, engine=run.engine, noise_correlation=correlation
                )
            supervisor.before_update(rollout)
            metrics = run.learner.update(rollout, progress=run.steps / run.total_steps)
            supervisor.after_update(metrics, callback)
            del rollout  # two rollouts of images may not fit in memory
    return run
