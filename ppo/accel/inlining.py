"""A pass over the traced graph, for two calls that take longer to make than to compute."""

from typing import Any

import torch
from torch import Tensor, fx

MOST_PRODUCTS = 2**16


def inline_small_calls(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.normal):
        shapes = [getattr(_example(x), "shape", None) for x in (node, *node.args)]
        if not node.kwargs and shapes == [shapes[0]] * 3:
            node.target = _normal
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
        if not node.kwargs and _is_small_layer(*map(_example, (node, *node.args[:2]))):
            node.target = _linear


def _is_small_layer(output: Tensor, x: Tensor, weight: Tensor) -> bool:
    products = output.numel() * x.shape[-1]  # no int, if the rows vary
    is_plain = not output.requires_grad and output.dtype == torch.float32 and weight.ndim == 2
    return is_plain and type(products) is int and products <= MOST_PRODUCTS


def _normal(mean: Tensor, std: Tensor) -> Tensor:
    """The same draw, without a detour through Python."""
    return (mean + std * torch.randn(mean.shape, dtype=mean.dtype)).detach()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Sums that the compiler writes itself, where it would call BLAS."""
    sums = (x.unsqueeze(-2) * weight).sum(-1)
    return sums if bias is None else sums + bias


def _example(node: object) -> Any:
    return getattr(node, "meta", {}).get("example_value")
