"""Shuffled minibatches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ppo.algorithm.rollout import PerStep, Rollout
from ppo.config.settings import parse_argument
from ppo.engines.base import Batch, Pool
from ppo.errors import InputError
from ppo.nn.batches import to_numpy
from ppo.utils.process_group import ProcessGroup
from ppo.utils.tensors import upload

# The rows to learn from, or for a recurrent policy, sequences of them.
Rows = np.ndarray | list[np.ndarray]
RandomSource = np.random.Generator | np.random.RandomState | int | None
ROWS_FOR_A_GPU = 16_384  # from which the host would shuffle for longer than a GPU learns


def make_batch(
    rollout: Rollout, advantages: PerStep, returns: PerStep, valid_rows: np.ndarray
) -> tuple[Batch, Rows]:
    """A whole rollout as a batch, and what `random_sample` is to cover of it."""
    rows = math.prod(rollout.valid.shape)
    batch = Batch(
        states=rollout.states,
        actions=rollout.actions,
        log_probs_old=rollout.log_probs_old,
        values_old=as_column(rollout.values),
        advantages=as_column(advantages),
        returns=as_column(returns),
        rows=torch.arange(rows),
        extras=_extras(rollout),
        masks=rollout.masks,
        memory=rollout.memory,
    )
    if rollout.memory is None or not (sequences := rollout.sequences()):
        return batch, valid_rows
    batch.starts = torch.zeros(rows, dtype=torch.bool)
    batch.starts[[int(sequence[0]) for sequence in sequences]] = True
    return batch, sequences


def as_column(numbers: PerStep) -> Tensor:
    return torch.as_tensor(numbers.ravel(), dtype=torch.float32)


def random_sample(
    inds: int | Rows | Tensor | Sequence[int], minibatch_size: int, rng: RandomSource = None
) -> Iterator[Tensor]:
    """Yield long tensors that cover `inds` exactly once, the remainder last.

    `inds` is a count, an array of indices, or `rollout.sequences()`. Sequences are kept whole and
    laid end to end, so their minibatches have only about `minibatch_size` rows. `rng` is a numpy
    generator or a seed; without one, `np.random.seed` decides the order. Long indices on a GPU
    are shuffled there, and stay there.
    """
    size = parse_argument("minibatch_size", minibatch_size)
    if isinstance(inds, Tensor) and inds.is_cuda and inds.ndim == 1 and inds.dtype == torch.long:
        seed = (np.random.bytes if rng is None else _generator(rng).bytes)(7)
        generator = torch.Generator(inds.device).manual_seed(int.from_bytes(seed))
        shuffled = inds[torch.randperm(len(inds), generator=generator, device=inds.device)]
        return iter(shuffled.split(size) if len(inds) else ())
    shuffle = np.random.permutation if rng is None else _generator(rng).permutation
    if isinstance(inds, list) and inds and np.ndim(inds[0]) == 1:
        batches = _join([np.asarray(inds[k]) for k in shuffle(len(inds))], size)
    else:
        order = shuffle(_indices(inds))
        batches = [order[start : start + size] for start in range(0, len(order), size)]
    return map(torch.from_numpy, batches)


def placed_for_shuffling(rows: Rows, device: torch.device) -> Rows | Tensor:
    """Few stay on the host, so that a seed gives the same minibatches on every device."""
    is_many = isinstance(rows, np.ndarray) and len(rows) >= ROWS_FOR_A_GPU
    return upload(torch.from_numpy(rows), device) if is_many and device.type == "cuda" else rows


def rank_rng(ranks: ProcessGroup, rng: np.random.Generator) -> np.random.Generator:
    """A rank's own stream for one update. `rng` stays the same on all ranks, whatever they draw."""
    return rng if ranks.size == 1 else np.random.default_rng([int(rng.integers(2**62)), ranks.rank])


def in_lockstep(
    ranks: ProcessGroup, minibatches: Iterator[Tensor]
) -> Iterator[tuple[Tensor, Pool | None]]:
    """Each minibatch, with the function that pools its gradient with those of the other ranks.

    Ranks may hold unequal numbers of rows. Each gradient counts by its rows, and a rank that has
    run out takes part with no weight.
    """
    if ranks.size == 1:
        yield from ((indices, None) for indices in minibatches)
        return
    mine = list(minibatches)
    steps = itertools.zip_longest(*ranks.gather([len(indices) for indices in mine]), fillvalue=0)
    filler = mine[0] if mine else torch.zeros(1, dtype=torch.long)
    for indices, sizes in itertools.zip_longest(mine, steps, fillvalue=filler):
        yield indices, partial(_pool, ranks, float(sizes[ranks.rank] / sum(sizes)))


def _extras(rollout: Rollout) -> dict[str, Tensor]:
    """Each as T * n rows. Whoever added it may have given an array, or (T, n) as for rewards."""
    extras, shape, rows = {}, rollout.valid.shape, math.prod(rollout.valid.shape)
    # With one copy, rows of one number look like that too.
    collected = {*rollout.source.buffer.extras, *rollout.source.infos} if rollout.source else ()
    for name, values in rollout.extras.items():
        tensor = torch.as_tensor(values).detach()
        if tensor.shape[:2] == shape and not (name in collected and len(tensor) == rows):
            tensor = tensor.flatten(0, 1)
        if tensor.shape[:1] != (rows,):
            raise InputError(
                f"rollout.extras[{name!r}] is {tuple(tensor.shape)}, where {rows} rows are due."
            )
        extras[name] = tensor.float() if tensor.dtype == torch.float64 else tensor
    return extras


def _pool(ranks: ProcessGroup, weight: float, gradient: Tensor) -> None:
    ranks.add_up(gradient.mul_(weight))


def _generator(rng: RandomSource) -> np.random.Generator | np.random.RandomState:
    return rng if isinstance(rng, np.random.RandomState) else np.random.default_rng(rng)


def _indices(inds: object) -> np.ndarray:
    if type(inds) is int and inds >= 0:
        return np.arange(inds)
    array = to_numpy(inds)
    if array.ndim > 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise InputError(f"inds must be a count or a list of row indices, not {inds!r:.60}.")
    return np.arange(int(array)) if array.ndim == 0 else array.astype(np.int64, copy=False)


def _join(sequences: Sequence[np.ndarray], size: int) -> list[np.ndarray]:
    rows = np.concatenate(sequences).astype(np.int64)
    ends = np.cumsum([len(sequence) for sequence in sequences])
    cuts = np.unique(ends[np.searchsorted(ends, np.arange(size, len(rows), size))])
    return np.split(rows, cuts[cuts < len(rows)])
