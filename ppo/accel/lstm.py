"""What a compiled step runs in place of the trunk's `nn.LSTM`, which torch can't compile.

The eager one pads all sequences to the longest. Here the inputs' part of all gates is one product,
and a numba kernel runs the recurrence. Importing this module tells torch of the substitute.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo.accel.numba.kernels import lstm as kernels
from ppo.nn import trunk


def stand_in(lstm: Any) -> tuple[Tensor, ...]:
    """The weights, which are all that the substitute needs."""
    return tuple(lstm.parameters()) if type(lstm) is nn.LSTM else ()


@torch.compiler.substitute_in_graph(trunk.unroll)
def unroll(lstm: Any, x: Tensor, memory: Tensor, starts: Tensor | None) -> tuple[Tensor, None]:
    if len(lstm) != 4 or x.dtype != torch.float32 or starts is None:
        raise NotImplementedError("only the stock LSTM compiles, in float32 and on sequences")
    input_weights, weights, *biases = lstm
    gates = nn.functional.linear(x, input_weights, biases[0] + biases[1])
    return _recur(gates, weights, memory, starts)[:, : weights.shape[1]], None


def _forward(
    gates: Tensor, weights: Tensor, memory: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The state after each row, that before it, and its activated gates."""
    after, before, gates = memory.new_empty(memory.shape), _copy(memory), _copy(gates)
    kernels.forward(*_arrays(gates, weights.T, starts, before, after), _scratch(gates))
    return after, before, gates


def _backward(
    gates: Tensor, weights: Tensor, starts: Tensor, before: Tensor, after: Tensor, d_after: Tensor
) -> tuple[Tensor, Tensor]:
    results = gates.new_empty(gates.shape), before.new_zeros(before.shape)
    arrays = _arrays(gates, weights, starts, before, after, _copy(d_after), *results)
    kernels.backward(*arrays, _scratch(gates))
    return results


def _scratch(gates: Tensor) -> tuple[object, ...]:
    rows, width = gates.shape
    factors = gates.new_empty(rows, width // 4), gates.new_empty(rows, width)
    return np.empty(rows, np.int64), *_arrays(*factors)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _arrays(*tensors: Tensor) -> list[object]:
    return [tensor.contiguous().numpy(force=True) for tensor in tensors]


def _blanks(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def _operator(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """As `torch.library.custom_op` makes, without its layers of Python around each call."""
    torch.library.define(f"ppo::{name}", torch.library.infer_schema(kernel, mutates_args=()))
    torch.library.impl(f"ppo::{name}", "cpu", kernel)
    torch.library.register_fake(f"ppo::{name}", fake)
    return getattr(torch.ops.ppo, name)


forward = _operator("recur", _forward, lambda gates, _, memory, __: _blanks(memory, memory, gates))
backward = _operator(
    "recur_backward", _backward, lambda gates, _, __, before, *rest: _blanks(gates, before)
)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, weights: Tensor, memory: Tensor, starts: Tensor) -> Tensor:
        after, before, gates = forward(gates, weights, memory, starts)
        ctx.save_for_backward(gates, weights, starts, before, after)
        return after

    @staticmethod
    def backward(ctx: Any, d_after: Tensor) -> tuple[Tensor | None, ...]:
        _, weights, _, before, _ = ctx.saved_tensors
        d_gates, d_memory = backward(*ctx.saved_tensors, d_after)
        return d_gates, d_gates.T @ before[:, : weights.shape[1]], d_memory, None


@torch.compiler.allow_in_graph
def _recur(gates: Tensor, weights: Tensor, memory: Tensor, starts: Tensor) -> Tensor:
    return _Recurrence.apply(gates, weights, memory, starts)
