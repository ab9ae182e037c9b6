"""Shuffled minibatches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo.config import parse_argument
from ppo.errors import InputError
from ppo.policy.batches import to_numpy


def random_sample(inds: Any, minibatch_size: int, rng: Any = None) -> Iterator[Tensor]:
    """Yield long tensors that cover `inds` exactly once, the remainder last.

    `inds` is a count, an array of indices, or `rollout.sequences()`. Sequences are kept whole and
    laid end to end, so their minibatches have only about `minibatch_size` rows. `rng` is a numpy
    generator or a seed; without one, `np.random.seed` decides the order.
    """
    size = parse_argument("minibatch_size", minibatch_size)
    shuffle = np.random.permutation if rng is None else _generator(rng).permutation
    if isinstance(inds, list) and inds and np.ndim(inds[0]) == 1:
        batches = _join([inds[k] for k in shuffle(len(inds))], size)
    else:
        order = shuffle(_indices(inds))
        batches = [order[start : start + size] for start in range(0, len(order), size)]
    return map(torch.from_numpy, batches)


def _generator(rng: Any) -> Any:
    return rng if isinstance(rng, np.random.RandomState) else np.random.default_rng(rng)


def _indices(inds: Any) -> np.ndarray:
    if type(inds) is int and inds >= 0:
        return np.arange(inds)
    array = to_numpy(inds)
    if (array.size and array.dtype.kind not in "iu") or array.ndim > 1 or (array < 0).any():
        raise InputError(f"inds must be a count or a list of row indices, not {inds!r:.60}.")
    return np.arange(int(array)) if array.ndim == 0 else array.astype(np.int64, copy=False)


def _join(sequences: Sequence[np.ndarray], size: int) -> list[np.ndarray]:
    rows = np.concatenate(sequences).astype(np.int64)
    ends = np.cumsum([len(sequence) for sequence in sequences])
    cuts = np.unique(ends[np.searchsorted(ends, np.arange(size, len(rows), size))])
    return np.split(rows, cuts[cuts < len(rows)])
