"""PPO's loss (Schulman et al., 2017), as pure functions. `PPO.loss` weighs and joins them.

The compiled engine doesn't call these: its kernels hold their gradient, worked out by hand. So try
an edit here with `--engine torch`, or override `PPO.loss`, which takes that engine by itself.
"""

import torch
from torch import Tensor


def clipped_objective(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The pessimistic surrogate, to be maximized. Both inputs are (rows,)."""
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()


def value_error(values: Tensor, returns: Tensor) -> Tensor:
    """The value loss of a policy that has no `value_loss`. Both inputs are (rows,)."""
    return torch.nn.functional.mse_loss(values, returns)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate of KL(old, new) that is unbiased and never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def clip_fraction(log_ratio: Tensor, clip: float) -> Tensor:
    """The share of the rows whose ratio has left the clip range."""
    return (log_ratio.expm1().abs() > clip).float().mean()
