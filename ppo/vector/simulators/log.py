"""What other sources tell as events. Here it stays on the device until the rollout ends."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ppo.interfaces import Info, Numbers
from ppo.spaces.observations import Leaf
from ppo.utils.nested import Nested, map_leaves
from ppo.utils.tensors import fetch
from ppo.vector.buffer import NUMBER, StepBuffer, on_host
from ppo.vector.infos import MAX_DEPTH, bad_info, warn_of_missing_info
from ppo.vector.simulators.simulator import LAST_INFO, LAST_KEYS, Simulator, Step

# By name: a number for each copy, or one for all, as Isaac Lab and mjlab log their means.
InfoNumbers: TypeAlias = dict[str, Tensor | float]


class Report(NamedTuple):
    """All that the host learns of a rollout."""

    outcomes: Sequence[np.ndarray]
    has_last: np.ndarray
    is_usable: bool
    bad_info_keys: list[str]
    episode_infos: list[Numbers]


class DeviceLog:
    """Dense, since only a read from the device could say which copies have ended."""

    def __init__(self, buffer: StepBuffer, info_keys: Sequence[str]) -> None:
        self._buffer, self.has_last = buffer, torch.zeros_like(buffer.terminated)
        self.last: list[Tensor] = []  # (T, n, ...): the true last observations, where `has_last`
        self._numbers: list[InfoNumbers] = []
        self._infos: dict[str, dict[int, Tensor]] = {key: {} for key in info_keys}
        self._known_keys: set[object] = set()

    def write(self, t: int, step: Step, ended: Tensor) -> None:
        if step.last:
            self.last = self.last or [torch.zeros_like(leaf[1:]) for leaf in self._buffer.obs]
            self.has_last[t] = step.has_last & ended
            for tensor, values in zip(self.last, step.last, strict=True):
                tensor[t] = values
        self._numbers.append(ending_numbers(step.info, self._buffer.num_envs))
        self._known_keys.update(step.info)
        for key, steps in self._infos.items():
            try:
                if (value := _step_value(step.info, key, ended)) is not None:
                    steps[t] = value
            except (TypeError, ValueError, RuntimeError):
                raise bad_info(key) from None

    def info_columns(self) -> dict[str, Tensor]:
        """(T, n, ...) for each of the `info_keys`. A step whose info lacks one gets zero."""
        buffer, columns = self._buffer, {}
        for key, steps in self._infos.items():
            if not steps:
                warn_of_missing_info(key, self._known_keys)
            zero = torch.zeros_like(next(iter(steps.values()), buffer.rewards[0]))
            if len(zero) != buffer.num_envs or any(v.shape != zero.shape for v in steps.values()):
                raise bad_info(key)
            columns[key] = torch.stack([steps.get(t, zero) for t in range(buffer.length)])
        return columns

    def read(self, simulator: Simulator, info_columns: dict[str, Tensor]) -> Report:
        """The rollout's one transfer."""
        there = {
            "outcomes": tuple(self._buffer.outcomes),
            "has_last": self.has_last,
            "is_usable": self._is_usable(simulator),
            "is_finite": {key: column.isfinite().all() for key, column in info_columns.items()},
            "numbers": tuple(self._numbers),
        }
        here = tensors_to_numpy(fetch(there))
        _, terminated, truncated, _ = here["outcomes"]
        each_step = map(numbers_of, map(np.flatnonzero, terminated | truncated), here["numbers"])
        return Report(
            here["outcomes"],
            here["has_last"],
            bool(here["is_usable"]),
            [key for key, is_finite in here["is_finite"].items() if not is_finite],
            [numbers for step in each_step for numbers in step],
        )

    def _is_usable(self, simulator: Simulator) -> Tensor:
        """Whether all can be learned from, as one flag."""
        buffer, leaves = self._buffer, simulator.observations.leaves
        fine = [*map(_usable, leaves, buffer.obs), simulator.bounds.allows(buffer.actions)]
        fine += [tensor.isfinite() for tensor in (buffer.log_probs, buffer.values, buffer.rewards)]
        for entries in map(_usable, leaves, self.last):
            fine.append(entries.reshape(*self.has_last.shape, -1).all(2) | ~self.has_last)
        if buffer.events.masked:
            widths = simulator.actions.mask_widths
            fine += [part.any(2) for part in buffer.masks.split(widths[widths > 0].tolist(), 2)]
        return torch.stack([flags.all() for flags in fine]).all()


def tensors_to_numpy(values: Nested) -> Nested:
    return map_leaves(lambda x: on_host(x) if isinstance(x, Tensor) else x, values)


def ending_numbers(info: Info, copies: int) -> InfoNumbers:
    """Copies of the numbers that hold for the episodes that this step has ended."""
    last = info.get(LAST_INFO)
    return dict(_numbers(last if isinstance(last, Mapping) else info, "", copies, MAX_DEPTH))


def numbers_of(copies: np.ndarray, numbers: Mapping[str, np.ndarray | float]) -> list[Numbers]:
    """The finite numbers of each of some copies, once they are on the host."""
    each: list[Numbers] = [{} for _ in copies]
    for name, values in numbers.items():
        array = np.asarray(values, float)
        column = array[copies] if array.ndim else np.full(len(copies), array)
        for own, value in zip(each, column.tolist(), strict=True):
            if math.isfinite(value):
                own[name] = value
    return each


def _step_value(info: Info, key: str, ended: Tensor) -> Tensor | None:
    """A float32 copy of an entry, with a row for each copy. A reset may have replaced it."""
    last = info.get(LAST_INFO)
    now = _rows(info, key, ended)
    before = _rows(last, key, ended) if isinstance(last, Mapping) else None
    if now is None or before is None:
        return before if now is None else now
    return torch.where(ended.reshape(-1, *[1] * (now.ndim - 1)), before, now)


def _rows(info: Mapping[str, Nested], key: str, like: Tensor) -> Tensor | None:
    if key not in info:
        return None
    values = torch.as_tensor(info[key], device=like.device).to(torch.float32, copy=True)
    return values if values.ndim else values.expand(like.shape)


def _numbers(
    info: Mapping[str, Nested], prefix: str, copies: int, depth: int
) -> Iterator[tuple[str, Tensor | float]]:
    for key, value in info.items():
        if key in (*LAST_KEYS, LAST_INFO) or str(key).startswith("_"):
            continue
        if isinstance(value, Tensor) and value.shape in ((), (copies,), (copies, 1)):
            own = value.to(torch.float32, copy=True)
            yield f"{prefix}{key}", own.flatten() if own.ndim else own
        elif isinstance(value, NUMBER):
            yield f"{prefix}{key}", float(value)
        elif isinstance(value, Mapping) and depth:
            yield from _numbers(value, f"{prefix}{key}/", copies, depth - 1)


def _usable(leaf: Leaf, values: Tensor) -> Tensor:
    """Which entries a network can take. Of an image of bytes, which whole images."""
    if leaf.is_categorical:
        start, counts = (
            torch.as_tensor(x, device=values.device) for x in (leaf.start, leaf.counts)
        )
        return (values >= start) & (values < start + counts)
    if values.is_floating_point():
        return values.isfinite()
    return values.new_ones(values.shape[: values.ndim - len(leaf.shape)], dtype=torch.bool)
