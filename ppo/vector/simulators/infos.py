"""What a simulator's info holds: last observations, and numbers for the metrics."""

import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from ppo.interfaces import Info, Numbers
from ppo.utils.nested import Nested
from ppo.vector.buffer import NUMBER
from ppo.vector.infos import MAX_DEPTH

# Gymnasium's and Isaac Lab's name, and ManiSkill's.
LAST_KEYS = "final_obs", "final_observation"
LAST_INFO = "final_info"
# By name: a number for each copy, or one for all, as Isaac Lab and mjlab log their means.
InfoNumbers: TypeAlias = dict[str, Tensor | float]


def last_key(info: Info) -> str | None:
    return next((key for key in LAST_KEYS if info.get(key) is not None), None)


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


def step_value(info: Info, key: str, ended: Tensor) -> Tensor | None:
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
