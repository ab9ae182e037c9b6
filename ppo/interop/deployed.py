"""`predict` as a pure function of tensors, which can be exported."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ppo.interfaces import Observation, UserCode
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.batches import flat_actions, state_dtype
from ppo.networks.custom import ActChooser, PredictByAct
from ppo.networks.provenance import provenance_of
from ppo.utils.nested import KeyPath, nest


class Deployed(nn.Module):
    """Takes batches in the order of `inputs`, and gives batches in the order of `outputs`."""

    def __init__(self, policy: UserCode, spaces: tuple[Space, Space]) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
        predict = getattr(self.policy, "predict", None)
        self.is_stock = isinstance(policy, ActorCritic) and not isinstance(predict, PredictByAct)
        if self.is_stock:
            for trunk in self.policy.trunks:
                trunk.lstm = trunk.lstm and OneStep(trunk.lstm)
        self.predictor = (
            self.policy if self.is_stock else PredictByAct(self.policy, *spaces)
        ).predictor
        self.observations = self.predictor.observations  # without those for the critic only
        self.leaves, self.layout = self.observations.leaves, self.predictor.actions
        self.memory_size, provenance = getattr(policy, "memory_size", 0), provenance_of(policy)
        self.reads_mask = self.predictor.reads_mask(provenance)
        is_only_there = self.reads_mask and provenance.mask_is_optional
        # Not in `forward`, where the unused tensors would trip older exporters.
        self.dtypes = [_torch_dtype(leaf.dtype) for leaf in self.layout.leaves]
        self.inputs = _names("observation", [leaf.path for leaf in self.leaves])
        self.inputs += ["mask"] * (provenance.needs_mask and not is_only_there)
        self.inputs += ["memory"] * bool(self.memory_size)
        self.outputs = _names("action", self.layout.paths) + ["next_memory"] * bool(
            self.memory_size
        )

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given, layout = dict(zip(self.inputs, tensors, strict=True)), self.layout
        states = nest(self.observations.space, tensors[: len(self.leaves)], batch=True)
        mask = given.get("mask", self.predictor.mask_in(states) if self.reads_mask else None)
        choose = self._by_network if self.is_stock else self._by_act
        flat, memory = choose(states, mask, given.get("memory"))
        # In float64, as in `predict`, so that rounding can't carry an action past its bound.
        flat = flat.double().maximum(torch.tensor(layout.low)).minimum(torch.tensor(layout.high))
        actions = []
        for leaf, columns, dtype in zip(layout.leaves, layout.slices, self.dtypes, strict=True):
            values = flat[:, columns] if leaf.dtype.kind == "f" else flat[:, columns].round()
            actions.append(values.to(dtype).reshape(-1, *leaf.shape))
        return tuple(actions) if memory is None else (*actions, memory)

    def _by_network(
        self, states: Observation, mask: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if self.policy.actor_view:
            states = self.policy.actor_view.with_blanks(states)
        outputs, _, memory = self.policy(states, memory)
        return self.policy.head.likeliest(outputs, mask), memory

    def _by_act(
        self, states: Observation, mask: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        raw = self.observations.split(states)
        leaves = [
            x.to(_torch_dtype(state_dtype(leaf))) for leaf, x in zip(self.leaves, raw, strict=True)
        ]
        rows, states = raw[0].shape[0], nest(self.observations.space, leaves, batch=True)
        noise = torch.from_numpy(self.layout.no_noise((1,))).expand(rows, -1)
        out = ActChooser(self.policy, self.layout, deterministic=True).act(
            states, mask, memory, noise
        )
        return flat_actions(self.layout, out["a"], rows), None if memory is None else out["memory"]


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


def _torch_dtype(dtype: np.dtype | type) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
