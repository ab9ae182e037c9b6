"""The training loop."""

import os
from collections.abc import Callable
from typing import Any

from ppo.config import parse_settings, parse_value
from ppo.config_file import read_settings
from ppo.parsing import count, optional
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
    no_preset: bool = False,
    quiet: bool = False,
    callback: Callable[[Run], Any] | None = None,
    **settings: Any,
) -> Run:
    """Train a policy, keeping the run in a folder. Every flag of `ppo train` is a keyword.

    `env` is anything that `parallelEnv` takes, or a `parallelEnv`. `callback(run)` is called after
    each update; it stops the run by calling `run.stop()` or by returning False.
    """
    given = read_settings(config) if config else {}
    given |= parse_settings(settings if env is None else {"env": env, **settings})
    supervisor = Supervisor(parse_value("pause_at", pause_at, optional(count(0))), quiet, _pretrain)

    with supervisor.running(given, out, resume, not no_preset) as run:
        from ppo.rollout import collect_trajectories  # torch loads only after the workers start

        while run.status == "running":
            with supervisor.interruptible():
                rollout = collect_trajectories(
                    run.envs, run.policy, run.config.rollout_length, engine=run.engine
                )
            figures = run.learner.update(rollout, progress=run.steps / run.total_steps)
            supervisor.after_update(rollout, figures, callback)
            del rollout  # two rollouts of images may not fit in memory
    return run


def _pretrain(run: Run) -> str:
    from ppo.episodes.cloning import pretrain

    return pretrain(run.policy, str(run.config.pretrain), run.config.seed)
