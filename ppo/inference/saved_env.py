"""Rebuild the environment that a policy was trained in."""

from typing import Any

from ppo.config.settings import parse_settings
from ppo.errors import InputError
from ppo.inference.players import takes_batches
from ppo.networks.provenance import provenance_of
from ppo.storage.trust import named_code, require_trust
from ppo.utils.importing import PLACEHOLDER, name_of, split_name

MAKING = "env", "env_kwargs", "wrapper", "backend", "max_episode_steps"
COPIES = 16


def env_settings(policy: Any, given: dict[str, Any], trust: bool) -> dict[str, Any]:
    """Keywords for `parallelEnv`: the settings given, over those of the policy's run.

    The run's count only for the same environment: its arguments would mean nothing to another.
    """
    given = parse_settings({name: value for name, value in given.items() if value is not None})
    run = provenance_of(policy).run_settings or {}
    trained = parse_settings({name: run[name] for name in MAKING if name in run})
    if "env" not in given and not trained.get("env"):
        raise InputError(
            "this policy was not saved by train(), so name its environment with --env."
        )
    if "env" in given and _bare(given["env"]) != _bare(trained.get("env")):
        trained = {}
    # A policy that never came from a file has only the names that this program gave it.
    trust = trust or not provenance_of(policy).from_file
    for name, code in named_code(trained).items():
        if name not in given:
            require_trust(name, code, trust)
    kwargs = trained.get("env_kwargs", {}) | given.get("env_kwargs", {})
    defaults = {"wrapper": (), "backend": "subprocess", "max_episode_steps": None}
    settings = defaults | trained | given | {"env_kwargs": kwargs}
    settings["env_name"], settings["wrappers"] = settings.pop("env"), settings.pop("wrapper")
    return settings


def copies_for(policy: Any, episodes: int) -> int:
    """No more than the policy was trained with: a simulator may allow only so many."""
    if not takes_batches(policy):
        return 1
    return min(episodes, (provenance_of(policy).run_settings or {}).get("num_envs", COPIES))


def _bare(env: Any) -> str:
    """A class is the same one whether it is given by its file, its module or itself."""
    return split_name(name_of(env))[1].removeprefix(PLACEHOLDER).removesuffix(">")
