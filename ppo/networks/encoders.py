"""From normalized observations to the features that a trunk takes."""

import contextlib
import copy
import inspect
from collections.abc import Collection, Iterator

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.errors import InputError, suggest, user_code
from ppo.interfaces import Settings, UserCode
from ppo.networks.inputs import Inputs, Normalized, image_shape, in_own_shapes
from ppo.spaces.observations import ObservationLayout
from ppo.utils.importing import PLACEHOLDER, accepts, import_object
from ppo.utils.nested import KeyPath, nest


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

    autocasts = False

    def __init__(self, layout: ObservationLayout) -> None:
        super().__init__()
        nets = [conv_net(*image_shape(leaf)) for leaf in layout.leaves if leaf.is_image]
        self.convs = nn.ModuleList(net for net, _ in nets)
        self.size = layout.num_features + sum(size for _, size in nets)

    def forward(self, obs: Normalized) -> Tensor:
        if not obs.images:
            return obs.vector
        device = obs.vector.device.type
        with torch.autocast(device, torch.bfloat16) if self.autocasts else contextlib.nullcontext():
            encoded = [conv(image) for conv, image in zip(self.convs, obs.images, strict=True)]
        return torch.cat([obs.vector, *encoded], dim=1)  # in the type of the vector


def has_bfloat16_kernels() -> bool:
    """For the CPU. Without them, torch falls back to plain loops. It has no public way to ask."""
    if not torch.backends.mkldnn.is_available():
        return False
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()  # noqa: SLF001


@contextlib.contextmanager
def in_bfloat16(policy: object) -> Iterator[None]:
    """For the time of a run. The weights stay float32, and so does a policy that is deployed."""
    modules = policy.modules() if isinstance(policy, nn.Module) else ()
    encoders = [one for one in modules if isinstance(one, DefaultEncoder) and one.convs]
    if not encoders:
        raise InputError("--bfloat16 is for the stock convolutions, and this policy has none.")
    for encoder in encoders:
        encoder.autocasts = True
    try:
        yield
    finally:
        for encoder in encoders:
            encoder.autocasts = False


class UserEncoder(nn.Module):
    """The user's module. It gets normalized observations in the structure of their space.

    Categories are long and start at 0. All else is float.
    """

    def __init__(
        self,
        layout: ObservationLayout,
        raw_paths: Collection[KeyPath],
        encoder: UserCode,
        kwargs: Settings,
    ) -> None:
        super().__init__()
        self.layout, self.raw_paths = layout, raw_paths
        for k, leaf in enumerate(layout.leaves):
            if leaf.is_categorical:
                self.register_buffer(f"start_{k}", torch.tensor(leaf.start), persistent=False)
        with user_code("the encoder"):
            # Dropout or batch statistics would keep the update from reproducing the log-probs.
            self.module = _build(encoder, layout.space, kwargs).eval()
            zeros = [
                torch.as_tensor(np.broadcast_to(getattr(leaf, "start", 0), (2, *leaf.shape)).copy())
                for leaf in layout.leaves
            ]
            with torch.no_grad():
                features = self(Inputs(layout)(nest(layout.space, zeros)))
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise InputError(f"the encoder gave {found} for 2 rows, where (2, features) is due.")
        self.size = features.shape[1]

    def forward(self, obs: Normalized) -> Tensor:
        parts = in_own_shapes(self.layout, obs, self.raw_paths)
        leaves = [
            x - getattr(self, f"start_{k}") if leaf.is_categorical else x.to(obs.vector.dtype)
            for k, (leaf, x) in enumerate(zip(self.layout.leaves, parts, strict=True))
        ]
        return self.module(nest(self.layout.space, leaves, batch=True))


def _build(encoder: UserCode, space: spaces.Space, kwargs: Settings) -> nn.Module:
    if isinstance(encoder, str):
        if encoder.startswith(PLACEHOLDER):
            raise InputError(
                f"this policy's encoder was an object in a Python program, {encoder}, and can't "
                "be imported.\nPass it again as `encoder`."
            )
        encoder = import_object(encoder)
    if isinstance(encoder, nn.Module):
        if kwargs:
            raise InputError(
                "encoder_kwargs can't be applied to a module that is already made: pass its class."
            )
        return copy.deepcopy(encoder)
    named = [
        p
        for p in inspect.signature(encoder).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    kwargs = _usable(encoder, kwargs, [p.name for p in named])
    takes_space = named and named[0].name not in kwargs and named[0].kind != named[0].KEYWORD_ONLY
    module = encoder(space, **kwargs) if takes_space else encoder(**kwargs)
    if not isinstance(module, nn.Module):
        raise InputError(f"the encoder must be a torch.nn.Module, not {type(module).__name__}.")
    return module


def _usable(encoder: UserCode, kwargs: Settings, known: list[str]) -> Settings:
    """The arguments, less those that a file couldn't hold and a `functools.partial` now brings."""
    lost = [name for name, value in kwargs.items() if PLACEHOLDER in repr(value)]
    for name in kwargs:
        if not accepts(encoder, name):
            raise InputError(
                f"the encoder takes no {name!r}, which encoder_kwargs has.{suggest(name, known)}"
            )
        if name in lost and name not in getattr(encoder, "keywords", {}):
            raise InputError(
                f"the encoder's argument {name} was an object in a Python program, and wasn't "
                f"saved.\nPass it again, as in encoder=functools.partial(MyEncoder, {name}=...)."
            )
    return {name: value for name, value in kwargs.items() if name not in lost}
