"""What lies within a Gymnasium vector environment: its wrappers, its masks and its copies."""

from collections.abc import Sequence

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from ppo.interfaces import Info, State, UserCode
from ppo.spaces.actions import ActionLayout
from ppo.utils.nested import Nested, rows
from ppo.vector.build.atari import gives_raw_frames
from ppo.vector.build.factory import attribute_names, layers
from ppo.vector.masks import MASK_KEYS, MASK_METHOD, RELEASED_MASK_KEYS, mask_in, mask_key
from ppo.vector.process_env import ProcessVectorEnv
from ppo.vector.wrapper_state import LearningWrappers

GYMNASIUMS = SyncVectorEnv, AsyncVectorEnv
# By which the statistics in an AsyncVectorEnv's processes are at least known to be there.
SIGNS_OF_LEARNING = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


def vector_layers(envs: VectorEnv) -> list[VectorEnv]:
    """The wrappers from the outside in, and then the vector environment itself."""
    return [envs, *vector_layers(envs.env)] if isinstance(envs, VectorWrapper) else [envs]


def item_of(batch: Nested, i: int) -> Nested:
    """One environment's part of a batch. In an info, a tuple is itself a batch."""
    return batch[i] if isinstance(batch, tuple) else rows(batch, i)


class VectorMasks:
    """Reads masks from a layer's method, or else from each copy's, or else from the infos."""

    def __init__(self, envs: VectorEnv, actions: ActionLayout, released_only: bool) -> None:
        self._actions, self._count, self._released_only = actions, envs.num_envs, released_only
        self._keys = RELEASED_MASK_KEYS if released_only else MASK_KEYS
        searched: Sequence[UserCode] = [envs] if released_only else vector_layers(envs)
        self._layer = next((layer for layer in searched if hasattr(layer, MASK_METHOD)), None)
        self._inner: UserCode = envs.unwrapped
        kinds = GYMNASIUMS if released_only else (*GYMNASIUMS, ProcessVectorEnv)
        # Asking for a missing attribute would shut an AsyncVectorEnv down.
        self._copies_have_method = isinstance(self._inner, kinds) and all(
            self._inner.call("has_wrapper_attr", MASK_METHOD)
        )

    def read(self, info: Info | Sequence[Info]) -> np.ndarray | None:
        convert = self._actions.convert_mask
        if self._layer is not None:
            given = self._layer.action_masks
            return convert(given() if callable(given) else given, (self._count,))
        if self._copies_have_method:
            return np.stack([convert(mask) for mask in self._inner.call(MASK_METHOD)])
        if not (found := self._in_infos(info)):
            return None
        masks = np.ones((self._count, self._actions.mask_size), bool)
        for i, mask in found.items():
            masks[i] = True if mask is None else convert(mask)
        return masks

    def _in_infos(self, info: Info | Sequence[Info]) -> dict[int, Nested]:
        """The masks of the environments that have one."""
        if key := mask_key(info, self._keys):
            batched: Nested = info
            present = np.flatnonzero(batched.get(f"_{key}", np.ones(self._count))).tolist()
            return {i: item_of(batched[key], i) for i in present}
        if self._released_only or not isinstance(info, list | tuple):
            return {}
        keys = self._keys
        return {i: mask_in(one, keys) for i, one in enumerate(info) if mask_key(one, keys)}


class InnerCopies:
    """The copies at the heart of a vector environment, as far as they can be reached."""

    def __init__(self, envs: VectorEnv) -> None:
        self._inner: UserCode = envs.unwrapped
        self.stepper = self._inner.stepper if isinstance(self._inner, ProcessVectorEnv) else None
        self._envs = self._inner.envs if isinstance(self._inner, SyncVectorEnv) else []
        self._wrappers = [LearningWrappers(layers(env)) for env in self._envs]
        self._out_of_reach: State = {}
        if isinstance(self._inner, AsyncVectorEnv):
            for attribute, name in SIGNS_OF_LEARNING.items():
                if any(self._inner.call("has_wrapper_attr", attribute)):
                    self._out_of_reach[name] = None

    @property
    def give_raw_frames(self) -> bool:
        if self.stepper:
            return self.stepper.env_info.raw_atari_frames
        return any(map(gives_raw_frames, self._envs))

    @property
    def learn(self) -> bool:
        if self.stepper:
            return self.stepper.env_info.wrappers_learn
        return any(self._wrappers) or bool(self._out_of_reach)

    def wrapper_state(self) -> list[State]:
        if self.stepper:
            return self.stepper.wrapper_state()["copies"]
        states = [wrappers.state() for wrappers in self._wrappers]
        return states or [self._out_of_reach] * self._inner.num_envs

    def load_wrapper_state(self, states: list[State]) -> None:
        if self.stepper:
            self.stepper.load_wrapper_state({"copies": states})
        for wrappers, state in zip(self._wrappers, states, strict=False):
            wrappers.load(state)

    def freeze_wrappers(self, frozen: bool) -> None:
        if self.stepper:
            self.stepper.freeze_wrappers(frozen)
        for wrappers in self._wrappers:
            wrappers.freeze(frozen)

    def rewind_wrappers(self) -> None:
        for wrappers in self._wrappers:
            wrappers.rewind()

    def names_in_place_of(self, name: str) -> set[str] | None:
        if self.stepper:
            return self.stepper.names_in_place_of(name)
        if not isinstance(self._inner, GYMNASIUMS):  # its own `set_attr` knows what it means
            return None
        if any(self._inner.call("has_wrapper_attr", name)):
            return None
        return attribute_names(self._envs[0]) if self._envs else set(self._inner.call("__dir__")[0])
