"""What a compiled step runs in place of the trunk's `nn.LSTM`, which torch can't compile.

The eager one pads all sequences to the longest. Here the inputs' part of all gates is one product,
and a kernel runs the recurrence. Importing this module tells torch of the substitute.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ppo.engines.compiled.kernels import lstm as kernels
from ppo.networks import trunk


@torch.compiler.substitute_in_graph(trunk.unroll)
def unroll(
    lstm: nn.LSTM, x: Tensor, memory: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    hooks = lstm._forward_hooks or lstm._forward_pre_hooks  # noqa: SLF001 (no public way)
    is_stock = type(lstm) is nn.LSTM and len(list(lstm.parameters())) == 4 and not hooks
    if not (is_stock and x.is_cpu and x.dtype == torch.float32):
        raise NotImplementedError("only the stock LSTM compiles, in float32 on a CPU")
    input_weights, weights, *biases = lstm.parameters()
    gates = nn.functional.linear(x, input_weights, biases[0] + biases[1])
    if starts is not None:
        return recur(gates, weights, memory, starts)[0][:, : lstm.hidden_size], None
    hidden, cell = memory.chunk(2, dim=1)
    admit, keep, candidate, show = torch.addmm(gates, hidden, weights.T).chunk(4, dim=1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    hidden = show.sigmoid() * cell.tanh()
    return hidden, torch.cat([hidden, cell], dim=1)


@torch.library.custom_op("ppo::recur", mutates_args=())
def recur(
    gates: Tensor, weights: Tensor, memory: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The state after each row, that before it, and its activated gates."""
    after, before, gates = memory.new_empty(memory.shape), _copy(memory), _copy(gates)
    kernels.forward(*_arrays(gates, weights.T, starts, before, after))
    return after, before, gates


@torch.library.custom_op("ppo::recur_backward", mutates_args=())
def recur_backward(
    gates: Tensor, weights: Tensor, starts: Tensor, before: Tensor, after: Tensor, d_after: Tensor
) -> tuple[Tensor, Tensor]:
    results = gates.new_empty(gates.shape), before.new_zeros(before.shape)
    kernels.backward(*_arrays(gates, weights, starts, before, after, _copy(d_after), *results))
    return results


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _arrays(*tensors: Tensor) -> list[object]:
    return [tensor.contiguous().numpy(force=True) for tensor in tensors]


def _blanks(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    (_, weights, _, starts), (after, before, gates) = inputs, output
    ctx.save_for_backward(gates, weights, starts, before, after)


def _differentiate(ctx: Any, d_after: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    _, weights, _, before, _ = ctx.saved_tensors
    d_gates, d_memory = recur_backward(*ctx.saved_tensors, d_after)
    return d_gates, d_gates.T @ before[:, : weights.shape[1]], d_memory, None


recur.register_fake(lambda gates, _, memory, __: _blanks(memory, memory, gates))
recur_backward.register_fake(lambda gates, _, __, before, *rest: _blanks(gates, before))
recur.register_autograd(_differentiate, setup_context=_remember)
