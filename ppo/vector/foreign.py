"""Any other Gymnasium vector environment, in any autoreset mode, as a stepper."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from numpy.typing import NDArray

from ppo.errors import InputError, RunError, notice_once
from ppo.interfaces import Info, Observation, State, UserCode
from ppo.spaces.padded import Limits
from ppo.spaces.tree import as_numbers
from ppo.utils.nested import Nested, rows
from ppo.vector.batched import ALL, BatchedStepper, autoreset_mode
from ppo.vector.buffer import Ending, Flags, StepBuffer
from ppo.vector.env_info import info_of
from ppo.vector.infos import numbers_in, row_of
from ppo.vector.making.atari import gives_raw_frames
from ppo.vector.making.factory import attribute_names, layers
from ppo.vector.making.simulators import has_tensors
from ppo.vector.masks import MASK_METHOD, MaskFinder, mask_in, mask_key
from ppo.vector.process_env import ProcessVectorEnv
from ppo.vector.stepper import Seeds, Stepper
from ppo.vector.vec_env import FromVecEnv
from ppo.vector.wrapper_state import LearningWrappers

# Bookkeeping that EnvPool and ALE put in every info.
NOT_METRICS = frozenset({"env_id", "elapsed_step", "players/env_id"})
OUTCOMES = "rewards", "terminated flags", "truncated flags"
GYMNASIUMS = SyncVectorEnv, AsyncVectorEnv
# By which the statistics in another's processes are at least known to be there.
SIGNS_OF_LEARNING = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


class ForeignStepper(BatchedStepper):
    who = "the vector environment"

    def __init__(
        self, envs: Any, time_limit: int | None = None, limits: Limits | None = None
    ) -> None:
        self.envs, inner = envs, envs.unwrapped
        self.num_envs = self.total_envs = envs.num_envs
        steps_all = getattr(envs, "batch_size", 0) in (0, envs.num_envs)
        if getattr(envs, "is_async", False) or not steps_all:
            raise InputError("the vector environment must step all its copies: unset batch_size.")
        declared = getattr(inner, "autoreset_mode", None)
        self.mode = autoreset_mode(declared, envs.metadata, AutoresetMode.NEXT_STEP)
        self._wrappers = LearningWrappers(_vector_layers(envs))
        self._copies: Stepper | InnerCopies
        if isinstance(inner, ProcessVectorEnv):
            self._copies, within = inner.stepper, inner.stepper.env_info
            learn, are_raw = within.wrappers_learn, within.raw_atari_frames
        else:
            self._copies = copies = InnerCopies(inner)
            learn, are_raw = copies.learn, any(map(gives_raw_frames, copies.envs))
        self._mask_layer = next((x for x in _vector_layers(envs) if hasattr(x, MASK_METHOD)), None)
        # Asking for a missing attribute would shut an AsyncVectorEnv down.
        can_ask = isinstance(inner, (*GYMNASIUMS, ProcessVectorEnv))
        self._is_envpool = "envpool" in type(envs).__name__.lower()
        # Other classes ignore a `reset_mask`, and some vector wrappers refuse one.
        self.can_cut = self._is_envpool or (can_ask and envs is inner)
        self._copies_give_masks = can_ask and all(inner.call("has_wrapper_attr", MASK_METHOD))
        seen = envs.single_observation_space
        info = info_of(envs, seen, envs.single_action_space, time_limit, limits, self._first_mask)
        self.env_info = info._replace(
            wrappers_learn=learn or bool(self._wrappers),
            raw_atari_frames=are_raw and seen.shape == inner.single_observation_space.shape,
        )
        self.masks = MaskFinder(info.observations, info.actions, self._masks_in)

    def _first_mask(self) -> Nested:
        learned = self.wrapper_state()
        _, info = self.envs.reset(seed=None)
        self.load_wrapper_state(learned)
        if self._mask_layer is not None:
            masks = getattr(self._mask_layer, MASK_METHOD)
            return (masks() if callable(masks) else masks)[0]
        if self._copies_give_masks:
            return self.envs.unwrapped.call(MASK_METHOD)[0]
        return mask_in(row_of(info, 0, self.num_envs))

    def reset(
        self, buffer: StepBuffer, seeds: Seeds, options: Info | None = None, only: Flags = None
    ) -> None:
        with self.watching("in reset()"):
            self._wrappers.rewind()
            if isinstance(self._copies, InnerCopies):  # our own copies do so by themselves
                self._copies.rewind_wrappers()
            # EnvPool takes its seed when it is made, and warns of one given here.
            seed = None if self._is_envpool else seeds[0]
            obs, info = self.envs.reset(seed=seed, **({"options": options} if options else {}))
            self.resetting = None
            if has_tensors(obs):
                notice_once(
                    "note: this vector environment returns tensors, but is stepped through NumPy, "
                    f"in the autoreset mode {self.mode.value}. To step it as a simulator on "
                    "tensors, pass a function of num_envs that makes it."
                )
            self._observe(obs, info, buffer, 0)
        buffer.events.infos = {i: row_of(info, i, self.num_envs) for i in range(self.num_envs)}

    def step(
        self, actions: NDArray, buffer: StepBuffer, t: int, infos: bool = False, only: Flags = None
    ) -> None:
        self.step_count += 1
        try:  # not inside `watching`, which costs a tenth of a quick step
            self._step(actions, buffer, t, infos, only)
        except Exception:
            with self.watching(f"at {self.describe_step(self.step_count)}"):
                raise

    def _step(
        self, actions: np.ndarray, buffer: StepBuffer, t: int, infos: bool, only: Flags
    ) -> None:
        n = self.num_envs
        obs, *outcome, info = self.envs.step(self.env_info.actions.to_batch(actions))
        outcome = [as_numbers(x, (n,), name) for x, name in zip(outcome, OUTCOMES, strict=False)]
        self._observe(obs, info, buffer, t + 1)
        ended = self.write_outcome(buffer, t, outcome)
        for i in (range(n) if only is None else only.nonzero()[0].tolist()) if infos else ():
            buffer.events.keep_info(i, row_of(info, i, n))
        finished = (ended if only is None else ended & only).nonzero()[0].tolist()
        endings = [self._ending(i, info, buffer, t) for i in finished]
        buffer.events.endings += endings
        if self.mode is AutoresetMode.DISABLED and ended.any():
            obs, first_info = self.envs.reset(options={"reset_mask": ended.copy()})
            self._observe(obs, first_info, buffer, t + 1, ended)
        if only is not None:
            self.show_last(endings, buffer)

    def cut(self, buffer: StepBuffer, only: np.ndarray) -> None:
        with self.watching("in reset()"):
            if self._is_envpool:  # which returns the rows of those copies alone
                obs, info = rows(self.envs.reset(np.flatnonzero(only)), only.cumsum() - 1)
            else:
                obs, info = self.envs.reset(options={"reset_mask": only.copy()})
            self._observe(obs, info, buffer, buffer.length, only)
        buffer.void(buffer.length - 1, only)

    def _observe(
        self, obs: Observation, info: Info, buffer: StepBuffer, row: int, envs: Nested = ALL
    ) -> None:
        batch = (self.num_envs,)
        leaves = self.env_info.observations.convert(obs, batch)
        method = self._ask_copies_for_masks if self._copies_give_masks else None
        masks = self.masks.find(getattr(self._mask_layer, MASK_METHOD, method), info, leaves)
        if masks is not None:
            masks = self.env_info.actions.convert_mask(masks, batch)
        self.write_state(buffer, row, leaves, masks, envs)

    def _ask_copies_for_masks(self) -> np.ndarray:
        return self._stacked_masks(dict(enumerate(self.envs.unwrapped.call(MASK_METHOD))))

    def _masks_in(self, info: Nested) -> np.ndarray | None:
        """From a dict of batches, or from a list such as `DictInfoToList` gives."""
        found = {}
        if key := mask_key(info):
            present = np.flatnonzero(info.get(f"_{key}", np.ones(self.num_envs))).tolist()
            found = {i: _item_of(info[key], i) for i in present}
        elif isinstance(info, (list, tuple)):
            found = {i: mask_in(one) for i, one in enumerate(info) if mask_key(one)}
        return self._stacked_masks(found) if found else None

    def _stacked_masks(self, found: Mapping[int, Nested]) -> np.ndarray:
        actions = self.env_info.actions
        masks = np.ones((self.num_envs, actions.mask_size), bool)
        for i, mask in found.items():
            masks[i] = True if mask is None else actions.convert_mask(mask)
        return masks

    def _ending(self, i: int, info: Info, buffer: StepBuffer, t: int) -> Ending:
        if self.mode is AutoresetMode.SAME_STEP:
            is_batched = isinstance(info, dict)
            ended: Nested = info if is_batched else info[i]
            if "final_obs" not in ended:
                raise InputError("no info['final_obs'], which same-step autoreset needs,")
            final = _item_of(ended["final_obs"], i) if is_batched else ended["final_obs"]
            last = self._last_leaves(final, buffer, t, i)
            last_info: Info = ended.get("final_info", ended)
            row = row_of(last_info, i, self.num_envs) if is_batched else dict(last_info)
        else:
            last = [leaf[t + 1, i, ...].copy() for leaf in buffer.obs]
            row = row_of(info, i, self.num_envs)
        if i in buffer.events.step_infos:
            buffer.events.step_infos[i][-1] = row
        numbers = {k: v for k, v in numbers_in(row).items() if k not in NOT_METRICS}
        return Ending(t, i, last, numbers)

    def _last_leaves(self, final: Observation, buffer: StepBuffer, t: int, i: int) -> list[NDArray]:
        """Where the last observation is unknown, the one before it stands in."""
        if final is not None:
            pairs = zip(buffer.obs, self.env_info.observations.convert(final), strict=True)
            return [values.astype(leaf.dtype) for leaf, values in pairs]
        if i in buffer.events.step_infos or not buffer.terminated[t, i]:
            notice_once(
                "note: the vector environment gives no terminal_observation, so the observation "
                "before stands in for it, at a time limit and in a recorded episode."
            )
        return [leaf[t, i, ...].copy() for leaf in buffer.obs]

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        with self.watching(f"in {name}"):
            if name == "render":
                return list(self.envs.render())
            return list(_method(self.envs.unwrapped, "call")(name, *args, **kwargs))

    def get_attr(self, name: str) -> list[Any]:
        if not isinstance(self.envs, FromVecEnv):  # which alone tells this from a call
            return self.call(name, (), {})
        with self.watching(f"in {name}"):
            return self.envs.get_attr(name)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        self._copies.set_attr(name, values)

    def names_in_place_of(self, name: str) -> set[str] | None:
        return self._copies.names_in_place_of(name)

    def wrapper_state(self) -> State:
        with self.watching("in a wrapper's state_dict()"):
            return self._copies.wrapper_state() | {"vector": self._wrappers.state()}

    def load_wrapper_state(self, state: State) -> None:
        with self.watching("in a wrapper's load_state_dict()"):
            self._copies.load_wrapper_state(state)
            self._wrappers.load(state["vector"])

    def freeze_wrappers(self, frozen: bool) -> None:
        self._copies.freeze_wrappers(frozen)
        self._wrappers.freeze(frozen)

    def close(self) -> None:
        self.envs.close()


class InnerCopies:
    """The copies inside a vector environment that isn't ours, as far as they can be reached."""

    def __init__(self, inner: UserCode) -> None:
        envs: Any = vars(inner).get("envs")
        is_each = isinstance(envs, list) and len(envs) == inner.num_envs
        self._inner = inner
        self.envs = envs if is_each and all(isinstance(env, gym.Env) for env in envs) else []
        self._wrappers = [LearningWrappers(layers(env)) for env in self.envs]
        self._is_remote = isinstance(inner, AsyncVectorEnv) or bool(vars(inner).get("remotes"))
        signs = SIGNS_OF_LEARNING.items() if self._is_remote else ()
        self._out_of_reach = {name: None for sign, name in signs if self._any_has(sign)}
        self.learn = any(self._wrappers) or bool(self._out_of_reach)

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        _method(self._inner, "set_attr")(name, list(values))

    def names_in_place_of(self, name: str) -> set[str] | None:
        # Any other's own `set_attr` knows what a name means.
        can_ask = isinstance(self._inner, (*GYMNASIUMS, FromVecEnv))
        if not (can_ask and (self.envs or self._is_remote)) or self._any_has(name):
            return None
        return attribute_names(self.envs[0]) if self.envs else set(self._inner.call("__dir__")[0])

    def wrapper_state(self) -> State:
        states = [wrappers.state() for wrappers in self._wrappers]
        return {"copies": states or [self._out_of_reach] * self._inner.num_envs}

    def load_wrapper_state(self, state: State) -> None:
        for wrappers, own in zip(self._wrappers, state["copies"], strict=False):
            wrappers.load(own)

    def freeze_wrappers(self, frozen: bool) -> None:
        for wrappers in self._wrappers:
            wrappers.freeze(frozen)

    def rewind_wrappers(self) -> None:
        for wrappers in self._wrappers:
            wrappers.rewind()

    def _any_has(self, name: str) -> bool:
        return any(self._inner.call("has_wrapper_attr", name))


def _vector_layers(envs: VectorEnv) -> list[VectorEnv]:
    """The wrappers from the outside in, and then the vector environment itself."""
    return [envs, *_vector_layers(envs.env)] if isinstance(envs, VectorWrapper) else [envs]


def _method(envs: VectorEnv, name: str) -> Callable[..., Sequence[object]]:
    if not hasattr(envs, name):
        raise RunError(f"{type(getattr(envs, 'source', envs)).__name__} has no {name}().")
    return getattr(envs, name)


def _item_of(batch: Nested, i: int) -> Nested:
    """One environment's part of a batch. In an info, a tuple is itself a batch."""
    return batch[i] if isinstance(batch, tuple) else rows(batch, i)
