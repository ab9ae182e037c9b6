"""The spaces that a learned model covers, and batches in them."""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from ppo.errors import InputError
from ppo.nn.batches import to_numpy
from ppo.spaces import tree
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import is_image

NO_MASKS = "a learned model can't follow action masks. Use plain PPO."


class WorldSpaces:
    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        observations = tree.plain_space(observation_space, "observation")
        self.layout = layout = ActionLayout(action_space)
        if not isinstance(observations, spaces.Box) or is_image(observations):
            raise InputError(
                f"a learned model needs Box observations that aren't images, not "
                f"{observation_space}.\nUse plain PPO, or for nested numbers "
                "--wrapper FlattenObservation."
            )
        if not isinstance(layout.space, spaces.Box | spaces.Discrete):
            raise InputError(
                f"a learned model needs Box or Discrete actions, not {action_space}.\n"
                "Use plain PPO."
            )
        self.observations: spaces.Box = observations
        self.actions: spaces.Space = layout.space
        self.is_discrete = isinstance(self.actions, spaces.Discrete)
        self.obs_size = int(np.prod(self.observations.shape))
        # The numbers that stand for an action in a network or a plan.
        self.action_size = layout.mask_size if self.is_discrete else layout.width

    def read_obs(self, obs: ArrayLike) -> np.ndarray:
        """A checked batch, as (rows, obs_size) float32."""
        array, shape = to_numpy(obs), self.observations.shape
        if array.shape[1:] != shape or not array.ndim:
            raise InputError(f"got obs of shape {array.shape}, where a batch of {shape} is due.")
        return finite(array, "obs").reshape(len(array), self.obs_size)

    def read_actions(self, actions: ArrayLike, rows: int) -> np.ndarray:
        """A checked batch, as the environment would get it: (rows, width) float32."""
        return self.layout.bound(self.layout.flatten(to_numpy(actions), rows)).astype(np.float32)

    def encode(self, flat: np.ndarray) -> np.ndarray:
        """(..., width) actions as the networks take them: one-hot, or the numbers themselves."""
        return flat == self.layout.low + np.arange(self.action_size) if self.is_discrete else flat

    def shape_obs(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(len(flat), *self.observations.shape)


def finite(values: ArrayLike, name: str) -> np.ndarray:
    array = to_numpy(values)
    if array.dtype.kind not in "biuf" or not tree.is_finite(array).all():
        raise InputError(f"{name} must hold finite numbers only.")
    return array.astype(np.float32)
