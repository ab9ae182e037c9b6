"""Build a run's environments from its settings."""

import contextlib
from collections.abc import Iterator

from ppo.config.settings import DEFAULTS, Config, flag
from ppo.errors import InputError
from ppo.runs.devices import count_weights, fastest, layer_sizes
from ppo.utils.process_group import ProcessGroup
from ppo.utils.seeds import derive_seed
from ppo.vector.env_info import check_memory
from ppo.vector.making.maker import Maker
from ppo.vector.parallel import parallelEnv

ENV_SETTINGS = (
    "workers",
    "env_kwargs",
    "backend",
    "max_episode_steps",
    "step_timeout",
    "max_restarts",
    "ignore_unsupported_keys",
    "max_elements",
    "max_edges",
)
OF_OLDER_RUNS = ("ignore_unsupported_keys", True), ("max_elements", 0)


@contextlib.contextmanager
def open_envs(config: Config, ranks: ProcessGroup) -> Iterator[parallelEnv]:
    """The run's environments. Those that the user made are the user's to close."""
    seed = env_seed(config, ranks)
    with contextlib.ExitStack() as stack:
        if isinstance(config.env, parallelEnv):
            envs = _given(config, seed)
        else:
            envs = stack.enter_context(_made(config, seed, ranks))
        _check_network_fits(config, envs)
        plain = not (
            config.recurrent
            or config.encoder
            or config.policy
            or envs.stepper.env_info.observations.has_image
        )
        may_compile = config.engine != "torch" and config.device in ("cpu", "auto")
        if plain and may_compile and not config.method:
            envs.stepper.warm_up("ppo.accel.numba.actor")
        yield envs


def env_seed(config: Config, ranks: ProcessGroup) -> int:
    return derive_seed(config.seed, "environments", *([ranks.rank] if ranks.rank else []))


def _given(config: Config, seed: int) -> parallelEnv:
    for name in (*ENV_SETTINGS, "wrapper"):
        if config[name] != DEFAULTS[name] and (name, config[name]) not in OF_OLDER_RUNS:
            raise InputError(f"{flag(name)} can't be applied to a parallelEnv: set it there.")
    config.env.tracker.reseed(seed)
    return config.env


def _made(config: Config, seed: int, ranks: ProcessGroup) -> parallelEnv:
    keywords = {name: config[name] for name in (*ENV_SETTINGS, "rollout_length")}
    keywords |= {"wrappers": config.wrapper, "with_state": "state" in config.critic_only}
    if (maker := Maker.of(config.env, config.env_kwargs)) and maker.takes("device"):
        keywords["env_kwargs"] = config.env_kwargs | {
            "device": ranks.device(fastest(config.device))
        }
    return parallelEnv(config.env, config.num_envs, seed, **keywords).leaving_open()


def _check_network_fits(config: Config, envs: parallelEnv) -> None:
    weights = count_weights(sizes := layer_sizes(config, envs))
    rows = min(config.minibatch_size, config.rollout_length * envs.num_envs)
    # Weights, gradients and Adam's moments, with the copies that an undo and a save need.
    check_memory(
        32 * weights + 8 * rows * sum(sizes), "the network", "--hidden or --minibatch-size"
    )
