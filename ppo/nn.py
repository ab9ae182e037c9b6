"""The parts of `ActorCritic`, for a policy of your own.

    class Mine(nn.Module):
        def __init__(self, observation_space, action_space):
            super().__init__()
            self.normalizer = ppo.nn.ObservationNormalizer(observation_space)
            self.encoder = ppo.nn.Encoder(observation_space)
            self.trunk = nn.Sequential(nn.Linear(self.encoder.size, 64), nn.SiLU())
            self.actor, self.critic = ppo.nn.ActionHead(64, action_space), ppo.nn.ValueHead(64)

        def act(self, states, actions=None, mask=None, noise=None):
            x = self.trunk(self.encoder(self.normalizer(states)))
            return self.actor(x, actions, mask=mask, noise=noise) | {"v": self.critic(x)}

        def value_loss(self, v, returns):
            return self.critic.loss(v, returns)

        def update_normalizers(self, states, returns):
            self.normalizer.update(states)
            self.critic.update(returns)

Statistics change only in a part's `update`, and are in its `state_dict`. PPO calls a policy's
`update_normalizers` after each update, so that the epochs see the policy that collected the data.
"""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.parsing import count
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.errors import InputError
from ppo.interfaces import Action, Observation
from ppo.networks import inputs, normalizers
from ppo.networks.batches import ArrayLike, for_statistics
from ppo.networks.bounded import HEADS
from ppo.networks.encoders import DefaultEncoder
from ppo.networks.keys import named_paths
from ppo.networks.trunk import ACTION_GAIN, VALUE_GAIN, initialize
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import Nested, nest

__all__ = ["ActionHead", "Encoder", "Normalizer", "ObservationNormalizer", "ValueHead"]


class Normalizer(nn.Module):
    """Standardizes the last axis of a tensor by running statistics, and clips to ±10.

    All other axes count as samples, so the slots of (rows, entities, size) share their statistics.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = parse_value("size", size, count(1))
        self._statistics = normalizers.Normalizer(self._size)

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
        self._statistics.update(_moments(for_statistics(x).reshape(-1, self._size), "the samples"))

    def _check(self, x: ArrayLike) -> None:
        if self._size > 1 and x.shape[-1:] != (self._size,):
            raise InputError(
                f"Normalizer({self._size}) got shape {tuple(x.shape)}, where (..., {self._size}) "
                "is due."
            )


class ObservationNormalizer(nn.Module):
    """Standardizes a batch of observations, and keeps its structure and shapes.

    Each number of a Box is standardized on its own, and an image by channel; both are clipped to
    ±10. Discrete and binary parts keep their values, as does all that `raw` names: True, or keys.
    """

    def __init__(self, observation_space: spaces.Space, *, raw: bool | Sequence[str] = ()) -> None:
        super().__init__()
        layout = ObservationLayout(observation_space)
        paths = named_paths(layout, "raw", parse_argument("raw_observations", raw))
        self._inputs = inputs.Inputs(layout, paths)

    def forward(self, states: Observation) -> Observation:
        layout = self._inputs.layout
        leaves = inputs.in_own_shapes(layout, self._inputs(states), self._inputs.raw_paths)
        return nest(layout.space, leaves, batch=True)

    def update(self, states: Observation) -> None:
        """Take in a batch of raw observations."""
        layout = self._inputs.layout
        if complaint := inputs.complaint(layout, inputs.checked_leaves(layout, states, None)):
            raise InputError(f"the states hold {complaint}; nothing was updated.")
        self._inputs.update(self._inputs.measure(states))


class Encoder(nn.Module):
    """From a batch of observations, standardized or not, to (rows, `size`) features.

    Numbers are flattened, categories become one-hot, and each image passes through convolutions.
    An image that is still bytes is first divided by its upper bound.
    """

    _empty: Tensor  # follows the module's device and dtype, where it has no weights to tell them
    _offsets: Tensor

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__()
        self._layout = ObservationLayout(observation_space)
        self._encoder = DefaultEncoder(self._layout)
        self._images = [leaf for leaf in self._layout.leaves if leaf.is_image]
        self.size: int = self._encoder.size
        self.register_buffer("_empty", torch.zeros(0), persistent=False)
        self.register_buffer("_offsets", inputs.one_hot_offsets(self._layout), persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                initialize(module)

    def forward(self, states: Observation) -> Tensor:
        leaves = inputs.checked_leaves(self._layout, states, self._empty.device)
        vector, frames = inputs.vector_and_frames(
            self._layout, leaves, self._offsets, self._empty.dtype
        )
        images = []
        for leaf, frame in zip(self._images, frames, strict=True):
            image = inputs.for_convolutions(frame, leaf).to(vector.dtype)
            images.append(image / inputs.brightest(leaf) if frame.dtype == torch.uint8 else image)
        return self._encoder(inputs.Normalized(vector, images, leaves))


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
        layout, kind = ActionLayout(action_space), parse_argument("distribution", distribution)
        self._linear = _linear(in_features, layout.num_outputs, ACTION_GAIN)
        self._distribution = HEADS[kind](layout, parse_argument("initial_std", initial_std))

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
        if actions is None and noise is None:
            shape, device = (outputs.shape[0], self._distribution.layout.width), outputs.device
            is_choice = torch.as_tensor(self._distribution.layout.choices > 0, device=device)
            uniform, normal = torch.rand(shape, device=device), torch.randn(shape, device=device)
            noise = torch.where(is_choice, uniform, normal)
        return self._distribution.act(outputs, actions, mask, noise)


class ValueHead(nn.Module):
    """From (rows, `in_features`) to (rows,) values in reward units, through one linear layer.

    The layer predicts in units of the returns' running spread, so it fits rewards of any size.
    """

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self._linear = _linear(in_features, 1, VALUE_GAIN)
        self._returns = normalizers.ValueNormalizer()

    def forward(self, features: Tensor) -> Tensor:
        scaled = self._linear(_checked(features, self._linear, "ValueHead"))[:, 0]
        return scaled * self._returns.scale + self._returns.shift

    def loss(self, v: Tensor, returns: ArrayLike) -> Tensor:
        """The mean squared error, in units of the returns' spread."""
        # Until that is known, these returns' size stands in, or large ones would swamp the policy.
        size = torch.as_tensor(returns).detach().to(v).square().mean().clamp(min=1)
        return self._returns.loss(v, returns) / torch.where(self._returns.var[0] > 0, 1, size)

    def update(self, returns: ArrayLike) -> None:
        """Take in returns. Once their spread is known, this changes no value (PopArt)."""
        moments = _moments(for_statistics(returns).reshape(-1, 1), "the returns")
        if moments.rows:
            self._returns.rescale(self._linear, moments)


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


def _moments(rows: ArrayLike, what: str) -> normalizers.Moments:
    moments = normalizers.Moments.of(rows)
    if not np.isfinite(moments.mean).all():
        raise InputError(f"{what} hold NaN or infinity; nothing was updated.")
    return moments
