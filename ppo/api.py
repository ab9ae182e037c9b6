"""`train`: read the request, and pick one run or a set of seeds."""

from typing import Any

from ppo.config.parsing import count, optional
from ppo.config.settings import parse_settings, parse_value
from ppo.interfaces import EnvSource, PathLike, UserCode
from ppo.launch import train_one
from ppo.runs.folder import resumes_a_set
from ppo.runs.spec import Request
from ppo.storage.settings_file import read_settings


def train(
    env: EnvSource = None,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    resume: PathLike | bool = False,
    pause_at: int | str | None = None,
    seeds: int | str | None = None,
    no_preset: bool = False,
    quiet: bool = False,
    callback: UserCode = None,
    **settings: object,
) -> Any:
    """Train a policy, keeping the run in a folder. Every flag of `ppo train` is a keyword.

    `env` is anything that `parallelEnv` takes, or a `parallelEnv`. `callback` is a `Callback`, a
    function of the run that is called after each update, or a list of these. A function stops the
    run by calling `run.stop()` or by returning False.
    Returns a `Run`, or with `seeds` a `RunSet`.
    """
    given = parse_settings(settings if env is None else {"env": env, **settings})
    given = read_settings(config, given) if config else given
    given |= {} if callback is None else parse_settings({"callback": callback})
    pause = parse_value("pause_at", pause_at, optional(count(0)))
    request = Request(given, out, resume, not no_preset, pause, quiet)
    if seeds is not None or resumes_a_set(resume, out):
        from ppo.studies.seeds import train_seeds

        return train_seeds(request, seeds)
    return train_one(request)
