"""An encoder, hidden layers and, if asked for, memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ppo.interfaces import Observation
from ppo.nn.batches import module_list
from ppo.nn.encoders import Encoder
from ppo.nn.user_encoder import UserEncoder

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "elu": nn.functional.elu,
    "silu": nn.functional.silu,
}


class Trunk(nn.Module):
    def __init__(
        self,
        encoder: Encoder | UserEncoder,
        hidden: Sequence[int],
        activation: str,
        layer_norm: bool,
        recurrent: bool,
        memory_last: bool,
    ) -> None:
        super().__init__()
        self.encoder, self.activation = encoder, activation
        sizes = [encoder.size, *hidden]
        self.layers = module_list(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.norms = module_list(map(nn.LayerNorm, hidden)) if layer_norm else None
        self.size: int = sizes[-1]
        # A layer after the LSTM can combine the present with what is recalled, such as a speed.
        self.after_lstm = int(recurrent and not memory_last and len(hidden) > 1)
        width = sizes[self.before_lstm]
        self.lstm = nn.LSTM(width, width) if recurrent else None
        self.memory_size = 2 * width * recurrent
        if self.after_lstm:  # so that neither shape loads the other's weights
            self.register_buffer("unless_memory_last", torch.zeros(()))

    @property
    def before_lstm(self) -> int:
        """Counted at each call, since a user may add layers."""
        return len(self.layers) - self.after_lstm

    def train(self, mode: bool = True) -> Self:
        """cuDNN's LSTM has no backward pass in eval mode. With no dropout, the modes are alike."""
        super().train(mode)
        if isinstance(self.lstm, nn.LSTM) and not self.lstm.dropout:
            self.lstm.train()
        return self

    def forward(
        self, obs: Observation, memory: Tensor, starts: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        x = self._through(range(self.before_lstm), self.encoder(obs))
        if self.lstm is None:
            return x, None
        recalled, kept = unroll(self.lstm, x, memory, starts)
        # The sum lets the policy learn from the present before it has learned to remember.
        return self._through(range(self.before_lstm, len(self.layers)), x + recalled), kept

    def _through(self, indices: range, x: Tensor) -> Tensor:
        activate, layers, norms = ACTIVATIONS[self.activation], self.layers, self.norms
        for index in indices:
            x = activate(norms[index](layers[index](x)) if norms else layers[index](x))
        return x


def unroll(
    lstm: nn.LSTM, x: Tensor, memory: Tensor, starts: Tensor | None
) -> tuple[Tensor, Tensor | None]:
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
