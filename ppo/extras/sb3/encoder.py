"""The first layers of a converted policy with images or a clip. Checkpoints name this class."""

from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.parsing import count, real
from ppo.interfaces import Observation, Settings
from ppo.nn.normalizers import RunningStatistics
from ppo.spaces.observations import Leaf
from ppo.utils import nested

CONVOLUTIONS = (32, 8, 4), (64, 4, 2), (64, 3, 1)  # channels, kernel, stride: Mnih et al. (2015)


class Extractor(nn.Module):
    """The features of each leaf, side by side. `parts` has the keywords of each one's `Part`."""

    def __init__(self, space: spaces.Space, parts: Sequence[Settings]) -> None:
        super().__init__()
        leaves = [Leaf(*found) for found in nested.walk(space)]
        self.paths = [leaf.path for leaf in leaves]
        self.parts = nn.ModuleList(Part(a, **b) for a, b in zip(leaves, parts, strict=True))

    def forward(self, obs: Observation) -> Tensor:
        leaves = (nested.pick(obs, "observation", path) for path in self.paths)
        return torch.cat([part(x) for part, x in zip(self.parts, leaves, strict=True)], dim=1)


class Part(nn.Module):
    """Convolutions that end in so many `features`, or with 0, the leaf laid flat.

    With a `clip`, it takes the leaf raw, and standardizes it by fixed statistics of its own.
    """

    def __init__(
        self, leaf: Leaf, features: int, transposed: bool, scaled: bool, clip: float | None = None
    ) -> None:
        super().__init__()
        self.normalizer = None if clip is None else RunningStatistics(leaf.size, real(0)(clip))
        self.leaf, self.transposed, self.scaled = leaf, transposed, scaled
        layers: list[nn.Module] = [nn.Flatten()]
        if features := count(0, 65_536)(features):
            channels, *sides = (leaf.shape[2], *leaf.shape[:2]) if transposed else leaf.shape
            for out, kernel, stride in CONVOLUTIONS:
                layers[-1:-1] = [nn.Conv2d(channels, out, kernel, stride), nn.ReLU()]
                channels, sides = out, [(side - kernel) // stride + 1 for side in sides]
            layers += [nn.Linear(channels * sides[0] * sides[1], features), nn.ReLU()]
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        if self.leaf.is_categorical:
            columns, counts = x.reshape(x.shape[0], -1).unbind(1), self.leaf.counts.ravel().tolist()
            return torch.cat(list(map(nn.functional.one_hot, columns, counts)), dim=1).float()
        if self.normalizer:
            return self.normalizer(x.reshape(x.shape[0], -1))
        x = x.permute(0, 3, 1, 2) if self.transposed else x
        x = x / 255 if self.scaled else x
        return self.layers(x if x.ndim > 1 else x[:, None])
