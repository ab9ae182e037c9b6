"""Running means and variances, kept inside the model so that they are saved with it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppo.networks.batches import assign, to_numpy

CLIP = 10.0


class Moments(NamedTuple):
    """What statistics need to know of some rows. Those of parts merge into those of the whole."""

    rows: int
    mean: Any
    var: Any

    @classmethod
    def of(cls, rows: np.ndarray) -> "Moments":
        """Of each column of (rows, size) samples."""
        # In numpy, since waking torch's threads would cost more than the sums.
        centered, count = rows.astype(np.float64), max(len(rows), 1)
        mean = np.einsum("ij->j", centered) / count
        centered -= mean
        return cls(len(rows), mean, np.einsum("ij,ij->j", centered, centered) / count)

    def merge(self, other: "Moments") -> "Moments":
        if not other.rows:
            return self
        delta, share = other.mean - self.mean, other.rows / (self.rows + other.rows)
        var = (1 - share) * self.var + share * other.var + share * (1 - share) * delta**2
        return Moments(self.rows + other.rows, self.mean + share * delta, var)


NO_ROWS = Moments(0, 0.0, 0.0)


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
        return ((x - self.shift) / self.scale).clamp(-CLIP, CLIP)

    def update(self, new: Moments, wanted: np.ndarray | bool = True) -> None:
        """Take in more samples. Features that aren't `wanted` pass through unchanged."""
        if not new.rows:
            return
        old = Moments(int(self.count), to_numpy(self.mean), to_numpy(self.var))
        rows, mean, var = old.merge(new)
        # A feature that has never varied would have its first change blown up.
        varied = np.sqrt(var) > np.maximum(1e-7 * np.abs(mean), 1e-30)
        for buffer, values in [
            (self.mean, mean),
            (self.var, var),
            (self.shift, np.where(wanted, mean, 0)),
            (self.scale, np.where(varied & wanted, np.sqrt(var), 1)),
        ]:
            assign(buffer, values)
        self.count.fill_(rows)
