"""What an update takes from a rollout's means and variances, over all ranks."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ppo.algorithm.checks import log_probs, own_layers
from ppo.algorithm.rollout import PerStep, Rollout
from ppo.algorithm.values import ValueFit
from ppo.engines.base import Batch
from ppo.interfaces import UserCode
from ppo.nn.acting import eval_mode
from ppo.nn.batches import for_statistics, library_of, placed_like, to_numpy
from ppo.nn.inputs import rows_to_measure
from ppo.nn.normalizers import Moments, holding_updates
from ppo.nn.provenance import provenance_of
from ppo.utils.nested import Nested, map_leaves, walk
from ppo.utils.overrides import overridden
from ppo.utils.process_group import ProcessGroup
from ppo.vector.masks import OBSERVED

MOST_NUMBERS = 1000  # of each leaf, evenly spaced: all of an image's would not fit as floats


class Targets:
    """A rollout's advantages and returns, each (T, n), and their statistics over the valid rows."""

    @np.errstate(invalid="ignore")  # `is_finite` tells
    def __init__(
        self,
        rollout: Rollout,
        valid: np.ndarray,
        advantages: PerStep,
        returns: PerStep,
        ranks: ProcessGroup,
    ) -> None:
        errors = returns - placed_like(returns, rollout.values)
        columns = library_of(returns).stack([advantages, returns, errors]).reshape(3, -1).T
        own = Moments.of(for_statistics(valid_part(rollout, valid, columns)))
        self.rows, mean, var = functools.reduce(Moments.merge, ranks.gather(own))
        self.is_finite = bool(np.isfinite(mean[1]))
        # Over the whole rollout and not each minibatch, where one row would have no variance.
        self.advantages = (advantages - mean[0]) / (np.sqrt(var[0]) + 1e-8)
        self.returns, self.return_variance = returns, float(var[1])
        self.mean_error = float(mean[2])
        self.explained_variance = float(1 - var[2] / var[1]) if var[1] else math.nan


def valid_part(rollout: Rollout, valid: np.ndarray, batch: Nested) -> Nested:
    """Of T * n rows, the `valid_rows`."""
    return batch if len(valid) == math.prod(rollout.valid.shape) else batch[valid]


def valid_rows(rollout: Rollout) -> np.ndarray:
    if rollout.valid.all():  # as is usual, and then a device sends back one flag
        return np.arange(math.prod(rollout.valid.shape))
    return np.flatnonzero(to_numpy(rollout.valid))


def observed_numbers(rollout: Rollout) -> Tensor:
    """T * n rows of floats, with some or all of the numbers of each leaf."""
    leaves = [leaf.reshape(len(leaf), -1) for _, leaf in walk(rollout.states)]
    return torch.cat([x[:, :: x.shape[1] // MOST_NUMBERS + 1].float() for x in leaves], dim=1)


def normalizer_update(
    policy: UserCode,
    value: ValueFit,
    rollout: Rollout,
    valid: np.ndarray,
    returns: PerStep,
    ranks: ProcessGroup,
) -> Callable[[], None]:
    """What is to follow the epochs, so that those see the policy that collected the data.

    Ranks exchange all that it needs now, so that losing a rank never leaves an update half done.
    """
    states, returns = rollout.states, valid_part(rollout, valid, returns.ravel())
    has_method = hasattr(policy, "update_normalizers")
    if has_method and overridden(policy, ["update_normalizers"]):
        # A user's method may keep any statistics, so it gets a copy of the rows of all ranks.
        states, returns = _of_all_ranks(valid_part(rollout, valid, states), returns, ranks)
        return lambda: policy.update_normalizers(map_leaves(torch.clone, states), returns)
    with holding_updates() as updates:
        if has_method:
            if len(valid) < math.prod(rollout.valid.shape):
                states = rows_to_measure(policy.observation_layout, states, valid)
            policy.update_normalizers(states, returns)
        elif value.normalizer is not None and value.layer is not None:
            value.normalizer.update(returns, value.layer)
    each_rank = ranks.gather([update.moments for update in updates])

    def submit() -> None:
        for update, *parts in zip(updates, *each_rank, strict=True):
            update._replace(moments=functools.reduce(Moments.merge, parts)).submit()

    return submit


def update_running_statistics(
    policy: nn.Module, batch: Batch, rows: np.ndarray, minibatch_size: int, ranks: ProcessGroup
) -> None:
    """One pass over the batch, with the layers that keep statistics in training mode.

    It comes after the epochs, as for all normalizers. A layer left in eval mode stays as it is.
    """
    keepers = [m for m in own_layers(policy) if m.training and list(m.buffers(recurse=False))]
    if not keepers:
        return
    shuffled = np.random.default_rng(0).permutation(rows)
    with eval_mode(policy):
        for module in keepers:
            module.training = True
        for part in np.array_split(shuffled, max(1, len(rows) // max(minibatch_size, 2))):
            if len(part) > 1:  # one row has no variance
                log_probs(policy, batch, part)
    if ranks.size > 1:
        _average([b for m in keepers for b in m.buffers(recurse=False)], ranks)


def note_training(policy: UserCode, rollout: Rollout, rows: int) -> None:
    """What `predict` and a checkpoint need to know, for a policy that has a place to keep it."""
    if (provenance := provenance_of(policy)) is getattr(policy, "provenance", None):
        policy.trained_steps += rows
        provenance.needs_mask = rollout.masks is not None and not provenance.ignores_masks
        provenance.mask_is_observed = bool(rollout.source and rollout.source.masked == OBSERVED)


def _of_all_ranks(states: Nested, returns: PerStep, ranks: ProcessGroup) -> tuple[Nested, PerStep]:
    if ranks.size == 1:
        return states, returns
    # Through the host, since a tensor would arrive on the device of the rank that sent it.
    all_states, all_returns = zip(
        *ranks.gather((map_leaves(Tensor.cpu, states), to_numpy(returns))), strict=True
    )
    joined = map_leaves(lambda own, *parts: torch.cat(parts).to(own.device), states, *all_states)
    return joined, placed_like(returns, np.concatenate(all_returns))


def _average(buffers: list[Tensor], ranks: ProcessGroup) -> None:
    each_rank = ranks.gather([buffer.cpu() for buffer in buffers])
    for buffer, *copies in zip(buffers, *each_rank, strict=True):
        is_varied = buffer.is_floating_point() and not all(map(copies[0].equal, copies))
        buffer.copy_(torch.stack(copies).mean(0) if is_varied else copies[0])
