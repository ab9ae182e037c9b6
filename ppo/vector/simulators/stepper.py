"""A simulator as a stepper. Rollouts stay on its device; all else gets NumPy's arrays."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from ppo.errors import InputError, notice_once
from ppo.interfaces import Accelerator, Actor, Array, EnvSource, Info, Numbers, State
from ppo.spaces.observations import Leaf
from ppo.vector.attributes import restored_values, storable
from ppo.vector.batched import BatchedStepper, own_metadata
from ppo.vector.buffer import Ending, Flags, StepBuffer, array_specs, on_host
from ppo.vector.env_info import EnvInfo
from ppo.vector.infos import bad_info
from ppo.vector.making.simulators import attribute, holder_of
from ppo.vector.replay.episode_state import STORED_COUNT, EpisodeState
from ppo.vector.simulators.agents import SideBySide
from ppo.vector.simulators.attributes import Attributes
from ppo.vector.simulators.log import (
    DeviceLog,
    Report,
    ending_numbers,
    numbers_of,
    tensors_to_numpy,
)
from ppo.vector.simulators.simulator import Simulator, Step
from ppo.vector.stepper import Collected, Seeds

LONGEST_LIMIT = 10**7  # a simulator that is never to stop has a larger one
PRIVILEGED_KEYS = "critic", "privileged_state"  # Isaac Lab's and mjlab's name, and Playground's
# A copy that ends at so many steps in a row, where episodes can be longer, is not being reset.
STUCK_STEPS = 8
SIMULATOR_STEP = "simulator's step"


class SimulatorStepper(BatchedStepper):
    who, on_tensors = "the simulator", True
    # While a rollout is collected:
    _log: DeviceLog
    _call: Callable[..., Step]

    def __init__(self, env: EnvSource, with_state: bool = False) -> None:
        game = SideBySide(env, with_state) if attribute(env, "possible_agents") else None
        self.env, self.simulator, self._attributes = env, Simulator(game or env), Attributes(env)
        self.mode, self.masks = self.simulator.mode, self.simulator.masks
        self.num_envs = self.total_envs = self.simulator.num_envs
        self.device = str(attribute(env, "device") or "cpu")
        layouts = self.simulator.observations, self.simulator.actions
        drawing = own_metadata(attribute(env, "metadata")), attribute(env, "render_mode")
        privileged = _privileged_keys(self.simulator.observations.space)
        info = EnvInfo(*layouts, *drawing, _time_limit(env), privileged_keys=privileged)
        self.env_info = info._replace(agents=game.agents) if game else info

    def reset(
        self, buffer: StepBuffer, seeds: Seeds, options: Info | None = None, only: Flags = None
    ) -> None:
        self.write_state(buffer, 0, *self._reset(seeds[0]))

    def step(
        self, actions: Array, buffer: StepBuffer, t: int, infos: bool = False, only: Flags = None
    ) -> None:
        self.step_count += 1
        actions = torch.as_tensor(actions, dtype=torch.float32, device=self.simulator.device)
        step = (self._call if buffer.holds_tensors else operator.call)(self._step, actions)
        self.write_state(buffer, t + 1, step.obs, step.masks)
        ended = self.write_outcome(buffer, t, step.outcome)
        if buffer.holds_tensors:
            return self._log.write(t, step, ended)
        # While some episodes are played, the thousands of other copies are of no interest.
        copies = np.arange(self.num_envs) if only is None else np.flatnonzero(only)
        if len(finished := copies[ended[copies]]):
            self._end_episodes(finished, step, buffer, t)
            if only is not None:
                self.show_last(buffer.events.endings[-len(finished) :], buffer)
            if only is not None and infos and not on_host(step.has_last)[finished].all():
                notice_once(
                    "warning: the simulator gives no info['final_obs'], so each recorded episode "
                    "ends with a repeat of the observation before."
                )
        if infos:
            for i, numbers in zip(copies.tolist(), self._numbers(copies, step), strict=True):
                buffer.events.keep_info(i, numbers)

    def _reset(self, seed: int | None) -> tuple[list[Tensor], Tensor | None]:
        self.resetting = None
        with self.watching("in reset()"):
            return self.simulator.reset(seed)

    def _step(self, actions: Tensor) -> Step:
        with self.watching(f"at {self.describe_step(self.step_count)}"):
            return self.simulator.step(actions)

    def _end_episodes(self, copies: np.ndarray, step: Step, buffer: StepBuffer, t: int) -> None:
        """Where the last observation is unknown, the one before it stands in."""
        last = [array[t].copy() for array in buffer.obs]
        known = copies[on_host(step.has_last)[copies]]
        for array, values in zip(last, step.last, strict=False):
            array[known] = on_host(values)[known]
        for i, numbers in zip(copies.tolist(), self._numbers(copies, step), strict=True):
            buffer.events.endings.append(Ending(t, i, [a[i, ...].copy() for a in last], numbers))

    def _numbers(self, copies: np.ndarray, step: Step) -> list[Numbers]:
        return numbers_of(copies, tensors_to_numpy(ending_numbers(step.info, self.num_envs)))

    # Rollouts on the device

    def start(self, seeds: Seeds) -> EpisodeState:
        obs, masks = self._reset(seeds[0])  # which tells the device
        self.write_state(buffer := self._device_buffer(0), 0, obs, masks)
        # In their own types, which `parallelEnv.reset` must not round.
        states = [leaf.clone() for leaf in obs] + [buffer.masks[0]]
        return replace(EpisodeState.at_start(buffer, self.step_count), states=states)

    def collect(
        self,
        before: EpisodeState,
        actor: Actor[StepBuffer],
        noise: np.ndarray,
        info_keys: Sequence[str],
        accelerator: Accelerator | None,
        cuts: Flags = None,
    ) -> Collected:
        _check_device(actor, self.simulator.device)
        try:
            buffer = self._device_buffer(len(noise))
            for tensor, state in zip(buffer.states, before.states, strict=True):
                tensor[0] = buffer.place(state)
            buffer.events.masked = before.masked
            self._log = log = DeviceLog(buffer, info_keys)
            self._call = self._caller(accelerator)
            self.act_and_step(buffer, actor, noise)
            infos = log.info_columns()
            report = log.read(self.simulator, infos)
            if not report.is_usable:
                self.check(buffer, buffer.length)
        except torch.OutOfMemoryError:
            raise InputError(
                f"a rollout of {len(noise):,} steps in {self.num_envs:,} copies doesn't fit on "
                f"{self.simulator.device}.\nLower --rollout-length or --num-envs."
            ) from None
        finally:
            vars(self).pop("_log", None)  # it is as large as the buffer
        rows = np.flatnonzero(report.has_last)
        last = [leaf.flatten(0, 1)[rows] for leaf in log.last or buffer.obs]
        if report.bad_info_keys:
            raise bad_info(report.bad_info_keys[0])
        after, finished = before.after_rollout(buffer, report.outcomes)
        _note_habits(report, finished.lengths)
        steps = self.env_info, buffer, report.outcomes, rows, last
        return Collected(*steps, finished, report.episode_infos, infos, before, after)

    def check(self, buffer: StepBuffer, steps: int) -> None:
        """The simulator's flaw or the policy's, whichever came first: either spoils the other."""
        if not buffer.holds_tensors:
            return super().check(buffer, steps)
        host, first = buffer.as_numpy(), self.step_count - steps
        is_finite = np.isfinite(host.actions).all(2) & np.isfinite(host.log_probs + host.values)
        is_fine = is_finite & on_host(self.simulator.bounds.allows(buffer.actions).all(2))
        good = next((t for t in range(steps) if not is_fine[t].all()), steps)
        last, host.events.masked = list(map(on_host, self._log.last)), buffer.events.masked
        for t, i in np.argwhere(on_host(self._log.has_last)[:good]).tolist():
            host.events.endings.append(Ending(t, i, [leaf[t, i, ...] for leaf in last], {}))
        self.check_from(first, host, good)
        if good < steps and not is_finite[good].all():
            raise self.diverged(first + good + 1)
        if good < steps:
            space, when = self.env_info.actions.space, self.describe_step(first + good + 1)
            raise InputError(f"the policy chose an action outside {space} at {when}.")

    def _device_buffer(self, length: int) -> StepBuffer:
        info, device = self.env_info, self.simulator.device
        specs = array_specs(info.observations, info.actions, length, self.num_envs)
        dtypes = list(map(_stored_dtype, info.observations.leaves))
        for _, kind in specs[len(dtypes) :]:
            dtypes.append(torch.bool if kind is bool else torch.float32)
        pairs = zip(specs, dtypes, strict=True)
        buffer = StepBuffer([torch.zeros(spec[0], dtype=d, device=device) for spec, d in pairs])
        buffer.masks.fill_(True)
        return buffer

    def _caller(self, accelerator: Accelerator | None) -> Callable[..., Step]:
        """Captured only on its word: no check sees all its state, or another library's work."""
        if accelerator is None or self.simulator.device.type != "cuda":
            return operator.call
        if attribute(self.simulator.env, "capturable"):
            return accelerator.caller(SIMULATOR_STEP, self.simulator.device, self.env)
        if accelerator.is_on:
            reason = "has many agents" if self.env_info.agents else "doesn't set `capturable`"
            notice_once(f"note: the {SIMULATOR_STEP} runs eagerly, since it {reason}.")
        return operator.call

    # Attributes

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        """One result, since all the copies are one object."""
        if name == "render" and holder_of(self.env, name) is None:
            return [None]
        with self.watching(f"in {name}"):
            found = getattr(holder_of(self.env, name) or self.env, name)
            result = found(*args, **kwargs) if callable(found) else found
        if name == "render" and isinstance(result, Tensor):
            result = on_host(result)
        return [result[0] if name == "render" and np.ndim(result) == 4 else result]

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        if any(value is not values[0] for value in values):
            raise InputError(
                f"a simulator has one {name} for all its copies: set one value, such as a tensor."
            )
        self._attributes.set(name, values[0])

    def scoring(self) -> contextlib.AbstractContextManager[None]:
        return self._attributes.as_at_first()

    def begin_run(self) -> None:
        self._attributes.take_as_first()

    def state_dict(self) -> State:
        first = storable(self._attributes.first, self.device)
        return {STORED_COUNT: self.step_count, "first_attributes": first}

    def load_state_dict(self, state: State) -> None:
        """This may be the very simulator that the run has changed."""
        for name, kept in state.get("first_attributes", {}).items():
            self._attributes.first[name] = restored_values(name, kept, self.device)

    def names_in_place_of(self, name: str) -> set[str] | None:
        return set(dir(self.env)) if holder_of(self.env, name) is None else None

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _stored_dtype(leaf: Leaf) -> torch.dtype:
    """As a network takes it."""
    if leaf.is_categorical:
        return torch.int64
    return torch.uint8 if leaf.is_image and leaf.dtype == np.uint8 else torch.float32


def _check_device(actor: Actor[StepBuffer], device: torch.device) -> None:
    own = torch.device("cpu") if actor.portable else getattr(actor, "weights_device", None)
    if own not in (None, device):
        raise InputError(
            f"the simulator's tensors are on {device}, and the policy is on {own}.\n"
            f"Use --device {device}, or make the simulator on {own}."
        )


def _note_habits(report: Report, lengths: list[int]) -> None:
    _, terminated, truncated, _ = report.outcomes
    if (truncated & ~terminated & ~report.has_last).any():
        notice_once(
            "note: the simulator gives no last observation in info['final_obs'], so a time limit "
            "bootstraps from the value before the step."
        )
    latest = (terminated | truncated)[-STUCK_STEPS:]
    if len(latest) == STUCK_STEPS and latest.all(0).any() and max(lengths) > STUCK_STEPS:
        notice_once(
            "warning: a copy of the simulator ends at every step. It must reset finished copies by "
            "itself, as ManiSkill does only inside ManiSkillVectorEnv."
        )


def _privileged_keys(space: spaces.Space) -> tuple[str, ...]:
    """None where they would leave the actor nothing to see."""
    keys = list(space.keys()) if isinstance(space, spaces.Dict) else []
    privileged = tuple(key for key in keys if key in PRIVILEGED_KEYS)
    return privileged if len(privileged) < len(keys) else ()


def _time_limit(env: EnvSource) -> int | None:
    """Isaac Lab's and mjlab's name for it comes second."""
    limit = attribute(env, "max_episode_steps") or attribute(env, "max_episode_length")
    return int(limit) if isinstance(limit, int | float) and limit <= LONGEST_LIMIT else None
