"""PPO's loss (Schulman et al., 2017), as pure functions. `PPO.loss` weighs and joins them.

The compiled engine doesn't call these: its kernels hold their gradient, worked out by hand. A run
notices an edit to the loss, here or in `PPO.loss`, and takes the torch engine.
"""

import torch
from torch import Tensor


def clipped_objective(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The pessimistic surrogate, to be maximized. Both inputs are (rows,)."""
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()


def value_error(values: Tensor, returns: Tensor, std: Tensor | None = None) -> Tensor:
    """The mean squared error of (rows,) values. Its unit is `std`, that of the returns."""
    if std is None:
        return torch.nn.functional.mse_loss(values, returns)
    return ((values - returns) / std).square().mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old, new) that is unbiased and never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def clip_fraction(log_ratio: Tensor, clip: float) -> Tensor:
    """The share of the rows whose ratio has left the clip range."""
    return (log_ratio.expm1().abs() > clip).float().mean()
