"""Check tensors, and move them between the host and a device. Workers never load this."""

import torch
from torch import Tensor

from ppo.errors import InputError
from ppo.utils.nested import Nested, map_leaves, walk


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """With no wait for the GPU. Pinning a copy first would take several times as long."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def fetch(results: dict[str, Nested]) -> dict[str, Nested]:
    """With all the tensors on the host, in one transfer. They travel as bytes."""
    there = [x for _, x in walk(results) if isinstance(x, Tensor) and not x.is_cpu]
    if not there:
        return results
    # A tensor of one element counts as contiguous whatever its stride, and `view` needs 1.
    parts = [x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8) for x in there]
    pieces = torch.cat(parts).cpu().split([len(part) for part in parts])
    # A copy is aligned for its type.
    here = {
        id(x): piece.clone().view(x.dtype).reshape(x.shape)
        for x, piece in zip(there, pieces, strict=True)
    }
    return map_leaves(lambda x: here.get(id(x), x), results)


def shaped(value: object, shape: tuple[int, ...], name: str) -> Tensor:
    """Axes of length one may differ; nothing broadcasts."""
    if not isinstance(value, Tensor):
        raise InputError(f"a {type(value).__name__} as {name}, where a torch tensor is due")
    if value.shape == shape:
        return value
    if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
        raise InputError(f"{name} of shape {tuple(value.shape)}, where {shape} is due")
    return value.reshape(shape)
