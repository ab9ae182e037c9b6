"""Distributions whose continuous actions never leave their bounds.

With the bounds mapped to [-1, 1], both are centered on the tanh of the network's output, and both
tend to a Gaussian of deviation `exp(log_std)` as that gets small, for an output of zero.
"""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import softplus

from ppo.config.constants import LOG_ROOT_TWO_PI
from ppo.errors import InputError
from ppo.nn.batches import to_numpy
from ppo.nn.distributions import ActionDistribution
from ppo.spaces.actions import UNBOUNDED, UNBOUNDED_INTEGER

LEAST_EDGE = 1e-6
QUADRATURE_NODES = 32
# Only an infinite output reaches a bound, and PPO couldn't bring a cloned policy back from there.
CLONED_REACH = 0.98


class BoundedDistribution(ActionDistribution):
    """Scores in float64, since both densities are differences of large numbers near a bound."""

    edge: Tensor  # within this of -1 or 1, float32 can't tell an action from its bound

    def __init__(self, action_space: spaces.Space, initial_std: float) -> None:
        super().__init__(action_space, initial_std)
        layout = self.layout
        numbers = layout.choices == 0
        largest = np.maximum(np.abs(layout.low), np.abs(layout.high))[numbers]
        limit = np.where(layout.whole, UNBOUNDED_INTEGER, UNBOUNDED)[numbers]
        if not numbers.any() or (largest >= limit).any():
            flaw = "has an infinite bound" if numbers.any() else "has none"
            raise InputError(
                f"the {self.name} distribution is for bounded continuous actions, and "
                f"{layout.space} {flaw}.\nLeave distribution at normal."
            )
        rounding = 2 * np.finfo(np.float32).eps * largest / layout.scale[numbers]
        edge = torch.from_numpy(rounding.clip(LEAST_EDGE, 0.5))
        self.register_buffer("edge", edge, persistent=False)

    @torch.no_grad()
    def _cloning_targets(self, actions: Tensor) -> Tensor:
        """They stop short of a bound."""
        targets = actions.to(self.center, copy=True)
        z = self._unit(targets[:, self.gaussian]).clamp(-CLONED_REACH, CLONED_REACH).to(targets)
        targets[:, self.gaussian] = self.center + self.scale * self._target_for(z)
        return targets.to(actions)

    def _target_for(self, z: Tensor) -> Tensor:
        return z

    def _likeliest(self, means: Tensor) -> Tensor:
        return means.tanh()

    def _unit(self, actions: Tensor) -> Tensor:
        """Actions in [-1, 1], of which those at or past a bound are on its edge."""
        z = (actions.double() - self.center) / self.scale
        return z.clamp(self.edge - 1, 1 - self.edge)


class SquashedDistribution(BoundedDistribution):
    """The tanh of a Gaussian (Haarnoja et al., 2018). With no noise, it gives its median.

    Its entropy has no closed form. It is the Gaussian's plus the mean log of tanh's slope, and that
    mean is taken by Gauss-Hermite quadrature: the same at each call, and differentiable. Up to a
    standard deviation of 2, it is within 0.001 of the true value.
    """

    name = "squashed"
    nodes: Tensor
    node_weights: Tensor

    def __init__(self, action_space: spaces.Space, initial_std: float) -> None:
        super().__init__(action_space, initial_std)
        nodes, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_NODES)
        for name, table in [("nodes", nodes), ("node_weights", weights / weights.sum())]:
            self.register_buffer(name, torch.from_numpy(table).float(), persistent=False)

    def _sample_numbers(self, means: Tensor, noise: Tensor) -> Tensor:
        return super()._sample_numbers(means, noise).tanh()

    def _add_scores(
        self, log_prob: Tensor, entropy: Tensor, means: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        z, std = self._unit(actions), self.log_std.exp()
        deviation = (z.atanh() - means) / std
        inside = -0.5 * deviation.square() - self.log_std - LOG_ROOT_TWO_PI - (-z * z).log1p()
        # A whole tail of the Gaussian rounds to the bound. Its mass is spread over the edge, so
        # that the ratio of two policies stays right once they saturate.
        at_bound = torch.special.log_ndtr(-z.sign() * deviation) - self.edge.log()
        log_density = torch.where(z.abs() < 1 - self.edge, inside, at_bound) - self.scale.log()
        points = means[..., None] + std[:, None] * self.nodes
        log_slopes = 2 * (math.log(2) - points - softplus(-2 * points))
        gaussian = self.log_std + self.scale.log() + LOG_ROOT_TWO_PI + 0.5
        own = gaussian + (log_slopes * self.node_weights).sum(2)
        return log_prob + log_density.sum(1).to(means.dtype), entropy + own.sum(1)


class BetaDistribution(BoundedDistribution):
    """A beta distribution with one peak (Chou et al., 2017). With no noise, it gives its mode.

    With the mode m in [0, 1] and s = `exp(log_std)`, it is Beta(1 + m / s², 1 + (1 - m) / s²).
    A large s makes it uniform. ONNX has no gamma function, so an export has the mode alone, and NaN
    for samples and scores.
    """

    name = "beta"

    def _sample_numbers(self, means: Tensor, noise: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return torch.where(noise == 0, means.tanh(), math.nan)
        # Torch has no quantile function for it, and other runs needn't wait for this import.
        from scipy.special import betaincinv, ndtr

        shares = betaincinv(*map(to_numpy, self._shapes(means)), ndtr(to_numpy(noise.double())))
        z = torch.as_tensor(2 * shares - 1).to(means)
        return torch.where(noise == 0, means.tanh(), z)

    def _add_scores(
        self, log_prob: Tensor, entropy: Tensor, means: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        if torch.onnx.is_in_onnx_export():
            return log_prob + math.nan, entropy + math.nan
        (a, b), z = self._shapes(means), self._unit(actions)
        log_norm = a.lgamma() + b.lgamma() - (a + b).lgamma() + (2 * self.scale).log()
        log_density = (a - 1) * ((1 + z) / 2).log() + (b - 1) * ((1 - z) / 2).log() - log_norm
        total = (a + b).digamma()
        own = log_norm - (a - 1) * (a.digamma() - total) - (b - 1) * (b.digamma() - total)
        return log_prob + log_density.sum(1).to(means.dtype), entropy + own.sum(1).to(means.dtype)

    def _target_for(self, z: Tensor) -> Tensor:
        # The distribution leans toward the middle, so its best fit to a point peaks further out.
        return z / (1 + (2 * self.log_std).exp())

    def _shapes(self, means: Tensor) -> tuple[Tensor, Tensor]:
        logits, precision = 2 * means.double(), (-2 * self.log_std.double()).exp()
        return 1 + precision * logits.sigmoid(), 1 + precision * (-logits).sigmoid()


DISTRIBUTIONS = {
    kind.name: kind for kind in (ActionDistribution, BetaDistribution, SquashedDistribution)
}
