"""Read a little of a rollout or a policy, wherever it lives, as plain data for the diagnosis."""

import itertools
import math
from typing import cast

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from ppo.algorithm.rollout import Rollout
from ppo.errors import InputError
from ppo.nn.batches import flat_actions, to_numpy
from ppo.nn.heads import ValueHead
from ppo.nn.inputs import ObservationNormalizer
from ppo.nn.normalizers import Normalizer, RunningStatistics, ValueNormalizer
from ppo.report.env_advice import HUGE, Steps, huge_value
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import Nested, walk
from ppo.vector.stepper import Collected

MOST_ROWS, MOST_FEATURES, MOST_ACTION_COLUMNS = 2048, 128, 64


def sample_steps(rollout: Rollout) -> Steps:
    """Whole episodes or their parts, from the first copies on."""
    source = cast(Collected, rollout.source)
    pieces = [np.zeros(0, int), *itertools.islice(rollout.sequences(), MOST_ROWS)]
    rows = np.concatenate(pieces)[:MOST_ROWS]
    age = np.concatenate([np.arange(len(piece)) for piece in pieces])[:MOST_ROWS]
    rewards, terminated, truncated, _ = (column.ravel()[rows] for column in source.outcomes)
    ended, goes_on = terminated | truncated, np.roll(age, -1) > 0

    leaves = _flat_leaves(rollout.states)
    states = _features(leaves, rows)
    next_states = np.where(goes_on[:, None], np.roll(states, -1, axis=0), np.nan)
    if ended.all() and (finals := _final_leaves(rollout)):
        next_states = _features(finals, np.searchsorted(to_numpy(rollout.final_rows), rows))
    changed = goes_on & (next_states != states).any(1)
    nonzero = np.count_nonzero(states, axis=1) > 0
    for leaf in leaves if not changed.any() else ():  # then the numbers left out matter
        values = leaf[rows]
        changed[:-1] |= goes_on[:-1] & to_numpy((values[1:] != values[:-1]).any(1))
        nonzero |= to_numpy((values != 0).any(1))

    layout = source.env_info.actions
    actions = to_numpy(flat_actions(layout, rollout.actions, len(leaves[0]))[rows])
    actions, rewards = _action_columns(layout, actions), rewards.astype(np.float64)
    return Steps(states, next_states, actions, rewards, terminated, ended, age, changed, nonzero)


def numbers_in(states: Nested) -> int:
    return sum(leaf.shape[1] for leaf in _flat_leaves(states))


class Peaks:
    """Looks closely at an observation's number only when it is large, and larger than ever."""

    def __init__(self, layout: ObservationLayout) -> None:
        self._layout = layout
        self._seen: dict[str, np.ndarray] = {}

    def finding(self, states: Nested) -> str | None:
        for leaf, values in zip(self._layout.leaves, self._layout.split(states), strict=True):
            if leaf.is_image or leaf.dtype.kind != "f" or not leaf.size:
                continue
            values = values.reshape(len(values), leaf.size)
            peaks, seen = to_numpy(values.abs().amax(0)), self._seen.get(leaf.name, 0)
            if ((peaks >= HUGE) & (peaks > 2 * seen)).any():
                self._seen[leaf.name] = np.maximum(peaks, seen)
                # A step that shares no factor with the number of copies, which may differ in kind.
                rows = np.arange(min(len(values), MOST_ROWS)) * 1_000_003 % len(values)
                if text := huge_value(leaf.name, leaf.shape, peaks, to_numpy(values[rows])):
                    return text
        return None


def _flat_leaves(states: Nested) -> list[Tensor]:
    return [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for _, leaf in walk(states)]


def _final_leaves(rollout: Rollout) -> list[Tensor]:
    try:
        return _flat_leaves(rollout.final_states)
    except InputError:  # some simulators give no last observations
        return []


def _features(leaves: list[Tensor], rows: np.ndarray) -> np.ndarray:
    """Of too many numbers, each leaf gives an evenly spaced share."""
    is_few = sum(leaf.shape[1] for leaf in leaves) <= MOST_FEATURES
    most = MOST_FEATURES if is_few else math.ceil(MOST_FEATURES / len(leaves))
    columns = (np.linspace(0, x.shape[1] - 1, min(x.shape[1], most)).astype(int) for x in leaves)
    parts = [to_numpy(x[rows[:, None], kept]) for x, kept in zip(leaves, columns, strict=True)]
    return np.hstack(parts, dtype=np.float64)


def _action_columns(layout: ActionLayout, flat: np.ndarray) -> np.ndarray:
    """As the environment got them. None of them if they are too many to tell apart."""
    if layout.mask_size + 2 * layout.num_gaussian > MOST_ACTION_COLUMNS:
        return np.zeros((len(flat), 0))
    units = (layout.bound(flat) - layout.offset) / np.where(
        layout.choices, 1, layout.scale.clip(1e-30)
    )
    columns = [
        unit[:, None] == np.arange(choices) if choices else np.stack([unit, unit**2], axis=1)
        for unit, choices in zip(units.T, layout.choices, strict=True)
    ]
    return np.hstack(columns, dtype=np.float64)


def sizes(tensors: dict[str, Tensor]) -> dict[str, float]:
    """In one read from a device, and so exact that any change shows."""
    dense = (
        x.detach().coalesce().values() if x.is_sparse else x.detach() for x in tensors.values()
    )
    norms = [torch.linalg.vector_norm(x, dtype=torch.float64) for x in dense]
    return dict(zip(tensors, torch.stack(norms).tolist() if norms else [], strict=True))


def never_updated(policy: nn.Module) -> list[str]:
    """The outermost modules whose statistics are still those that they were made with."""
    names, inside = [], set[nn.Module]()
    for name, module in policy.named_modules():
        if module in inside:
            continue
        if isinstance(module, ObservationNormalizer | Normalizer | ValueHead | RunningStatistics):
            inside.update(module.modules())
            counts = [
                part.count for part in module.modules() if isinstance(part, RunningStatistics)
            ]
            is_idle = _has_work(module, policy) and not any(counts)
        else:
            is_idle = module.training and _has_first_statistics(module)
        names += [name or type(module).__name__] * is_idle
    return names


def _has_work(normalizer: nn.Module, policy: nn.Module) -> bool:
    """Raw or discrete observations need no statistics, and a frozen head keeps its scale."""
    if not isinstance(normalizer, ObservationNormalizer):
        head = policy if isinstance(normalizer, ValueNormalizer) else normalizer
        return all(weight.requires_grad for weight in head.parameters())
    scaled = (x for x in normalizer.layout.leaves if x.path not in normalizer.raw_paths)
    return any(isinstance(leaf.space, Box) and leaf.size for leaf in scaled)


def _has_first_statistics(module: nn.Module) -> bool:
    """Whether a module of the user's has a buffer `mean` of zeros, and a `var` or `std` of ones."""
    buffers = {k.rpartition("_")[2]: v for k, v in module.named_buffers(recurse=False)}
    spread = buffers.get("var", buffers.get("std"))
    if "mean" not in buffers or spread is None:
        return False
    return not buffers["mean"].any() and bool((spread == 1).all())
