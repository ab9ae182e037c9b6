"""The last layers of a policy: one linear layer each, and what gives its outputs their meaning."""

from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.parsing import count
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.errors import InputError
from ppo.interfaces import Action
from ppo.nn.batches import ArrayLike
from ppo.nn.bounded import DISTRIBUTIONS
from ppo.nn.encoders import initialize
from ppo.nn.normalizers import ValueNormalizer
from ppo.spaces.actions import ActionLayout
from ppo.utils.nested import Nested

# A policy starts out even in its actions, and with values of zero.
ACTION_GAIN, VALUE_GAIN = 0.01, 0.0


class ActionHead(nn.Module):
    """From (rows, `in_features`) to actions in any space, through one linear layer."""

    def __init__(
        self,
        in_features: int,
        action_space: spaces.Space,
        *,
        distribution: str = DEFAULTS.distribution,
        initial_std: float = DEFAULTS.initial_std,
    ) -> None:
        super().__init__()
        self._linear = _linear(in_features, ActionLayout(action_space).num_outputs, ACTION_GAIN)
        kind = DISTRIBUTIONS[parse_argument("distribution", distribution)]
        self._distribution = kind(action_space, initial_std)

    def forward(
        self,
        features: Tensor,
        actions: Action = None,
        *,
        mask: ArrayLike | None = None,
        noise: ArrayLike | None = None,
    ) -> dict[str, Nested]:
        """Sample actions, or score those given: `a`, and (rows,) `log_pi_a` and `ent`.

        Pass on the `mask` and `noise` that the trainer gives to `act`. Without `noise`, it samples
        with torch's global generator.
        """
        outputs = self._linear(_checked(features, self._linear, "ActionHead"))
        return self._distribution(outputs, actions, mask=mask, noise=noise)


class ValueHead(nn.Module):
    """From (rows, `in_features`) to (rows,) values in reward units, through one linear layer.

    The layer predicts standardized returns, so it fits rewards of any size.
    """

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self._linear = _linear(in_features, 1, VALUE_GAIN)
        self._returns = ValueNormalizer()

    def forward(self, features: Tensor) -> Tensor:
        return self._returns(self._linear(_checked(features, self._linear, "ValueHead"))[:, 0])

    def loss(self, v: Tensor, returns: ArrayLike) -> Tensor:
        """The mean squared error, in units of the returns' variance."""
        return self._returns.loss(v, returns)

    def update(self, returns: ArrayLike) -> None:
        """Take in returns. Once their variance is known, this changes no value (PopArt)."""
        self._returns.update(returns, self._linear)


def _linear(in_features: int, out_features: int, gain: float) -> nn.Linear:
    layer = nn.Linear(parse_value("in_features", in_features, count(1)), out_features)
    initialize(layer, gain)
    return layer


def _checked(features: Tensor, layer: nn.Linear, part: str) -> Tensor:
    if features.shape[1:] != (layer.in_features,):
        raise InputError(
            f"{part} got features of shape {tuple(features.shape)}, where "
            f"(rows, {layer.in_features}) is due."
        )
    return features
