"""From observations to the features that a trunk takes."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ppo.errors import InputError, suggest, user_code
from ppo.interfaces import Observation, Settings, UserCode
from ppo.nn import inputs
from ppo.nn.batches import blank
from ppo.spaces.observations import ObservationLayout
from ppo.utils.importing import PLACEHOLDER, accepts, import_object
from ppo.utils.nested import KeyPath, nest

HIDDEN_GAIN = math.sqrt(2)
LOOKUPS = nn.functional.embedding, nn.functional.embedding_bag, nn.functional.one_hot
CASTS = Tensor.long, Tensor.int, Tensor.to, Tensor.type


def initialize(layer: nn.Linear | nn.Conv2d, gain: float = HIDDEN_GAIN) -> None:
    """Orthogonal weights, and a bias of zero."""
    if not layer.weight.is_meta:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)  # type: ignore[arg-type]


class Encoder(nn.Module):
    """From a batch of observations, standardized or not, to (rows, `size`) features.

    Numbers are flattened, categories become one-hot, and each image passes through convolutions.
    An image that is still bytes is first divided by its upper bound.
    """

    _empty: Tensor  # follows the module's device and dtype, where it has no weights to tell them
    _offsets: Tensor

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__()
        self.layout = layout = ObservationLayout(observation_space)
        layout.require_whole()
        nets = [conv_net(*inputs.image_shape(leaf)) for leaf in layout.leaves if leaf.is_image]
        self.convs = nn.ModuleList(net for net, _ in nets)
        self.size: int = layout.num_features + sum(size for _, size in nets)
        self.autocasts = False
        self.register_buffer("_empty", torch.zeros(0), persistent=False)
        self.register_buffer("_offsets", inputs.one_hot_offsets(layout), persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                initialize(module)

    def forward(self, states: Observation) -> Tensor:
        layout, like = self.layout, self._empty
        leaves = inputs.checked_leaves(layout, states, like.device)
        if layout.is_vector:
            return leaves[0].to(like.dtype)
        vector = inputs.flat_features(layout, leaves, self._offsets, like.dtype)
        images = []
        for leaf, frames in zip(layout.leaves, leaves, strict=True):
            if leaf.is_image:
                image, is_bytes = inputs.for_convolutions(frames, leaf), frames.dtype == torch.uint8
                image = image.to(like.dtype)
                images.append(image / inputs.brightest(leaf) if is_bytes else image)
        if not images:
            return vector
        device = like.device.type
        with torch.autocast(device, torch.bfloat16) if self.autocasts else contextlib.nullcontext():
            encoded = [conv(image) for conv, image in zip(self.convs, images, strict=True)]
        return torch.cat([vector, *encoded], dim=1)  # in the type of the vector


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


def has_bfloat16_kernels() -> bool:
    """For the CPU. Without them, torch falls back to plain loops."""
    instructions = torch.backends.cpu.get_cpu_capability()
    return torch.backends.mkldnn.is_available() and instructions.startswith(("AVX512", "SVE"))


@contextlib.contextmanager
def in_bfloat16(policy: object) -> Iterator[None]:
    """For the time of a run. The weights stay float32, and so does a policy that is deployed."""
    modules = policy.modules() if isinstance(policy, nn.Module) else ()
    encoders = [one for one in modules if isinstance(one, Encoder) and one.convs]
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
    """The user's module in place of `Encoder`. It gets observations in the structure of its space.

    Categories are long and start at 0. All else is float, but for `ids` that it looks up uncast.
    """

    _empty: Tensor  # as in `Encoder`

    def __init__(self, layout: ObservationLayout, encoder: UserCode, kwargs: Settings) -> None:
        super().__init__()
        self.layout = layout
        self.register_buffer("_empty", torch.zeros(0), persistent=False)
        for k, leaf in enumerate(layout.leaves):
            if leaf.is_categorical:
                self.register_buffer(f"start_{k}", torch.tensor(leaf.start), persistent=False)
        with user_code("the encoder"):
            # Dropout or batch statistics would keep the update from reproducing the log-probs.
            self.module = _build(encoder, layout.space, kwargs).eval()
            self.ids = _find_ids(self.module, layout)
            with torch.no_grad():
                features = self(nest(layout.space, [blank(x, 2).clone() for x in layout.leaves]))
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = tuple(features.shape) if isinstance(features, Tensor) else type(features)
            raise InputError(f"the encoder gave {found} for 2 rows, where (2, features) is due.")
        self.size = features.shape[1]

    def forward(self, obs: Observation) -> Tensor:
        leaves = self.layout.split(obs)
        for k, leaf in enumerate(self.layout.leaves):
            if leaf.is_categorical:
                leaves[k] = leaves[k] - getattr(self, f"start_{k}")
            else:
                leaves[k] = leaves[k].to(
                    torch.long if self.ids.get(leaf.path) else self._empty.dtype
                )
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


def _find_ids(encoder: nn.Module, layout: ObservationLayout) -> dict[KeyPath, bool]:
    """The Boxes of integers that it casts back or looks up, and whether each must come as long.

    Standardizing would ruin those. Each is filled with NaN in turn,
    which marks all that is computed from it.
    """
    found = {}
    for marked in layout.leaves:
        if not isinstance(marked.space, spaces.Box) or marked.dtype.kind not in "iu":
            continue
        leaves = [
            torch.zeros(2, *leaf.shape, dtype=torch.long)
            if leaf.is_categorical
            else torch.full((2, *leaf.shape), torch.nan if leaf is marked else 0.0)
            for leaf in layout.leaves
        ]
        watch = _Watch()
        # A fault of the encoder's own shows when it is next called.
        with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng([]):
            twin = copy.deepcopy(encoder)  # which may keep something of what it sees
            with watch:
                twin(nest(layout.space, leaves, batch=True))
        if watch.uses:
            found[marked.path] = any(use in LOOKUPS for use in watch.uses)
    return found


class _Watch(TorchFunctionMode):
    """Lists the functions that take NaN for an index, and gives them 0 in its place."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: list[object] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        dtype = getattr(func(*args, **kwargs), "dtype", None) if func in CASTS else None
        if dtype in (torch.int32, torch.int64) or func in LOOKUPS:
            if args[0].isnan().any():
                self.uses.append(func)
            args = args[0].nan_to_num().long(), *args[1:]
        return func(*args, **kwargs)
