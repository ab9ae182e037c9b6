"""Running means and variances, kept inside the model so that they are saved with it."""

import numpy as np
import torch
from torch import Tensor, nn

from ppo.policy.batches import assign, to_numpy

CLIP = 10.0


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

    def update(self, rows: np.ndarray, wanted: np.ndarray | bool = True) -> None:
        """Take in (rows, size) samples. Features that aren't `wanted` pass through unchanged."""
        if not len(rows):
            return
        # In numpy, since waking torch's threads would cost more than the sums.
        seen, new = int(self.count), len(rows)
        mean, var = to_numpy(self.mean), to_numpy(self.var)
        centered = rows.astype(np.float64)
        batch_mean = np.einsum("ij->j", centered) / new
        centered -= batch_mean
        delta, share = batch_mean - mean, new / (seen + new)
        batch_var = np.einsum("ij,ij->j", centered, centered) / new
        mean = mean + share * delta
        var = (1 - share) * var + share * batch_var + share * (1 - share) * delta**2
        # A feature that has never varied would have its first change blown up.
        varied = np.sqrt(var) > np.maximum(1e-7 * np.abs(mean), 1e-30)
        for buffer, values in [
            (self.mean, mean),
            (self.var, var),
            (self.shift, np.where(wanted, mean, 0)),
            (self.scale, np.where(varied & wanted, np.sqrt(var), 1)),
        ]:
            assign(buffer, values)
        self.count.fill_(seen + new)
