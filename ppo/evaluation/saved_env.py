"""Load a policy, and rebuild the environment that it was trained in."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from ppo.config.settings import DEFAULTS, parse_argument, parse_settings
from ppo.config.stored import over, require_secrets
from ppo.errors import InputError
from ppo.interfaces import EnvSource, Settings, UserCode
from ppo.nn.predictor import predicts_by_act
from ppo.nn.provenance import provenance_of, spaces_of
from ppo.spaces.padded import Limits, limits_of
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
    max_elements: int = DEFAULTS.max_elements
    max_edges: int = DEFAULTS.max_edges

    def open(self, n: int, seed: int, workers: int | None = 0) -> parallelEnv:
        """Closing them leaves open what the caller made."""
        if isinstance(self.env, parallelEnv):
            if self.env_kwargs or self.wrapper:
                raise InputError("a parallelEnv has its env_kwargs and wrappers: set them there.")
            return self.env.lent()
        keywords = self._asdict()
        env, keywords["wrappers"] = keywords.pop("env"), keywords.pop("wrapper")
        return parallelEnv(env, n, seed, workers=workers, **keywords).leaving_open()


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
    settings |= taken_by(policy, asked.get("max_elements"), asked.get("max_edges"))
    return EnvSettings(**settings, with_state=with_state)


def taken_by(policy: object, max_elements: int | None, max_edges: int | None) -> Settings:
    """A policy with spaces has said what it takes, and an environment must fit them."""
    limits = limits_of(spaces[0]) if (spaces := spaces_of(policy)) else Limits()
    given = {"max_elements": max_elements, "max_edges": max_edges}
    raised = {name: value for name, value in given.items() if value is not None}
    return limits._asdict() | raised | {"ignore_unsupported_keys": bool(spaces)}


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
