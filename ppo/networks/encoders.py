"""From normalized observations to the features that a trunk takes."""

import copy
import inspect

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.errors import InputError, user_code
from ppo.interfaces import UserCode
from ppo.networks.inputs import Inputs, Normalized, structured
from ppo.utils.importing import PLACEHOLDER, import_object
from ppo.utils.nested import nest


def conv_net(channels: int, height: int, width: int) -> tuple[nn.Sequential, int]:
    """Convolutions that fit an image, and their number of features.

    From 64 pixels a side, the stack of Mnih et al. (2015); below, two small layers. Further
    halvings keep the last map within 128 cells.
    """
    large = min(height, width) >= 64
    plan = (
        [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)] if large else [(16, 3, 2, 1), (32, 3, 2, 1)]
    )
    layers: list[nn.Module] = []
    while plan or height * width > 128:
        out, kernel, stride, padding = plan.pop(0) if plan else (channels, 3, 2, 1)
        layers += [nn.Conv2d(channels, out, kernel, stride, padding), nn.ReLU(inplace=True)]
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
        channels = out
    size = 512 if large else 128
    layers += [nn.Flatten(), nn.Linear(channels * height * width, size), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers), size


class DefaultEncoder(nn.Module):
    """The features as they are, beside what a convolutional network makes of each image."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        nets = [conv_net(*image.shape) for image in inputs.images]
        self.convs = nn.ModuleList(net for net, _ in nets)
        self.size = inputs.layout.num_features + sum(size for _, size in nets)

    def forward(self, obs: Normalized) -> Tensor:
        if not obs.images:
            return obs.vector
        encoded = [conv(image) for conv, image in zip(self.convs, obs.images, strict=True)]
        return torch.cat([obs.vector, *encoded], dim=1)


class UserEncoder(nn.Module):
    """The user's module. It gets normalized observations in the structure of their space."""

    def __init__(self, inputs: Inputs, encoder: UserCode) -> None:
        super().__init__()
        self.layout = inputs.layout
        with user_code("the encoder"):
            # Dropout or batch statistics would keep the update from reproducing the log-probs.
            self.module = _build(encoder, inputs.layout.space).eval()
            zeros = [
                torch.as_tensor(np.broadcast_to(getattr(leaf, "start", 0), (2, *leaf.shape)).copy())
                for leaf in inputs.layout.leaves
            ]
            with torch.no_grad():
                features = self(inputs(nest(self.layout.space, zeros)))
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise InputError(f"the encoder gave {found} for 2 rows, where (2, features) is due.")
        self.size = features.shape[1]

    def forward(self, obs: Normalized) -> Tensor:
        return self.module(structured(self.layout, obs))


def _build(encoder: UserCode, space: spaces.Space) -> nn.Module:
    if isinstance(encoder, str):
        if encoder.startswith(PLACEHOLDER):
            raise InputError(
                f"this policy's encoder was an object in a Python program, {encoder}, and can't "
                "be imported.\nPass it again as `encoder`."
            )
        encoder = import_object(encoder)
    if isinstance(encoder, nn.Module):
        return copy.deepcopy(encoder)
    takes_space = any(
        p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        for p in inspect.signature(encoder).parameters.values()
    )
    module = encoder(space) if takes_space else encoder()
    if not isinstance(module, nn.Module):
        raise InputError(f"the encoder must be a torch.nn.Module, not {type(module).__name__}.")
    return module
