"""The steps of a simulator's rollout, kept on its device."""

import numpy as np
import torch
from torch import Tensor

from ppo.errors import InputError, RunError, notice_once, suggest
from ppo.networks.batches import state_dtype, to_numpy
from ppo.networks.inputs import usable_rows
from ppo.vector.buffer import Ending, StepBuffer
from ppo.vector.simulators.infos import InfoNumbers, ending_numbers, step_value
from ppo.vector.simulators.simulator import Simulator, Step
from ppo.vector.simulators.tensors import torch_dtype


class TensorBuffer:
    """T steps of n copies. Step t reads `obs` and `masks` at t, and writes them at t + 1."""

    def __init__(self, simulator: Simulator, length: int, info_keys: tuple[str, ...]) -> None:
        self.simulator, self.length, self.num_envs = simulator, length, simulator.num_envs
        self.obs = self._new_leaves(length + 1)
        self.masks = ~self._new(length + 1, torch.bool, simulator.actions.mask_size)
        self.actions = self._new(length, torch.float32, simulator.actions.width)
        self.log_probs, self.values, self.rewards = (self._new(length) for _ in range(3))
        flags = (self._new(length, torch.bool) for _ in range(5))
        self.terminated, self.truncated, self.ended, self.valid, self.has_last = flags
        self.returns = self._new(length, torch.float64)  # of each episode so far
        self.lengths = self._new(length, torch.int32)
        self.last: list[Tensor] = []  # the true last observations, in the rows of `has_last`
        self.numbers: list[InfoNumbers] = []
        self._infos: dict[str, dict[int, Tensor]] = {key: {} for key in info_keys}
        self._known_keys: set[str] = set()
        self._write_state(0)

    def write(self, t: int, step: Step) -> None:
        self._write_state(t + 1)
        self.rewards[t], self.returns[t], self.lengths[t] = step.rewards, step.returns, step.lengths
        self.terminated[t], self.truncated[t] = step.terminated, step.truncated
        self.ended[t], self.valid[t] = step.ended, step.valid
        if step.last is not None:
            self.last, self.has_last[t] = self.last or self._new_leaves(self.length), step.has_last
            for tensor, values in zip(self.last, step.last, strict=True):
                tensor[t] = values
        self.numbers.append(ending_numbers(step.info, self.num_envs))
        self._known_keys.update(map(str, step.info))
        for key, steps in self._infos.items():
            try:
                if (value := step_value(step.info, key, step.ended)) is not None:
                    steps[t] = value
            except (TypeError, ValueError, RuntimeError):
                raise bad_info(key) from None

    def info_columns(self) -> dict[str, Tensor]:
        """T * n rows of each of the `info_keys`. A step whose info lacks one gets zero."""
        columns = {}
        for key, steps in self._infos.items():
            if not steps:
                hint = suggest(key, self._known_keys)
                notice_once(f"warning: no info in a rollout had {key!r}, so it is 0.{hint}")
            zero = torch.zeros_like(next(iter(steps.values()), self.rewards[0]))
            if len(zero) != self.num_envs or any(v.shape != zero.shape for v in steps.values()):
                raise bad_info(key)
            columns[key] = torch.cat([steps.get(t, zero) for t in range(self.length)])
        return columns

    def is_usable(self) -> Tensor:
        """Whether all can be learned from, as one flag that is still on the device."""
        leaves, actions = self.simulator.observations.leaves, self.simulator.actions
        fine = [*map(usable_rows, leaves, self.obs), self.simulator.bounds.allows(self.actions)]
        fine += [tensor.isfinite() for tensor in (self.log_probs, self.values, self.rewards)]
        fine += [usable | ~self.has_last for usable in map(usable_rows, leaves, self.last)]
        if self.simulator.masked:
            columns = self.masks.split(actions.choices[actions.choices > 0].tolist(), dim=2)
            fine += [column.any(2) for column in columns]
        return torch.stack([flags.all() for flags in fine]).all()

    def as_steps(self) -> list[Tensor]:
        """In the order of a `StepBuffer`'s arrays."""
        outcomes = self.rewards, self.terminated, self.truncated, ~self.valid
        return [*self.obs, self.masks, self.actions, self.log_probs, self.values, *outcomes]

    def copy_into(self, buffer: StepBuffer) -> StepBuffer:
        """On the host, where a flaw can be looked for and named."""
        for array, tensor in zip(buffer.arrays, self.as_steps(), strict=True):
            with np.errstate(invalid="ignore"):
                array[:] = to_numpy(tensor)
        last = list(map(to_numpy, self.last))
        for t, i in np.argwhere(to_numpy(self.has_last)).tolist():
            buffer.events.endings.append(Ending(t, i, [leaf[t, i, ...] for leaf in last], {}))
        buffer.events.masked = self.simulator.masked
        return buffer

    def _write_state(self, row: int) -> None:
        for tensor, values in zip(self.obs, self.simulator.obs, strict=True):
            tensor[row] = values
        if self.simulator.mask is not None:
            self.masks[row] = self.simulator.mask

    def _new(self, steps: int, dtype: torch.dtype = torch.float32, *shape: int) -> Tensor:
        try:
            return torch.zeros(
                steps, self.num_envs, *shape, dtype=dtype, device=self.simulator.device
            )
        except torch.OutOfMemoryError:
            raise InputError(
                f"a rollout of {self.length:,} steps in {self.num_envs:,} copies doesn't fit on "
                f"{self.simulator.device}.\nLower --rollout-length or --num-envs."
            ) from None

    def _new_leaves(self, steps: int) -> list[Tensor]:
        leaves = self.simulator.observations.leaves
        return [self._new(steps, torch_dtype(state_dtype(leaf)), *leaf.shape) for leaf in leaves]


def bad_info(key: str) -> RunError:
    return RunError(
        f"info[{key!r}] must hold finite numbers, with a row for each copy and one shape at every "
        "step."
    )
