"""From observations to the features that a trunk takes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.parsing import count
from ppo.config.settings import parse_value
from ppo.errors import InputError
from ppo.interfaces import Observation
from ppo.nn import inputs
from ppo.nn.batches import device_of, module_list
from ppo.nn.tracing import may_read
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.padded import EDGE_PRESENT, EDGES, ELEMENTS, LINKS, NODES, PRESENT, Padded
from ppo.utils.nested import map_leaves, nest, pick

HIDDEN_GAIN = math.sqrt(2)
ELEMENT_FEATURES, ROUNDS = 64, 3


def initialize(layer: nn.Linear | nn.Conv2d, gain: float = HIDDEN_GAIN) -> None:
    """Orthogonal weights, and a bias of zero."""
    if not layer.weight.is_meta:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)  # type: ignore[arg-type]


class Autocasting(nn.Module):
    """An encoder that a run may train in bfloat16."""

    _empty: Tensor  # follows the module's device and dtype, where it has no weights to tell them

    def __init__(self) -> None:
        super().__init__()
        self.autocasts = False
        self.register_buffer("_empty", torch.zeros(0), persistent=False)

    def precision(self) -> contextlib.AbstractContextManager[object]:
        if not self.autocasts:
            return contextlib.nullcontext()
        return torch.autocast(self._empty.device.type, torch.bfloat16)


class Encoder(Autocasting):
    """From a batch of observations, standardized or not, to (rows, `size`) features.

    Numbers are flattened, categories become one-hot, and each image passes through convolutions.
    An image that is still bytes is first divided by its upper bound. A Sequence or Graph gives
    the mean and the largest of its elements' features, and their number, whatever their order.
    """

    _offsets: Tensor

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__()
        self.layout = layout = ObservationLayout(observation_space)
        layout.require_whole()
        nets = [conv_net(*inputs.image_shape(leaf)) for leaf in inputs.whole_images(layout)]
        self.convs = nn.ModuleList(net for net, _ in nets)
        self.size: int = layout.num_features + sum(size for _, size in nets)
        self.sets = module_list(ElementEncoder(one.space) for one in layout.sets)
        self.size += sum(2 * one.size + 1 for one in self.sets)
        self.register_buffer("_offsets", inputs.one_hot_offsets(layout), persistent=False)
        for module in self.convs.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                initialize(module)

    def forward(self, states: Observation) -> Tensor:
        layout, like = self.layout, self._empty
        leaves = inputs.checked_leaves(layout, states, like.device)
        if layout.is_vector:
            return leaves[0].to(like.dtype)
        vector = inputs.flat_features(layout, leaves, self._offsets, like.dtype)
        if self.sets:
            pairs = zip(self.sets, layout.sets, strict=True)
            each = [encode(pick(states, "observation", one.path)) for encode, one in pairs]
            vector = torch.cat([vector, *(elements.pooled() for elements in each)], dim=1)
        images = []
        for leaf, frames in zip(layout.leaves, leaves, strict=True):
            if leaf.is_image and not leaf.set_axes:
                image, is_bytes = inputs.for_convolutions(frames, leaf), frames.dtype == torch.uint8
                image = image.to(like.dtype)
                images.append(image / inputs.brightest(leaf) if is_bytes else image)
        if not images:
            return vector
        with self.precision():
            encoded = [conv(image) for conv, image in zip(self.convs, images, strict=True)]
        return torch.cat([vector, *encoded], dim=1)  # in the type of the vector


class Elements(NamedTuple):
    features: Tensor  # (rows, n, size), none below zero, and zero where there is no element
    present: Tensor  # (rows, n), bool

    def pooled(self) -> Tensor:
        """(rows, 2 * size + 1). Unlike a sum, these keep their scale in a larger set."""
        number = self.present.sum(1, keepdim=True).to(self.features.dtype)
        mean = self.features.sum(1) / number.clamp(min=1)
        return torch.cat([mean, self.features.amax(1), number.log1p()], dim=1)


class ElementEncoder(nn.Module):
    """From a padded batch of one Sequence or Graph to `size` features for each element or node.

    It gives `features` (rows, n, size) and `present` (rows, n), where n may leave out padding.
    All elements pass through the same layers. Nodes then exchange messages along their edges,
    both ways, for as many `rounds`: so many edges away, a node has a part in another's features.
    """

    def __init__(
        self, space: spaces.Space, size: int = ELEMENT_FEATURES, rounds: int = ROUNDS
    ) -> None:
        super().__init__()
        self.layout, self.size = ObservationLayout(space), parse_value("size", size, count(1))
        if not isinstance(padded := self.layout.space, Padded):
            raise InputError(f"ElementEncoder takes a Sequence or Graph space, not {space}.")
        self._key = NODES if padded.is_graph else ELEMENTS
        self.encoders = nn.ModuleDict({k: Encoder(one) for k, one in padded.contents.items()})
        sizes: dict[str, Any] = {key: encoder.size for key, encoder in self.encoders.items()}
        layers = linear(sizes[self._key], size), nn.ReLU(), linear(size, size), nn.ReLU()
        self.embed = nn.Sequential(*layers)
        rounds = parse_value("rounds", rounds, count(0)) * padded.is_graph
        self.rounds = module_list(Messages(size, sizes.get(EDGES)) for _ in range(rounds))

    def forward(self, states: Observation) -> Elements:
        leaves = inputs.checked_leaves(self.layout, states, device_of(self))
        states = nest(self.layout.space, leaves)
        present = _trimmed(states[PRESENT].bool())
        x = self.embed(self._encoded(states, self._key, present))
        if self.rounds:
            links = states[LINKS].long()
            has_ends = states[PRESENT].bool().gather(1, links.flatten(1)).view(links.shape).all(2)
            linked = _trimmed(states[EDGE_PRESENT].bool() & has_ends)
            links = links[:, : linked.shape[1]] * linked[..., None]
            edges = self._encoded(states, EDGES, linked) if EDGES in self.encoders else None
            for messages in self.rounds:
                x = messages(x, edges, links, linked)
        return Elements(x.masked_fill(~present[..., None], 0), present)

    def _encoded(self, states: Observation, key: str, present: Tensor) -> Tensor:
        each = map_leaves(lambda x: x[:, : present.shape[1]].flatten(0, 1), states[key])
        return self.encoders[key](each).unflatten(0, present.shape)


class Messages(nn.Module):
    """One round. An edge's message goes to both its ends, which know it as coming or going."""

    def __init__(self, size: int, edge_size: int | None) -> None:
        super().__init__()
        self.ends = linear(size, 2 * size, 1.0)
        self.edge = linear(edge_size, size, 1.0) if edge_size else None
        self.update = nn.Sequential(linear(3 * size, size), nn.LayerNorm(size), nn.ReLU())

    def forward(self, x: Tensor, edges: Tensor | None, links: Tensor, linked: Tensor) -> Tensor:
        ends = [index[..., None].expand(-1, -1, x.shape[2]) for index in links.unbind(2)]
        as_source, as_target = self.ends(x).chunk(2, dim=2)
        message = as_source.gather(1, ends[0]) + as_target.gather(1, ends[1])
        message = message + self.edge(edges) if self.edge else message
        message = message.relu().masked_fill(~linked[..., None], 0)
        sums = [torch.zeros_like(x).scatter_add(1, index, message) for index in ends]
        return x + self.update(torch.cat([x, *sums], dim=2))


def _trimmed(present: Tensor) -> Tensor:
    """Without the last places that no row uses, so that a high limit costs little time."""
    if not may_read(present):
        return present
    used = present.any(0).nonzero()
    return present[:, : int(used[-1]) + 1 if len(used) else 1]


def linear(in_features: int, out_features: int, gain: float = HIDDEN_GAIN) -> nn.Linear:
    initialize(layer := nn.Linear(in_features, out_features), gain)
    return layer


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
    encoders = [
        one for one in modules if isinstance(one, Autocasting) and getattr(one, "convs", True)
    ]
    if not encoders:
        raise InputError(
            "--bfloat16 is for the stock convolutions or an --encoder, and this policy has neither."
        )
    for encoder in encoders:
        encoder.autocasts = True
    try:
        yield
    finally:
        for encoder in encoders:
            encoder.autocasts = False
