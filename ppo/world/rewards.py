"""Rewards that the user knows, in place of the learned one."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from ppo.errors import InputError, user_code
from ppo.interfaces import UserCode
from ppo.networks.batches import to_numpy
from ppo.utils.importing import import_object
from ppo.vector.parallel import parallelEnv
from ppo.world.spaces import WorldSpaces

RewardFunction = Callable[[np.ndarray, np.ndarray], ArrayLike | tuple[ArrayLike, ArrayLike]]
FROM_ENV, METHOD = "env", "get_reward"


def reward_function(source: UserCode) -> RewardFunction | None:
    """From None, a function or its name, or an environment that has `get_reward`."""
    if isinstance(source, str):
        if source == FROM_ENV:
            raise InputError(
                "this reward is the environment's, so pass the environment itself as `reward`."
            )
        source = import_object(source)
    if isinstance(source, parallelEnv):
        if all(source.call("has_wrapper_attr", METHOD)):
            return lambda obs, actions: source.stepper.call(METHOD, (obs, actions), {})[0]
    elif hasattr(source, METHOD):
        return getattr(source, METHOD)
    elif hasattr(source, "has_wrapper_attr"):
        if source.has_wrapper_attr(METHOD):
            return source.get_wrapper_attr(METHOD)
    elif source is None or callable(source):
        return source
    raise InputError(
        f"the reward must be a function of (obs, actions), or an environment with {METHOD}(), "
        f"and this {type(source).__name__} has none."
    )


def call_reward(
    function: RewardFunction, obs: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(rewards, terminals) of a batch. The function may return either the first or both."""
    with user_code("the reward function"):
        result = function(obs, actions)
    pair = result if isinstance(result, tuple) else (result, np.zeros(len(obs)))
    arrays = [to_numpy(values) for values in pair]
    if len(arrays) != 2 or any(a.shape not in ((len(obs),), (len(obs), 1)) for a in arrays):
        raise InputError(
            f"the reward function got a batch of {len(obs)} rows and gave shape "
            f"{arrays[0].shape}, where ({len(obs)},) is due."
        )
    return arrays[0].ravel(), arrays[1].ravel()


def known_rewards(
    function: RewardFunction, world: WorldSpaces, obs: np.ndarray, flat: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same of a learned model's flat rows. Those are finite, so their rewards must be."""
    rewards, ends = call_reward(function, world.shape_obs(obs.copy()), world.layout.to_batch(flat))
    if not np.isfinite(rewards).all():
        raise InputError("the reward function gave NaN or infinity.")
    return rewards, ends != 0
