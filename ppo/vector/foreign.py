"""Any other Gymnasium vector environment, in any autoreset mode, as a stepper."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray

from ppo.errors import InputError, RunError, notice_once
from ppo.interfaces import Info, Observation, State
from ppo.spaces.tree import as_numbers
from ppo.utils.nested import Nested
from ppo.vector.buffer import Ending, Flags, StepBuffer
from ppo.vector.build.simulators import has_tensors
from ppo.vector.foreign_layers import InnerCopies, VectorMasks, item_of, vector_layers
from ppo.vector.infos import numbers_in, row_of
from ppo.vector.masks import IN_NEWER_PLACE, IN_RELEASED_PLACE, as_masks, mask_leaf
from ppo.vector.stepper import BaseStepper, Seeds, info_of, watching
from ppo.vector.wrapper_state import LearningWrappers

# Bookkeeping that EnvPool and ALE put in every info.
NOT_METRICS = frozenset({"env_id", "elapsed_step", "players/env_id"})
ALL = slice(None)
OUTCOMES = "rewards", "terminated flags", "truncated flags"

WHO = "the vector environment"


class ForeignStepper(BaseStepper):
    can_pause = False

    def __init__(self, envs: Any, time_limit: int | None = None) -> None:
        self.envs = envs
        self.num_envs = self.total_envs = envs.num_envs
        steps_all = getattr(envs, "batch_size", 0) in (0, envs.num_envs)
        if getattr(envs, "is_async", False) or not steps_all:
            raise InputError("the vector environment must step all its copies: unset batch_size.")
        self.mode = autoreset_mode(envs)
        spaces = envs.single_observation_space, envs.single_action_space
        self._copies, self._wrappers = InnerCopies(envs), LearningWrappers(vector_layers(envs))
        self.env_info = info_of(envs, *spaces, time_limit)._replace(
            wrappers_learn=bool(self._wrappers) or self._copies.learn,
            raw_atari_frames=self._copies.give_raw_frames
            and spaces[0].shape == envs.unwrapped.single_observation_space.shape,
        )
        self._resetting: list[int] = []  # those whose next step only resets them
        self.use_released_masks_only(False)

    def reset(
        self, buffer: StepBuffer, seeds: Seeds, options: Info | None = None, only: Flags = None
    ) -> None:
        with watching(WHO, "in reset()"):
            self._wrappers.rewind()
            self._copies.rewind_wrappers()
            # EnvPool takes its seed when it is made, and warns of one given here.
            seed = None if "envpool" in type(self.envs).__name__.lower() else seeds[0]
            obs, info = self.envs.reset(seed=seed, **({"options": options} if options else {}))
            self._resetting = []
            if has_tensors(obs):
                notice_once(
                    "note: this vector environment returns tensors, but is stepped through NumPy, "
                    f"in the autoreset mode {self.mode.value}. To step it as a simulator on "
                    "tensors, pass a function of num_envs that makes it."
                )
            self._write_state(obs, info, buffer, 0)
        buffer.events.infos = {i: row_of(info, i, self.num_envs) for i in range(self.num_envs)}

    def step(
        self, actions: NDArray, buffer: StepBuffer, t: int, infos: bool = False, only: Flags = None
    ) -> None:
        self.ticks += 1
        try:  # not `_watching`, which costs a tenth of a quick step
            self._step(actions, buffer, t, infos)
        except Exception:
            with watching(WHO, f"at {self.moment(self.ticks)}"):
                raise

    def _step(self, actions: np.ndarray, buffer: StepBuffer, t: int, infos: bool) -> None:
        n = self.num_envs
        obs, *outcome, info = self.envs.step(self.env_info.actions.to_batch(actions))
        for array, values, name in zip(buffer.outcomes, outcome, OUTCOMES, strict=False):
            array[t] = as_numbers(values, (n,), name)
        for i in self._resetting:
            buffer.rewards[t, i] = buffer.terminated[t, i] = buffer.truncated[t, i] = 0
            buffer.invalid[t, i] = True
        done = buffer.terminated[t] | buffer.truncated[t]
        ended = done.nonzero()[0].tolist()
        self._write_state(obs, info, buffer, t + 1)
        for i in range(n if infos else 0):
            buffer.events.keep_info(i, row_of(info, i, n))
        for i in ended:
            self._end_episode(i, info, buffer, t)
        if self.mode == AutoresetMode.NEXT_STEP:
            self._resetting = ended
            if self._masked:  # the action that answers a last state is ignored
                buffer.masks[t + 1, done] = True
        elif self.mode == AutoresetMode.DISABLED and ended:
            obs, first_info = self.envs.reset(options={"reset_mask": done.copy()})
            self._write_state(obs, first_info, buffer, t + 1, done)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        with watching(WHO, f"in {name}"):
            if name == "render":
                return list(self.envs.render())
            return list(self._method("call")(name, *args, **kwargs))

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        if self._copies.stepper:  # past ProcessVectorEnv's own method, which may warn
            self._copies.stepper.set_attr(name, values)
        else:
            self._method("set_attr")(name, list(values))

    def names_in_place_of(self, name: str) -> set[str] | None:
        return self._copies.names_in_place_of(name)

    def use_released_masks_only(self, only: bool) -> None:
        self._masks, self._masked = VectorMasks(self.envs, self.env_info.actions, only), 0
        self._mask_leaf = (
            None if only else mask_leaf(self.env_info.observations, self.env_info.actions)
        )

    def wrapper_state(self) -> State:
        with watching(WHO, "in a wrapper's state_dict()"):
            return {"copies": self._copies.wrapper_state(), "vector": self._wrappers.state()}

    def load_wrapper_state(self, state: State) -> None:
        with watching(WHO, "in a wrapper's load_state_dict()"):
            self._copies.load_wrapper_state(state["copies"])
            self._wrappers.load(state["vector"])

    def freeze_wrappers(self, frozen: bool) -> None:
        self._copies.freeze_wrappers(frozen)
        self._wrappers.freeze(frozen)

    def close(self) -> None:
        self.envs.close()

    def _method(self, name: str) -> Callable[..., Sequence[object]]:
        if not hasattr(self.envs.unwrapped, name):
            raise RunError(f"{type(self.envs.unwrapped).__name__} has no {name}().")
        return getattr(self.envs.unwrapped, name)

    def _end_episode(self, i: int, info: Info, buffer: StepBuffer, t: int) -> None:
        if self.mode == AutoresetMode.SAME_STEP:
            is_batched = isinstance(info, dict)  # and not a list, as from DictInfoToList
            ended: Nested = info if is_batched else info[i]
            if "final_obs" not in ended:
                raise InputError("no info['final_obs'], which same-step autoreset needs,")
            leaves = self.env_info.observations.leaves
            final = item_of(ended["final_obs"], i) if is_batched else ended["final_obs"]
            values = self.env_info.observations.convert(final)
            last = [v.astype(leaf.dtype) for leaf, v in zip(leaves, values, strict=True)]
            last_info: Info = ended.get("final_info", ended)
            row = row_of(last_info, i, self.num_envs) if is_batched else dict(last_info)
        else:
            last = [leaf[t + 1, i, ...].copy() for leaf in buffer.obs]
            row = row_of(info, i, self.num_envs)
        if i in buffer.events.step_infos:
            buffer.events.step_infos[i][-1] = row
        numbers = {k: v for k, v in numbers_in(row).items() if k not in NOT_METRICS}
        buffer.events.endings.append(Ending(t, i, last, numbers))

    def _write_state(
        self,
        obs: Observation,
        info: Info,
        buffer: StepBuffer,
        row: int,
        envs: NDArray | slice = ALL,
    ) -> None:
        batch = (self.num_envs,)
        leaves = self.env_info.observations.convert(obs, batch)
        for array, values in zip(buffer.obs, leaves, strict=True):
            array[row, envs] = values[envs]
        masks = self._masks.read(info) if self.env_info.actions.mask_size else None
        if masks is None and self._mask_leaf is not None:
            masks = as_masks(leaves[self._mask_leaf])
        if masks is not None:
            if not self._masked:
                is_newer = VectorMasks(self.envs, self.env_info.actions, True).read(info) is None
                self._masked = IN_NEWER_PLACE if is_newer else IN_RELEASED_PLACE
            buffer.masks[row, envs] = masks[envs]
        buffer.events.masked = self._masked


def autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    # The attribute comes first: ALE writes its mode into a dict shared by all vector classes.
    if mode := getattr(envs.unwrapped, "autoreset_mode", None):
        return AutoresetMode(mode)
    if envs.metadata is VectorEnv.metadata:
        return AutoresetMode.NEXT_STEP
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
