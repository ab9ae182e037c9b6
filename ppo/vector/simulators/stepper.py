"""A simulator as a stepper. Training takes its tensors; scores and notebooks get NumPy's arrays."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo.errors import InputError, notice_once
from ppo.interfaces import EnvSource, Info
from ppo.vector.buffer import Ending, Flags, StepBuffer
from ppo.vector.build.simulators import attribute, holder_of
from ppo.vector.simulators.infos import ending_numbers, numbers_of
from ppo.vector.simulators.simulator import Simulator, Step
from ppo.vector.stepper import BaseStepper, EnvInfo, Seeds, watching

WHO = "the simulator"
LONGEST_LIMIT = 10**7  # a simulator that is never to stop has a larger one


class SimulatorStepper(BaseStepper):
    can_pause = False
    on_tensors = True

    def __init__(self, env: EnvSource) -> None:
        self.env, self.simulator = env, Simulator(env)
        self.num_envs = self.total_envs = self.simulator.num_envs
        layouts = self.simulator.observations, self.simulator.actions
        drawing = self.simulator.metadata, attribute(env, "render_mode")
        self.env_info = EnvInfo(*layouts, *drawing, _time_limit(env))

    def start(self, seed: int | None) -> None:
        with watching(WHO, "in reset()"):
            self.simulator.reset(seed)

    def advance(self, flat_actions: Tensor, call: Callable[..., Step] = operator.call) -> Step:
        """`call` is given the function that steps, and its argument."""
        self.ticks += 1
        return call(self._watched_step, flat_actions)

    def _watched_step(self, flat_actions: Tensor) -> Step:
        with watching(WHO, f"at {self.moment(self.ticks)}"):
            return self.simulator.step(flat_actions)

    def reset(
        self, buffer: StepBuffer, seeds: Seeds, options: Info | None = None, only: Flags = None
    ) -> None:
        self.start(seeds[0])
        self.write_state(buffer, 0)

    def step(
        self,
        actions: np.ndarray,
        buffer: StepBuffer,
        t: int,
        infos: bool = False,
        only: Flags = None,
    ) -> None:
        step = self.advance(
            torch.as_tensor(actions.astype(np.float32), device=self.simulator.device)
        )
        outcomes = step.rewards.double(), step.terminated, step.truncated, ~step.valid
        for array, values in zip(buffer.outcomes, outcomes, strict=True):
            array[t] = _array(values)
        self.write_state(buffer, t + 1)
        # While some episodes are played, the thousands of other copies are of no interest.
        copies = np.arange(self.num_envs) if only is None else np.flatnonzero(only)
        ended = buffer.terminated[t, copies] | buffer.truncated[t, copies]
        self._end_episodes(copies[ended], step, buffer, t)
        if only is not None:
            self._show_last(copies[ended], step, buffer, t, is_recorded=infos)
        if infos:
            for i, numbers in zip(copies.tolist(), self._numbers(copies, step), strict=True):
                buffer.events.keep_info(i, numbers)

    def write_state(self, buffer: StepBuffer, row: int) -> None:
        for array, values in zip(buffer.obs, self.simulator.obs, strict=True):
            array[row] = _array(values)
        if self.simulator.mask is not None:
            buffer.masks[row] = _array(self.simulator.mask)
        buffer.events.masked = self.simulator.masked

    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        """One result, since all the copies are one object."""
        if name == "render" and holder_of(self.env, name) is None:
            return [None]
        with watching(WHO, f"in {name}"):
            found = getattr(holder_of(self.env, name) or self.env, name)
            result = found(*args, **kwargs) if callable(found) else found
        if name == "render" and isinstance(result, Tensor):
            result = _array(result)
        return [result[0] if name == "render" and np.ndim(result) == 4 else result]

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        if any(value is not values[0] for value in values):
            raise InputError(
                f"a simulator has one {name} for all its copies: set one value, such as a tensor."
            )
        setattr(holder_of(self.env, name) or self.env, name, values[0])

    def names_in_place_of(self, name: str) -> set[str] | None:
        return set(dir(self.env)) if holder_of(self.env, name) is None else None

    def use_released_masks_only(self, only: bool) -> None:
        self.simulator.released_masks_only = only

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _end_episodes(self, copies: np.ndarray, step: Step, buffer: StepBuffer, t: int) -> None:
        """Where the last observation is unknown, the one before it stands in."""
        if not len(copies):
            return
        last, known = [array[t].copy() for array in buffer.obs], _array(step.has_last)
        for array, values in zip(last, step.last or (), strict=False):
            array[known] = _array(values)[known]
        for i, numbers in zip(copies.tolist(), self._numbers(copies, step), strict=True):
            buffer.events.endings.append(Ending(t, i, [a[i, ...].copy() for a in last], numbers))

    def _show_last(
        self, copies: np.ndarray, step: Step, buffer: StepBuffer, t: int, is_recorded: bool
    ) -> None:
        """Whoever plays whole episodes expects a finished copy not to have restarted."""
        if not len(copies):
            return
        for ending in buffer.events.endings[-len(copies) :]:
            for array, last in zip(buffer.obs, ending.obs, strict=True):
                array[t + 1, ending.env] = last
        if is_recorded and not _array(step.has_last)[copies].all():
            notice_once(
                "warning: the simulator gives no info['final_obs'], so each recorded episode ends "
                "with a repeat of the observation before."
            )

    def _numbers(self, copies: np.ndarray, step: Step) -> list[dict[str, float]]:
        numbers = ending_numbers(step.info, self.num_envs).items()
        return numbers_of(
            copies, {k: _array(v) if isinstance(v, Tensor) else v for k, v in numbers}
        )


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _time_limit(env: EnvSource) -> int | None:
    """Isaac Lab's and mjlab's name for it comes second."""
    limit = attribute(env, "max_episode_steps") or attribute(env, "max_episode_length")
    return int(limit) if isinstance(limit, int | float) and limit <= LONGEST_LIMIT else None
