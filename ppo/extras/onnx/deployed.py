"""`predict` as a pure function of tensors, which can be exported."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ppo.interfaces import UserCode
from ppo.nn.acting import parts_in
from ppo.nn.batches import flat_actions
from ppo.nn.predictor import Predictor
from ppo.nn.provenance import provenance_of
from ppo.nn.trunk import Trunk
from ppo.utils.nested import KeyPath, nest


class Deployed(nn.Module):
    """Takes batches in the order of `inputs`, and gives batches in the order of `outputs`."""

    def __init__(self, policy: UserCode, spaces: tuple[Space, Space]) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
        for trunk in parts_in(self.policy, Trunk):
            trunk.lstm = trunk.lstm and OneStep(trunk.lstm)
        self.predictor = Predictor(self.policy, spaces)
        self.observations = self.predictor.observations  # without those for the critic only
        self.leaves, self.layout = self.observations.leaves, self.predictor.actions
        self.memory_size, provenance = getattr(policy, "memory_size", 0), provenance_of(policy)
        is_only_there = self.predictor.reads_mask and provenance.mask_is_observed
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
        pairs, rows = zip(self.leaves, tensors, strict=False), tensors[0].shape[0]
        leaves = [x.to(_torch_dtype(leaf.state_dtype)) for leaf, x in pairs]
        seen, predictor = nest(self.observations.space, leaves, batch=True), self.predictor
        mask = given["mask"] if "mask" in given else predictor.mask_in(seen)
        noise = torch.from_numpy(layout.no_noise((1,))).expand(rows, -1)
        out = predictor.act(predictor.whole(seen, rows), mask, given.get("memory"), noise, True)
        flat = flat_actions(layout, out["a"], rows)
        # In float64, as in `predict`, so that rounding can't carry an action past its bound.
        flat = flat.double().maximum(torch.tensor(layout.low)).minimum(torch.tensor(layout.high))
        actions = []
        for leaf, columns, dtype in zip(layout.leaves, layout.slices, self.dtypes, strict=True):
            values = flat[:, columns] if leaf.dtype.kind == "f" else flat[:, columns].round()
            actions.append(values.to(dtype).reshape(-1, *leaf.shape))
        return (*actions, out["memory"]) if self.memory_size else tuple(actions)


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
