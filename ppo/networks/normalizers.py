"""Running means and variances, kept inside the model so that they are saved with it."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppo.config.constants import FEATURE_CLIP
from ppo.networks.batches import (
    ArrayLike,
    assign,
    for_statistics,
    library_of,
    placed_like,
    to_numpy,
)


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


NO_ROWS = Moments(0, np.zeros(()), np.zeros(()))


class Normalizer(nn.Module):
    """Standardizes the last axis. The statistics change only in `update`."""

    count: Tensor
    mean: Tensor
    var: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("var", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.shift) / self.scale).clamp(-FEATURE_CLIP, FEATURE_CLIP)

    def update(self, new: Moments, wanted: np.ndarray | bool = True) -> None:
        """Take in more samples. Features that aren't `wanted` pass through unchanged."""
        if not new.rows:
            return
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
            (self.scale, xp.where(varied & used, xp.sqrt(var), 1)),
        ]:
            assign(buffer, values)
        self.count.add_(new.rows)


class ValueNormalizer(Normalizer):
    """The spread of the returns, in units of which a value head predicts."""

    def __init__(self) -> None:
        super().__init__(1)

    @property
    def is_known(self) -> bool:
        return bool(self.var.item())

    def loss(self, values: Tensor, returns: ArrayLike) -> Tensor:
        targets = torch.as_tensor(returns, device=values.device).reshape(values.numel())
        return ((values.reshape(-1) - targets) / self.scale).square().mean()

    def add_to_values(self, head: nn.Linear, offset: float) -> None:
        scale = self.scale.double()
        head.bias.data += (torch.full_like(scale, offset) / scale).to(head.bias)

    def rescale(self, head: nn.Linear | None, returns: Moments) -> None:
        """Take in returns, and move the value head against them (PopArt: van Hasselt et al., 2016).

        Otherwise every predicted value would jump with the statistics, and the jumps would feed
        back into the returns through bootstrapping. A frozen head keeps its scale.
        """
        if head is not None and not (head.weight.requires_grad and head.bias.requires_grad):
            return
        (shift, scale), was_known = torch.cat([self.shift, self.scale]).double(), self.var[0] > 0
        self.update(returns)
        if head is None:
            return
        ratio, bias = scale / self.scale.double(), head.bias.data.double()
        bias = (bias * scale + shift - self.shift) / self.scale
        # What was learned before the spread was known is only noise beside tiny returns.
        head.weight.data *= ratio.where(was_known, ratio.clamp(max=1)).to(head.weight)
        head.bias.data.copy_(bias.where(was_known, 0))
