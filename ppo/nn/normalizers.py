"""Running means and variances, kept inside the model so that they are saved with it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppo.config.constants import FEATURE_CLIP
from ppo.config.parsing import count
from ppo.config.settings import parse_value
from ppo.errors import InputError
from ppo.nn.batches import ArrayLike, assign, for_statistics, library_of, placed_like, to_numpy


class Moments(NamedTuple):
    """What statistics need to know of some rows. Those of parts merge into those of the whole."""

    rows: int
    mean: np.ndarray
    var: np.ndarray

    @classmethod
    def of(cls, rows: ArrayLike) -> "Moments":
        """Of each column of (rows, size) samples. A tensor's are taken on its device."""
        if isinstance(rows, Tensor) and len(rows):
            var, mean = to_numpy(torch.stack(torch.var_mean(rows.double(), 0, correction=0)))
            return cls(len(rows), mean, var)
        # In numpy, since waking torch's threads would cost more than the sums.
        centered, count = to_numpy(rows).astype(np.float64), max(len(rows), 1)
        with np.errstate(invalid="ignore"):  # callers tell an infinity by the mean
            mean = np.einsum("ij->j", centered) / count
            centered -= mean
        return cls(len(rows), mean, np.einsum("ij,ij->j", centered, centered) / count)

    def merge(self, other: "Moments") -> "Moments":
        if not other.rows:
            return self
        delta, share = other.mean - self.mean, other.rows / (self.rows + other.rows)
        var = (1 - share) * self.var + share * other.var + share * (1 - share) * delta**2
        return Moments(self.rows + other.rows, self.mean + share * delta, var)


class Update(NamedTuple):
    """New rows for some statistics, measured and checked, but not yet taken in."""

    statistics: "RunningStatistics"
    take_in: Callable[[Moments], None]
    moments: Moments

    def submit(self) -> None:
        if (held := _HELD.get()) is not None:
            held.append(self)
        elif self.moments.rows:
            self.take_in(self.moments)


_HELD: ContextVar[list[Update] | None] = ContextVar("held updates", default=None)


@contextlib.contextmanager
def holding_updates() -> Iterator[list[Update]]:
    """Inside, the parts' `update` methods change nothing, and add to this list instead."""
    held: list[Update] = []
    token = _HELD.set(held)
    try:
        yield held
    finally:
        _HELD.reset(token)


class RunningStatistics(nn.Module):
    """Standardizes the last axis, as `(x - shift) / scale`. All normalizers are made of these."""

    count: Tensor
    mean: Tensor
    var: Tensor
    shift: Tensor
    scale: Tensor
    least_scale = 0.0

    def __init__(self, size: int, clip: float = FEATURE_CLIP) -> None:
        super().__init__()
        self.clip = clip
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("var", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def forward(self, x: Tensor, columns: slice | None = None) -> Tensor:
        """`columns` says which of the features `x` has, if not all."""
        shift, scale = self.shift, self.scale
        if columns is not None:
            shift, scale = shift[columns], scale[columns]
        return ((x - shift) / scale).clamp(-self.clip, self.clip)

    def take_in(self, new: Moments, wanted: np.ndarray | bool = True) -> None:
        """Features that aren't `wanted` go on passing through unchanged."""
        old = Moments(*map(for_statistics, (self.count.double(), self.mean, self.var)))
        xp, here = library_of(old.mean), partial(placed_like, old.mean)
        _, mean, var = old.merge(Moments(new.rows, here(new.mean), here(new.var)))
        used = here(wanted)
        # A feature that has never varied would have its first change blown up.
        varied = xp.sqrt(var) > (1e-7 * abs(mean)).clip(min=1e-30)
        for buffer, values in [
            (self.mean, mean),
            (self.var, var),
            (self.shift, xp.where(used, mean, 0)),
            (self.scale, xp.where(varied & used, xp.sqrt(var).clip(min=self.least_scale), 1)),
        ]:
            assign(buffer, values)
        self.count.add_(new.rows)


class Normalizer(nn.Module):
    """Standardizes the last axis of a tensor by running statistics, and clips to ±10.

    All other axes count as samples, so the slots of (rows, entities, size) share their statistics.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = parse_value("size", size, count(1))
        self._statistics = RunningStatistics(self._size)

    @property
    def mean(self) -> Tensor:
        """(size,), and 0 before the first update."""
        return self._statistics.shift

    @property
    def std(self) -> Tensor:
        """(size,), and 1 for a number that has not varied yet."""
        return self._statistics.scale

    def forward(self, x: ArrayLike) -> Tensor:
        self._check(x)
        return self._statistics(torch.as_tensor(x).to(self.mean))

    def update(self, x: ArrayLike) -> None:
        """Take in more samples."""
        self._check(x)
        moments = _finite_moments(x, self._size, "the samples")
        Update(self._statistics, self._statistics.take_in, moments).submit()

    def _check(self, x: ArrayLike) -> None:
        if self._size > 1 and x.shape[-1:] != (self._size,):
            raise InputError(
                f"Normalizer({self._size}) got shape {tuple(x.shape)}, where (..., {self._size}) "
                "is due."
            )


class ValueNormalizer(RunningStatistics):
    """From a layer's outputs, which predict standardized returns, to values in reward units.

    PPO finds the one that gives a policy's `v`, and measures the value loss in its units.
    """

    # Far from its goal, a reward like exp(-distance²) is 1e-30. In such units, the square of the
    # first real reward would overflow.
    least_scale = 1e-8

    def __init__(self) -> None:
        super().__init__(1)

    def forward(self, outputs: Tensor) -> Tensor:  # type: ignore[override]
        return outputs * self.scale + self.shift

    def loss(self, v: Tensor, returns: ArrayLike) -> Tensor:
        """The mean squared error, in units of the returns' variance."""
        targets = torch.as_tensor(returns, device=v.device).reshape(v.numel())
        # Until that is known, these returns' size stands in, or large ones would swamp the policy.
        size = targets.detach().to(v).square().mean().clamp(min=1)
        error = ((v.reshape(-1) - targets) / self.scale).square().mean()
        return error / torch.where(self.var[0] > 0, 1, size)

    def update(self, returns: ArrayLike, layer: nn.Linear | None = None) -> None:
        """Take in returns, and move the `layer` that feeds it so that no value changes (PopArt)."""
        moments = _finite_moments(returns, 1, "the returns")
        Update(self, partial(self._rescale, layer), moments).submit()

    def _rescale(self, layer: nn.Linear | None, returns: Moments) -> None:
        """As van Hasselt et al. (2016). A frozen layer keeps its scale.

        Otherwise every predicted value would jump with the statistics, and the jumps would feed
        back into the returns through bootstrapping.
        """
        if layer is not None and not (layer.weight.requires_grad and layer.bias.requires_grad):
            return
        xp, now = library_of(for_statistics(self.var)), (self.shift, self.scale)
        shift, scale = (xp.asarray(for_statistics(x), dtype=xp.float64) + 0 for x in now)  # copies
        was_known = for_statistics(self.var) > 0
        self.take_in(returns)
        if layer is None:
            return
        new_shift, new_scale, weight, bias = map(for_statistics, (*now, layer.weight, layer.bias))
        ratio = scale / new_scale
        # What was learned before their scale was known is only noise beside tiny returns.
        assign(layer.weight, weight * xp.where(was_known, ratio, ratio.clip(max=1)))
        assign(layer.bias, xp.where(was_known, (bias * scale + shift - new_shift) / new_scale, 0))


def _finite_moments(samples: ArrayLike, size: int, what: str) -> Moments:
    moments = Moments.of(for_statistics(samples).reshape(-1, size))
    if not np.isfinite(moments.mean).all():
        raise InputError(f"{what} hold NaN or infinity; nothing was updated.")
    return moments
