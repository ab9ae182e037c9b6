"""Vector environments that a suite implements itself."""

import warnings

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from ppo.errors import InputError, describe, missing_package, suggest
from ppo.utils.seeds import derive_seed
from ppo.vector.foreign import ForeignStepper
from ppo.vector.making.atari import ATARI_STEP_LIMIT, is_atari
from ppo.vector.making.factory import EnvFactory, is_list
from ppo.vector.making.registry import find_env


def make_backend(
    backend: str, factory: EnvFactory, num_envs: int, seed: int | None
) -> ForeignStepper:
    if is_list(factory.source):
        raise InputError(f"--backend {backend} takes one id, not a list: use --backend subprocess.")
    make = _native if backend == "native" else _envpool
    try:
        return make(factory, num_envs, seed)
    except (TypeError, KeyError) as error:
        raise InputError(f"--backend {backend} refused the arguments: {describe(error)}") from error


def close_backend(stepper: ForeignStepper) -> None:
    stepper.close()
    # ALE's `close` keeps its emulators, which print a page about leaks if they live to the exit.
    vars(stepper.envs).pop("ale", None)


def _native(factory: EnvFactory, num_envs: int, seed: int | None) -> ForeignStepper:
    spec = find_env(factory.source)
    if not isinstance(spec, EnvSpec) or spec.vector_entry_point is None:
        raise InputError(
            f"{factory.source} has no vector implementation of its own: use --backend subprocess."
        )
    kwargs = factory.arguments()
    limit = factory.max_episode_steps or spec.max_episode_steps
    if is_atari(spec):
        # As on the subprocess backend: whole scores, and the player presses fire.
        limit = limit or ATARI_STEP_LIMIT
        kwargs = {"reward_clipping": False, "use_fire_reset": False, **kwargs}
        kwargs.setdefault("max_num_frames_per_episode", 4 * limit)
    elif limit:
        kwargs["max_episode_steps"] = limit
    return ForeignStepper(gym.make_vec(spec, num_envs, "vector_entry_point", **kwargs), limit)


def _envpool(factory: EnvFactory, num_envs: int, seed: int | None) -> ForeignStepper:
    try:
        import envpool
    except ImportError:
        raise missing_package("--backend envpool", "envpool") from None
    kwargs = factory.arguments()
    name = str(factory.source)
    if name.startswith("ALE/"):  # EnvPool drops the prefix, and has no sticky actions by default
        name = name.removeprefix("ALE/")
        kwargs = {"repeat_action_probability": 0.25, "use_fire_reset": False, **kwargs}
    if name not in envpool.list_all_envs():
        raise InputError(f"EnvPool has no {name!r}.{suggest(name, envpool.list_all_envs())}")
    if factory.max_episode_steps:
        kwargs["max_episode_steps"] = factory.max_episode_steps
    seed = derive_seed(seed, "envpool") if seed is None or seed >= 2**30 else seed
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")
        envs = envpool.make_gymnasium(name, num_envs=num_envs, seed=seed, **kwargs)
        limit = envs.spec.config.max_episode_steps
        return ForeignStepper(envs, limit if limit < 2**31 - 1 else None)
