"""Build a run's environments, policy and learner from its settings."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from gymnasium.vector import VectorEnv

from ppo.config.files import record
from ppo.config.settings import ARCHITECTURE, DEFAULTS, Config, flag
from ppo.errors import InputError
from ppo.interfaces import Settings
from ppo.runs.spec import RunSpec
from ppo.utils.process_group import ProcessGroup
from ppo.utils.seeds import derive_seed
from ppo.vector.limits import check_memory, check_rollout_fits
from ppo.vector.parallel import parallelEnv

if TYPE_CHECKING:
    from torch import nn

    from ppo.algorithm.ppo import PPO

ENV_SETTINGS = (
    "workers",
    "env_kwargs",
    "backend",
    "max_episode_steps",
    "step_timeout",
    "max_restarts",
)
# Below this many weights, torch's threads cost more than they save.
THREADED_WEIGHTS = 200_000


@contextlib.contextmanager
def open_envs(config: Config, ranks: ProcessGroup) -> Iterator[parallelEnv]:
    """The run's environments. Those that the user made are the user's to close."""
    seed = env_seed(config, ranks)
    with contextlib.ExitStack() as stack:
        if isinstance(config.env, parallelEnv):
            envs = config.env
            for name in (*ENV_SETTINGS, "wrapper"):
                if getattr(config, name) != getattr(DEFAULTS, name):
                    raise InputError(
                        f"{flag(name)} can't be applied to a parallelEnv: set it there."
                    )
            envs.tracker.reseed(seed)
        else:
            keywords = {name: getattr(config, name) for name in ENV_SETTINGS}
            is_ours = config.backend == "subprocess" and not isinstance(config.env, VectorEnv)
            if ranks.size > 1 and config.workers is None and is_ours:
                keywords["workers"] = ranks.cores()
            envs = parallelEnv(
                config.env, config.num_envs, seed, wrappers=config.wrapper, **keywords
            )
            if envs.vector_env is not config.env:
                stack.enter_context(envs)
        check_rollout_fits(envs.stepper, config.rollout_length)
        _check_network_fits(config, envs)
        plain = not (
            config.recurrent or config.encoder or envs.stepper.env_info.observations.has_image
        )
        if plain and not config.method and config.engine != "torch" and config.device == "cpu":
            envs.stepper.warm_up("ppo.engines.compiled.actor")
        yield envs


def env_seed(config: Config, ranks: ProcessGroup) -> int:
    return derive_seed(config.seed, "environments", *([ranks.rank] if ranks.rank else []))


def make_learner(spec: RunSpec, envs: parallelEnv, ranks: ProcessGroup) -> "PPO":
    from ppo.algorithm.ppo import PPO
    from ppo.engines.select import make_actor
    from ppo.networks.actor_critic import ActorCritic
    from ppo.networks.fit import check_spaces
    from ppo.spaces.serial import decode_space
    from ppo.storage.checkpoint import load_weights

    config, spaces = spec.config, (envs.observation_space, envs.action_space)
    if saved := spec.resumed or spec.initial:
        check_spaces(
            [decode_space(saved[k]) for k in ("observation_space", "action_space")], spaces
        )
    shape = changed(config, ARCHITECTURE)
    policy = ActorCritic(*spaces, **shape, initial_std=config.initial_std, seed=config.seed)
    if spec.initial:
        load_weights(policy, spec.initial)
    policy.provenance.run_settings = record(config)
    move(policy, ranks.device(config.device))
    names = list(inspect.signature(PPO).parameters)[1:]
    learner = PPO(policy, **{name: getattr(config, name) for name in names})
    learner.ranks = ranks
    make_actor(policy, learner.engine, envs.stepper.env_info, None)  # compiles, if need be
    return learner


def changed(config: Config, names: Iterable[str]) -> Settings:
    """Those of these settings that aren't at their defaults."""
    values = {name: getattr(config, name) for name in names}
    return {name: value for name, value in values.items() if value != getattr(DEFAULTS, name)}


def useful_threads(policy: "nn.Module", ranks: ProcessGroup) -> int:
    is_small = sum(p.numel() for p in policy.parameters()) < THREADED_WEIGHTS
    return 1 if is_small else ranks.cores()


def move(policy: "nn.Module", device: str) -> None:
    try:
        policy.to(device)
    except (AssertionError, RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"--device {device} is not available: {reason}.\nUse --device cpu."
        ) from None


def _check_network_fits(config: Config, envs: parallelEnv) -> None:
    observations, actions = envs.stepper.env_info.observations, envs.stepper.env_info.actions
    sizes = [observations.num_features, *config.hidden, actions.num_outputs]
    weights = sum(a * b for a, b in itertools.pairwise(sizes)) * (1 + config.separate_critic)
    rows = min(config.minibatch_size, config.rollout_length * envs.num_envs)
    # Weights, gradients and Adam's moments, with the copies that an undo and a save need.
    check_memory(
        32 * weights + 8 * rows * sum(sizes), "the network", "--hidden or --minibatch-size"
    )
