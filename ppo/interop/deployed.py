"""`predict` as a pure function of tensors, which can be exported."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo.networks.actor_critic import ActorCritic
from ppo.utils.nested import KeyPath, nest


class Deployed(nn.Module):
    """Takes batches in the order of `inputs`, and gives batches in the order of `outputs`."""

    def __init__(self, policy: ActorCritic) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
        for trunk in self.policy.trunks:
            trunk.lstm = trunk.lstm and OneStep(trunk.lstm)  # type: ignore[assignment]
        self.observations = policy.predictor.observations  # without those for the critic only
        self.leaves, self.layout = self.observations.leaves, policy.action_layout
        # Not in `forward`, where the unused tensors would trip older exporters.
        self.dtypes = [_torch_dtype(leaf.dtype) for leaf in self.layout.leaves]
        self.inputs = _names("observation", [leaf.path for leaf in self.leaves])
        self.inputs += ["mask"] * policy.provenance.needs_mask + ["memory"] * bool(
            policy.memory_size
        )
        self.outputs = _names("action", self.layout.paths)
        self.outputs += ["next_memory"] * bool(policy.memory_size)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, tensors, strict=True))
        head = self.policy.head
        layout = self.layout
        states = nest(self.observations.space, tensors[: len(self.leaves)], batch=True)
        if self.policy.actor_view:
            states = self.policy.actor_view.with_blanks(states)
        outputs, _, memory = self.policy(states, given.get("memory"))
        # In float64, as in `predict`, so that rounding can't carry an action past its bound.
        flat = head.likeliest(outputs, given.get("mask")).double()
        flat = flat.maximum(torch.tensor(layout.low)).minimum(torch.tensor(layout.high))
        actions = []
        for leaf, columns, dtype in zip(layout.leaves, layout.slices, self.dtypes, strict=True):
            values = flat[:, columns] if leaf.dtype.kind == "f" else flat[:, columns].round()
            actions.append(values.to(dtype).reshape(-1, *leaf.shape))
        return tuple(actions) if memory is None else (*actions, memory)


class OneStep(nn.Module):
    """An `nn.LSTM` over one step, written out: exporters handle its batch axis poorly."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        self.lstm: Any = lstm

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        lstm, (hidden, cell) = self.lstm, state
        gates = nn.functional.linear(x, lstm.weight_ih_l0, lstm.bias_ih_l0)
        gates = gates + nn.functional.linear(hidden, lstm.weight_hh_l0, lstm.bias_hh_l0)
        write, keep, new, show = gates.chunk(4, dim=2)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        hidden = show.sigmoid() * cell.tanh()
        return hidden, (hidden, cell)


def _names(root: str, paths: Iterable[KeyPath]) -> list[str]:
    names: list[str] = []
    for path in paths:
        name = ".".join([root, *map(str, path)])
        while name in names:  # keys with dots in them can collide
            name += "_"
        names.append(name)
    return names


def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype
