"""Between environments on the host and a policy on a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ppo.interfaces import Observation
from ppo.utils.nested import Nested, map_leaves, walk

SAMPLE_STRIDE = 997  # a prime, so that the sample falls on all parts of the frames


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, the host needn't wait for the copy."""
    can_pin = tensor.is_cpu and device.type == "cuda"
    return (tensor.pin_memory() if can_pin else tensor).to(device, non_blocking=True)


def fetch(results: dict[str, Nested]) -> dict[str, Nested]:
    """With all the tensors on the host, in one transfer. They travel as bytes."""
    there = [x for _, x in walk(results) if isinstance(x, Tensor) and not x.is_cpu]
    if not there:
        return results
    parts = [x.reshape(-1).contiguous().view(torch.uint8) for x in there]
    pieces = torch.cat(parts).cpu().split([len(part) for part in parts])
    # A copy is aligned for its type.
    here = {
        id(x): piece.clone().view(x.dtype).reshape(x.shape)
        for x, piece in zip(there, pieces, strict=True)
    }
    return map_leaves(lambda x: here.get(id(x), x), results)


class UploadedStates:
    """The states that acting took to the GPU, kept so that the update needn't send them again."""

    def __init__(self, steps: Sequence[Observation], on_host: Observation) -> None:
        self._there = map_leaves(lambda *parts: torch.cat(parts), *steps)
        self._leaves = [(leaf, _mark(leaf)) for _, leaf in walk(on_host)]

    def in_place_of(self, states: Observation) -> Observation:
        """`states` themselves, if anyone has replaced or edited them since."""
        now = [leaf for _, leaf in walk(states)]
        is_same = len(now) == len(self._leaves) and all(
            leaf is kept and _mark(leaf) == mark
            for leaf, (kept, mark) in zip(now, self._leaves, strict=True)
        )
        return self._there if is_same else states


def _mark(leaf: Tensor) -> tuple[int, bytes]:
    """Torch counts its own edits. Those made through NumPy show in a sample."""
    return leaf._version, np.ravel(leaf.numpy())[::SAMPLE_STRIDE].tobytes()  # noqa: SLF001
