"""An encoder, tanh layers and, if asked for, memory."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Trunk(nn.Module):
    def __init__(self, encoder: Any, hidden: Sequence[int], recurrent: bool) -> None:
        super().__init__()
        self.encoder = encoder
        sizes = [encoder.size, *hidden]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.size: int = sizes[-1]
        self.lstm = nn.LSTM(self.size, self.size) if recurrent else None

    def forward(self, inputs: Any, memory: Any, starts: Tensor | None) -> tuple[Tensor, Any]:
        x = self.encoder(*inputs)
        for layer in self.layers:
            x = layer(x).tanh()
        if self.lstm is None:
            return x, None
        recalled, memory = _unroll(self.lstm, x, memory, starts)
        # The sum lets the policy learn from the present before it has learned to remember.
        return x + recalled, memory


def _unroll(lstm: nn.LSTM, x: Tensor, memory: Tensor, starts: Tensor | None) -> tuple[Tensor, Any]:
    """Run rows that form sequences, laid end to end. Without `starts`, each row is one sequence."""
    if starts is None:
        outputs, state = lstm(x[None], _as_state(memory))
        return outputs[0], torch.cat(state, dim=2)[0]
    firsts = starts.nonzero()[:, 0]
    sequence = starts.cumsum(0) - 1
    position = torch.arange(len(x), device=x.device) - firsts[sequence]
    padded = x.new_zeros(int(position.max()) + 1, len(firsts), x.shape[1])
    outputs, _ = lstm(padded.index_put((position, sequence), x), _as_state(memory[firsts]))
    return outputs[position, sequence], None


def _as_state(memory: Tensor) -> tuple[Tensor, Tensor]:
    hidden, cell = memory[None].chunk(2, dim=2)
    return hidden.contiguous(), cell.contiguous()
