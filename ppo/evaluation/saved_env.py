"""Load a policy, and rebuild the environment that it was trained in."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from ppo.config.settings import over, parse_argument, parse_settings, require_secrets
from ppo.errors import InputError
from ppo.interfaces import EnvSource, Settings, UserCode
from ppo.nn.predictor import predicts_by_act
from ppo.nn.provenance import provenance_of, spaces_of
from ppo.storage.checkpoint import load
from ppo.storage.trust import named_code, require_trust
from ppo.utils.importing import PLACEHOLDER, short_name
from ppo.utils.machine import available_cores
from ppo.vector.making.simulators import is_made
from ppo.vector.parallel import parallelEnv

COPIES = 16


class EnvSettings(NamedTuple):
    """The settings of a run that say how its environment is made."""

    env: EnvSource
    env_kwargs: Settings
    wrapper: Sequence[UserCode] = ()
    backend: str = "subprocess"
    max_episode_steps: int | None = None
    with_state: bool = False
    ignore_unsupported_keys: bool = False

    def open(self, n: int, seed: int, workers: int | None = 0) -> parallelEnv:
        """Closing them leaves open what the caller made."""
        if isinstance(self.env, parallelEnv):
            if self.env_kwargs or self.wrapper:
                raise InputError("a parallelEnv has its env_kwargs and wrappers: set them there.")
            return self.env.lent()
        return parallelEnv(
            self.env, n, seed, workers=workers, env_kwargs=self.env_kwargs, wrappers=self.wrapper,
            backend=self.backend, max_episode_steps=self.max_episode_steps,
            with_state=self.with_state, ignore_unsupported_keys=self.ignore_unsupported_keys,
        ).leaving_open()  # fmt: skip


def loaded(policy: UserCode, trust: bool) -> UserCode:
    return load(policy, trust=trust) if isinstance(policy, str | os.PathLike) else policy


def env_settings(policy: object, trust: bool, **given: object) -> EnvSettings:
    """The settings given, over those of the policy's run.

    The run's count only for the same environment: its arguments would mean nothing to another.
    """
    asked = parse_settings({name: value for name, value in given.items() if value is not None})
    run = provenance_of(policy).run_settings or {}
    trained = parse_settings({name: run[name] for name in EnvSettings._fields if name in run})
    if "env" not in asked and not trained.get("env"):
        raise InputError(
            "this policy was not saved by train(), so name its environment with --env."
        )
    if "env" in asked and short_name(asked["env"]) != short_name(trained.get("env")):
        trained = {}
    if is_made(asked.get("env")):  # which has its run's wrappers, unless that run added them to it
        was_made = str(trained.get("env")).startswith(PLACEHOLDER) and not trained.get("env_kwargs")
        trained = trained if was_made else {}
    # A policy that never came from a file has only the names that this program gave it.
    trust = trust or not provenance_of(policy).from_file
    for name, code in named_code(trained).items():
        if name not in asked:
            require_trust(name, code, trust)
    kwargs = trained.get("env_kwargs", {}) | over(trained, asked).get("env_kwargs", {})
    require_secrets(settings := trained | asked | {"env_kwargs": kwargs})
    with_state = bool((provenance_of(policy).agents or {}).get("state"))
    # A policy with spaces has said what it takes, and they are checked against the environment's.
    settings["ignore_unsupported_keys"] = bool(spaces_of(policy))
    return EnvSettings(**settings, with_state=with_state)


def copies_for(policy: object, episodes: int, workers: int | None = 0) -> int:
    """No more than its run had, in all and in a process: a simulator may allow only so many."""
    provenance = provenance_of(policy)
    if not predicts_by_act(policy) or not (run := provenance.run_settings):
        return min(episodes, COPIES) if predicts_by_act(policy) else 1
    trained = run.get("num_envs", COPIES)
    together = provenance.copies_per_process or trained // _processes(run.get("workers"))
    return min(episodes, trained, max(together, 1) * _processes(workers))


def _processes(workers: int | None) -> int:
    return available_cores() if workers is None else max(parse_argument("workers", workers), 1)
