"""Copies of an environment, stepped one after another in this process."""

import atexit
import contextlib
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ppo.errors import InputError, RunError, blame, describe, notice
from ppo.interfaces import Action, Info, Observation
from ppo.spaces.tree import as_numbers
from ppo.utils.seeds import derive_seed
from ppo.vector.adapter import Adapter
from ppo.vector.buffer import NUMBER, Ending, Flags, History, StepBuffer, own_info
from ppo.vector.env_info import EnvInfo, agreed, check_rollout_size, info_of
from ppo.vector.infos import numbers_in
from ppo.vector.making.atari import gives_raw_frames
from ppo.vector.making.factory import EnvFactory, layers, time_limit
from ppo.vector.making.old_gym import five_values
from ppo.vector.masks import MASK_KEYS, MaskFinder, mask_in, mask_key
from ppo.vector.replay.env_copy import EnvCopy
from ppo.vector.status import BUILD, CALL, CLOSING, RESET, STEP, Status
from ppo.vector.stepper import Seeds, Stepper

REPLAY_SECONDS = 60
FLAG = (bool, np.bool_)
PLAIN_REWARDS = frozenset({float, int, np.float64, np.float32, np.int64})
SINGULAR, PLURAL = MASK_KEYS


class CrashError(RunError):
    """An environment raised, died or hung. Unlike bad data, a rebuild may cure it."""


@dataclass(frozen=True)
class EnvShard:
    """Which copies a group holds, and how they are made."""

    factory: EnvFactory
    envs: slice
    total: int
    seed: int | None
    rollout_length: int | None = None  # that memory must have room for

    def restart_seed(self, env: int, step: int) -> int:
        return derive_seed(self.seed, "restart", env, step)


class EnvGroup(Stepper):
    def __init__(self, shard: EnvShard, status: Status) -> None:
        self.shard, self.status, self.total_envs = shard, status, shard.total
        self.first, self.num_envs = shard.envs.start, shard.envs.stop - shard.envs.start
        self._attributes: dict[str, Sequence[object]] = {}
        self._everyone = list(range(self.num_envs))
        self.copies: list[EnvCopy] = []
        _groups.add(self)
        try:
            self.copies.append(self._build(0))
            first = self._info_of(0)
            if shard.rollout_length:
                check_rollout_size(first, shard.total, shard.rollout_length)
            for i in self._everyone[1:]:
                self.copies.append(self._build(i))
            self._refuse_shared_instances()
            self.env_info = agreed([first, *map(self._info_of, self._everyone[1:])])
        except BaseException:
            self.close()
            raise
        observations = self.env_info.observations
        self._masks = MaskFinder(observations, self.env_info.actions)
        leaf = observations.leaves[0]
        # The shape and dtype of an observation that needs no converting.
        self._usual: tuple[object, object] = (None, None)
        if not observations.is_nested:
            self._usual = leaf.shape, np.dtype(leaf.dtype.type)

    def reset(
        self, buffer: StepBuffer, seeds: Seeds, options: Info | None = None, only: Flags = None
    ) -> None:
        if not self._masks.found:  # a worker's shared buffer begins as zeros
            buffer.masks[:] = True
        for i in self._chosen(only):
            buffer.events.infos[i] = own_info(self._begin_episode(i, buffer, 0, seeds[i], options))
        buffer.events.masked = self._masks.found

    def step(
        self, actions: NDArray, buffer: StepBuffer, t: int, infos: bool = False, only: Flags = None
    ) -> None:
        self._step(self.env_info.actions.to_list(actions), actions, buffer, t, infos, only)

    def stepping(self, buffer: StepBuffer, infos: bool) -> Callable[[int], None]:
        listed = self.env_info.actions.listing(buffer.actions)
        return lambda t: self._step(listed(t), None, buffer, t, infos, None)

    def _step(
        self,
        each: Sequence[Action],
        actions: NDArray | None,
        buffer: StepBuffer,
        t: int,
        infos: bool,
        only: Flags,
    ) -> None:
        """`each` copy's action. For a message they are also flat, or else the buffer's own."""
        status, copies, first = self.status, self.copies, t * self.num_envs
        if status.stop:
            raise RunError("stopped by the parent")
        status.step = self.step_count = self.step_count + 1
        rewards, observations, size = buffer.end_to_end
        shape, dtype = (None, None) if self._masks.found else self._usual
        status.phase = STEP
        for i in self._everyone if only is None else self._chosen(only):
            status.env = i
            try:
                result = copies[i].step(each[i])
            except (Exception, SystemExit) as error:
                self._recover(i, error, self._action(i, actions, buffer, t), buffer, t)
                continue
            # Nearly every step is tidy and in mid-episode. A function call here would cost a
            # tenth of a CartPole step, so that case is written out.
            try:
                obs, reward, terminated, truncated, info = result
                if (
                    not (terminated or truncated)
                    and obs.dtype is dtype
                    and obs.shape == shape
                    and type(reward) in PLAIN_REWARDS
                    and not (info and (SINGULAR in info or PLURAL in info))
                ):
                    rewards[first + i], at = reward, (first + i) * size
                    observations[at : at + size] = obs
                    # In a lone step, no info counts as a blank one.
                    if infos and (info or buffer.length > 1 or only is not None):
                        buffer.events.keep_info(i, info)
                    continue
            except (TypeError, ValueError, AttributeError, NotImplementedError):
                pass
            try:
                self._record(i, result, buffer, t, infos, only is None)
            except InputError as error:
                raise self.bad_data(
                    i, error, self.step_count, self._action(i, actions, buffer, t)
                ) from None
            except CrashError as crash:
                self._restart(i, crash, buffer, t)
            status.phase = STEP
        buffer.events.masked = self._masks.found

    def _action(self, i: int, actions: NDArray | None, buffer: StepBuffer, t: int) -> NDArray:
        return (self.env_info.actions.bound(buffer.actions[t]) if actions is None else actions)[i]

    def _recover(
        self, i: int, error: BaseException, action: NDArray, buffer: StepBuffer, t: int
    ) -> None:
        crash = self._crash(i, error, f"at {self.describe_step(self.step_count, action)}")
        crash.__cause__ = error
        self._restart(i, crash, buffer, t)
        self.status.phase = STEP

    def _record(
        self, i: int, result: object, buffer: StepBuffer, t: int, infos: bool, restart: bool
    ) -> None:
        """Write any step of one environment, however loose its types."""
        obs, reward, terminated, truncated, info = five_values(result)
        if not isinstance(reward, NUMBER):
            reward = as_numbers(reward, (), "a reward")
        if not (isinstance(terminated, FLAG) and isinstance(truncated, FLAG)):
            terminated = bool(as_numbers(terminated, (), "a terminated flag"))
            truncated = bool(as_numbers(truncated, (), "a truncated flag"))
        buffer.rewards[t, i] = reward
        self._write_observation(obs, buffer, t + 1, i)
        if infos:
            buffer.events.keep_info(i, info)
        if terminated or truncated:
            buffer.terminated[t, i], buffer.truncated[t, i] = terminated, truncated
            last = [leaf[t + 1, i, ...].copy() for leaf in buffer.obs]
            ending = Ending(t, i, last, numbers_in(info))
            if restart:
                began = time.perf_counter()
                first_info = self._begin_episode(i, buffer, t + 1)
                buffer.events.reset_seconds += time.perf_counter() - began
                if infos:
                    buffer.events.infos[i] = own_info(first_info)
            buffer.events.endings.append(ending)
        elif self._masks.found or mask_key(info):
            self._write_mask(i, info, buffer, t + 1)

    def _write_observation(self, obs: Observation, buffer: StepBuffer, row: int, i: int) -> None:
        if type(obs) is np.ndarray and obs.dtype is self._usual[1] and obs.shape == self._usual[0]:
            buffer.obs[0][row, i] = obs
            return
        for array, value in zip(buffer.obs, self.env_info.observations.convert(obs), strict=True):
            array[row, i] = value

    def _write_mask(self, i: int, info: object, buffer: StepBuffer, row: int) -> None:
        method = self.copies[i].action_masks and partial(self._ask_for_mask, i)
        leaves = [leaf[row, i : i + 1] for leaf in buffer.obs]
        if (mask := self._masks.find(method, info, leaves)) is not None:
            buffer.masks[row, i] = self.env_info.actions.convert_mask(mask)
        elif self._masks.found:
            buffer.masks[row, i] = True

    def _ask_for_mask(self, i: int) -> object:
        with self._watching(i, CALL, "in action_masks()"):
            return cast(Callable[[], object], self.copies[i].action_masks)()

    def _begin_episode(
        self,
        i: int,
        buffer: StepBuffer,
        row: int,
        seed: int | None = None,
        options: Info | None = None,
    ) -> object:
        self.status.env, self.status.phase = i, RESET
        try:  # not `_watching`, which costs as much as a CartPole's reset
            obs, info, buffer.events.starts[i] = self.copies[i].reset(
                seed, options, buffer.keeps_starts
            )
        except (Exception, SystemExit) as error:
            raise self._crash(i, error, f"in reset(){self._since()}") from error
        if obs is None:
            raise RunError(
                f"environment {self.first + i}: reset() returned None, not (observation, info)."
            )
        try:
            self._write_observation(obs, buffer, row, i)
            self._write_mask(i, info, buffer, row)
        except InputError as error:
            raise self.bad_data(i, error, self.step_count) from None
        return info

    def cut(self, buffer: StepBuffer, only: np.ndarray) -> None:
        t = buffer.length - 1
        for i in self._chosen(only):
            try:
                self._begin_episode(i, buffer, t + 1)
            except CrashError as crash:
                self._restart(i, crash, buffer, t)
            buffer.void(t, i)

    def replay(self, buffer: StepBuffer, episodes: Sequence[History | None]) -> list[float | None]:
        deadline = time.monotonic() + REPLAY_SECONDS
        scores: list[float | None] = [None] * self.num_envs
        for i, episode in enumerate(episodes):
            # Whatever goes wrong here, the caller starts a fresh episode and says so.
            with contextlib.suppress(Exception):
                scores[i] = self._replay(i, episode, buffer, deadline) if episode else None
        buffer.events.masked = self._masks.found
        return scores

    def _replay(
        self, i: int, episode: History, buffer: StepBuffer, deadline: float
    ) -> float | None:
        self.status.env, self.status.phase = i, RESET
        layout, score = self.env_info.actions, 0.0
        obs, info = self.copies[i].replay(episode.start)
        for action in layout.to_list(layout.bound(episode.actions)):
            self.status.step += 1
            obs, reward, terminated, truncated, info = five_values(self.copies[i].step(action))
            score += float(as_numbers(reward, (), "a reward"))
            if terminated or truncated or time.monotonic() > deadline:
                return None
        self._write_observation(obs, buffer, 0, i)
        self._write_mask(i, info, buffer, 0)
        return score

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        results = []
        for i, one in enumerate(self.copies):
            with self._watching(i, CALL, f"in {name}"):
                results.append(one.call(name, args, kwargs))
        return results

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        for i, one in enumerate(self.copies):
            with self._watching(i, CALL, f"when {name} was set"):
                one.set_attr(name, values[i])
        self._attributes[name] = values

    def close(self) -> None:
        while self.copies:
            self.status.env, self.status.phase = len(self.copies) - 1, CLOSING
            try:
                self.copies.pop().env.close()
            except (Exception, SystemExit) as error:
                notice(f"warning: closing an environment raised {describe(error)}")

    def _chosen(self, only: Flags) -> list[int]:
        return self._everyone if only is None else only.nonzero()[0].tolist()

    def _build(self, i: int) -> EnvCopy:
        with self._watching(i, BUILD, "while being built"):
            return EnvCopy(self.shard.factory.for_copy(self.first + i), self._seed(i))

    def _seed(self, i: int) -> int | None:
        return None if self.shard.seed is None else self.shard.seed + self.first + i

    def _info_of(self, i: int) -> EnvInfo:
        one, limits = self.copies[i], self.shard.factory.limits
        env, first_mask = one.env, partial(_first_mask, one, self._seed(i))
        spaces = env.observation_space, env.action_space
        info = info_of(env, *spaces, time_limit(env), limits, first_mask)
        if adapter := next((layer for layer in layers(env) if isinstance(layer, Adapter)), None):
            info = info._replace(agents=adapter.agents)
            info.observations.left_out += adapter.left_out
        return info._replace(wrappers_learn=one.learns, raw_atari_frames=gives_raw_frames(env))

    def _refuse_shared_instances(self) -> None:
        distinct = {id(layers(one.env)[-1]) for one in self.copies}
        if len(distinct) < self.num_envs:
            raise InputError(
                "the factory returns the same object each time, but each copy needs its own.\n"
                "Make it inside the function: lambda: MyEnv(), and not lambda: env."
            )

    def _restart(self, i: int, crash: CrashError, buffer: StepBuffer, t: int) -> None:
        if self.status.restarts >= self.status.max_restarts:
            raise crash
        self.status.restarts += 1
        notice(
            f"{crash}\nwarning: rebuilding environment {self.first + i}; its episode is dropped."
        )
        with contextlib.suppress(Exception):
            self.copies[i].env.close()
        try:
            self.copies[i] = self._build(i)
            for name, values in self._attributes.items():
                self.copies[i].set_attr(name, values[i])
            self._begin_episode(
                i, buffer, t + 1, self.shard.restart_seed(self.first + i, self.step_count)
            )
        except CrashError as again:
            self._restart(i, again, buffer, t)
        buffer.void(t, i)
        buffer.events.pad_infos(i, t + 1)

    @contextlib.contextmanager
    def _watching(self, i: int, phase: int, doing: str) -> Iterator[None]:
        self.status.env, self.status.phase = i, phase
        try:
            yield
        except (Exception, SystemExit) as error:
            if phase == BUILD and isinstance(error, InputError):
                raise
            raise self._crash(i, error, doing + self._since()) from error

    def _since(self) -> str:
        return f" after {self.describe_step(self.step_count)}" if self.step_count else ""

    def _crash(self, i: int, error: BaseException, when: str) -> CrashError:
        return CrashError(blame(error, f"environment {self.first + i} failed {when}:"))


def _first_mask(one: EnvCopy, seed: int | None) -> object:
    learned = one.wrapper_state()
    _, info, _ = one.reset(seed)
    one.load_wrapper_state(learned)
    return one.action_masks() if one.action_masks else mask_in(info)


_groups: weakref.WeakSet[EnvGroup] = weakref.WeakSet()


@atexit.register
def _close_groups() -> None:
    for group in list(_groups):
        group.close()
