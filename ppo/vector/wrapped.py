"""Wrappers for single environments, and a time limit, around the copies of a whole."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from ppo.errors import InputError, RunError, notice_once, user_code
from ppo.interfaces import Action, Info, Observation, State
from ppo.utils.nested import map_leaves
from ppo.vector.batched import BatchedStepper
from ppo.vector.buffer import Flags, StepBuffer
from ppo.vector.foreign import ForeignStepper
from ppo.vector.making.factory import EnvFactory, layers, time_limit
from ppo.vector.making.old_gym import Step, five_values
from ppo.vector.masks import GIVEN, MASK_KEYS, MASK_METHOD

FRAMES_FOR_A_LAYER = 3  # that one wrapper's `step` may put on Python's stack
OF_ENDINGS = "final_obs", "final_info"


class WrappedStepper(ForeignStepper):
    def __init__(self, inner: BatchedStepper, factory: EnvFactory) -> None:
        if inner.env_info.agents:
            raise InputError("these games are made: give them their wrappers and time limit there.")
        if inner.on_tensors:
            notice_once(
                "note: for its wrappers or time limit, the simulator is stepped on the host."
            )
        with user_code("wrapping the copies"):
            copies = WrappedCopies(inner, factory)
        limits = time_limit(copies.envs[0]), inner.env_info.time_limit
        self._inner, self.device = inner, inner.device
        super().__init__(copies, min(filter(None, limits), default=None), factory.limits)
        self.env_info.observations.left_out += inner.env_info.observations.left_out
        kept = getattr(self.env_info.observations.space, "spaces", ())
        self.env_info = self.env_info._replace(
            wrappers_learn=self.env_info.wrappers_learn or inner.env_info.wrappers_learn,
            privileged_keys=tuple(key for key in inner.env_info.privileged_keys if key in kept),
        )

    def step(
        self,
        actions: np.ndarray,
        buffer: StepBuffer,
        t: int,
        infos: bool = False,
        only: Flags = None,
    ) -> None:
        self.resetting = self.envs.is_waiting | self.envs.is_resetting()
        self._inner.step_count = self.step_count
        super().step(actions, buffer, t, infos, only)

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        if name == "render" or not self.envs.envs[0].has_wrapper_attr(name):
            return self._inner.call(name, args, kwargs)
        found = [env.get_wrapper_attr(name) for env in self.envs.envs]
        return [one(*args, **kwargs) if callable(one) else one for one in found]

    def get_attr(self, name: str) -> list[Any]:
        if isinstance(self._inner, ForeignStepper) and not self.envs.envs[0].has_wrapper_attr(name):
            return self._inner.get_attr(name)
        return self.call(name, (), {})

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        pairs = zip(self.envs.envs, values, strict=True)
        taken = [env.set_wrapper_attr(name, value, force=False) for env, value in pairs]
        if not all(taken):
            self._inner.set_attr(name, values)

    def scoring(self) -> AbstractContextManager[None]:
        return self._inner.scoring()

    def wrapper_state(self) -> State:
        state = super().wrapper_state()
        if not self._inner.env_info.wrappers_learn:
            return state
        within = self._inner.wrapper_state()
        pairs = zip(within["copies"], state["copies"], strict=True)
        return within | {"copies": [theirs | ours for theirs, ours in pairs]}

    def load_wrapper_state(self, state: State) -> None:
        super().load_wrapper_state(state)
        if self._inner.env_info.wrappers_learn:
            self._inner.load_wrapper_state(state)

    def freeze_wrappers(self, frozen: bool) -> None:
        super().freeze_wrappers(frozen)
        if self._inner.env_info.wrappers_learn:
            self._inner.freeze_wrappers(frozen)


class WrappedCopies(VectorEnv):
    """Each copy's wrappers are around a `_Copy`, and the whole steps once they all have acted.

    A whole can't be told to reset one copy. So one whose episode a wrapper has ended waits, as do
    those that end after it, and when all wait all are reset. The steps between are not valid.
    """

    def __init__(self, inner: BatchedStepper, factory: EnvFactory) -> None:
        self.inner, self.num_envs = inner, inner.num_envs
        self.envs = [factory.finish(_Copy(self, i)) for i in range(self.num_envs)]
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = inner.env_info.metadata | {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.render_mode = inner.env_info.render_mode
        self.is_waiting = np.zeros(self.num_envs, bool)
        self._has_masks = self.envs[0].has_wrapper_attr(MASK_METHOD)
        self._turn: int | None = None  # the copy that may step now
        depth = (2 + FRAMES_FOR_A_LAYER * len(layers(self.envs[0]))) * self.num_envs
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + depth))

    def is_resetting(self) -> np.ndarray:
        """The copies whose next step in the whole only resets them."""
        flags = self.inner.resetting
        return np.zeros(self.num_envs, bool) if flags is None else flags.copy()

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Any]:
        seeds = [seed if seed is None else seed + i for i in range(self.num_envs)]
        self._buffer, self._row = self.inner.new_buffer(0), 0
        self.inner.reset(self._buffer, seeds, options)
        self.is_waiting[:] = False
        firsts = [env.reset(seed=one) for env, one in zip(self.envs, seeds, strict=True)]
        return self._batch(*zip(*firsts, strict=True))

    def step(self, actions: Action) -> Step:
        self._given = list(iterate(self.action_space, actions))
        self._was_resetting = self.is_resetting()
        self._flat = np.tile(self.inner.env_info.actions.offset, (self.num_envs, 1)).astype(float)
        self._steps: dict[int, Step] = {}
        try:
            self._step_from(0)
        except _Failure as failure:
            raise failure.args[0] from failure.args[0].__cause__
        steps = [self._steps[i] for i in range(self.num_envs)]
        obs, rewards, terminated, truncated, infos = map(list, zip(*steps, strict=True))
        ended = np.logical_or(terminated, truncated)
        endings = {
            i: {"final_obs": _own(obs[i]), "final_info": infos[i]}
            for i in np.flatnonzero(ended).tolist()
        }
        if self.is_waiting.any() or (ended & ~self._buffer.dones[0]).any():
            self.is_waiting |= ended
        if self.is_waiting.all():
            batch, infos = self.reset()
        else:
            is_resetting = self.is_resetting()
            for i in endings:
                obs[i], infos[i] = (obs[i], {}) if is_resetting[i] else self.envs[i].reset()
            batch, infos = self._batch(obs, infos)
        infos = [info | endings.get(i, {}) for i, info in enumerate(infos)]
        return batch, rewards, terminated, truncated, infos

    def state_of(self, i: int) -> tuple[Observation, Info]:
        """What the whole shows of copy i now."""
        buffer, row = self._buffer, self._row
        info = {k: v for k, v in buffer.events.infos.get(i, {}).items() if k not in OF_ENDINGS}
        if buffer.events.masked & GIVEN:
            info[MASK_KEYS[0]] = buffer.masks[row, i]
        return self._nest([leaf[row, i] for leaf in buffer.obs]), info

    def step_copy(self, i: int, action: Action) -> Step:
        """It returns only when the others' wrappers have acted, so it runs those in between."""
        if self._turn != i:
            raise _out_of_step()
        layout = self.inner.env_info.actions
        self._flat[i] = layout.flatten(map_leaves(lambda x: np.asarray(x)[None], action), 1)[0]
        self._step_from(i + 1)
        buffer, (obs, info) = self._buffer, self.state_of(i)
        if i in self._last:
            obs, info = self._nest(self._last[i]), buffer.events.step_info(i)
        reward, terminated, truncated, _ = (column[0, i].item() for column in buffer.outcomes)
        return obs, reward, terminated, truncated, info

    def _step_from(self, i: int) -> None:
        try:
            if i == self.num_envs:
                self._step_whole()
            elif self._was_resetting[i]:
                self._step_from(i + 1)
                obs, info = self.envs[i].reset()
                self._steps[i] = obs, 0.0, False, False, info
            else:
                self._turn = i
                self._steps[i] = five_values(self.envs[i].step(self._given[i]))
                if self._turn is not None:
                    raise _out_of_step()
        except Exception as error:
            raise _Failure(error) from None

    def _step_whole(self) -> None:
        self._turn, states = None, [array[self._row] for array in self._buffer.states]
        self._buffer, self._row = self.inner.next_buffer(states, 1), 1
        self.inner.step(self.inner.env_info.actions.bound(self._flat), self._buffer, 0, True)
        self._last = {ending.env: ending.obs for ending in self._buffer.events.endings}

    def _nest(self, leaves: list[np.ndarray]) -> Observation:
        return self.inner.env_info.observations.nest([leaf.copy() for leaf in leaves])

    def _batch(self, obs: Sequence[Observation], infos: Sequence[Info]) -> tuple[Any, list[Info]]:
        space, each = self.single_observation_space, [dict(info or {}) for info in infos]
        for i in np.flatnonzero(~self.is_resetting()) if self._has_masks else ():
            each[i][MASK_KEYS[0]] = self.envs[i].get_wrapper_attr(MASK_METHOD)()
        empty: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, obs, empty), each

    def close_extras(self, **kwargs: object) -> None:
        for env in getattr(self, "envs", ()):
            env.close()


class _Copy(gym.Env):
    def __init__(self, whole: WrappedCopies, i: int) -> None:
        self._whole, self._i, info = whole, i, whole.inner.env_info
        self.observation_space, self.action_space = info.observations.space, info.actions.space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        return self._whole.state_of(self._i)

    def step(self, action: Action) -> Step:
        return self._whole.step_copy(self._i, action)


class _Failure(BaseException):
    """Carries an error past the other copies' wrappers, and keeps them out of its traceback."""


def _own(obs: Observation) -> Observation:
    return map_leaves(np.array, obs)


def _out_of_step() -> RunError:
    return RunError(
        "a wrapper takes more or fewer steps than it is given, but these copies step together.\n"
        "Put it around each copy as that is made, or use --backend subprocess."
    )
