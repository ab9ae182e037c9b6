"""A shared policy's inputs from one agent's own, as batches of tensors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ppo.interfaces import Observation
from ppo.networks.batches import state_dtype
from ppo.networks.provenance import Provenance
from ppo.spaces.observations import Leaf, ObservationLayout
from ppo.utils.nested import nest
from ppo.vector.agents.roster import AGENT, MASK, Roster
from ppo.vector.masks import as_masks, mask_leaf


class Seat:
    """One agent's place in the shared spaces. `shared` may lack the keys that are the critic's."""

    def __init__(self, provenance: Provenance, name: object, shared: ObservationLayout) -> None:
        roster = Roster.from_plain(provenance.agents or {})
        self._k, self._shared = roster.index(name), shared
        _, self.observations, self.actions = roster.agents[self._k]
        self._paths = [roster.own_path(self._k) + leaf.path for leaf in self.observations.leaves]
        self._mask_leaf = mask_leaf(self.observations, self.actions)
        self._has_slots = roster.adds_mask
        self.columns, self._choices = roster.own_columns(self._k), roster.own_choices(self._k)
        self._open = roster.shared_mask(self._k, None)
        self._no_noise = roster.actions.no_noise((1,))[0]

    def provenance(self, shared: Provenance) -> Provenance:
        """That of a policy for this agent alone. Only masks from the infos have to be passed."""
        needs_mask = shared.needs_mask and not shared.mask_is_optional and self.actions.mask_size
        return replace(shared, agents=None, needs_mask=bool(needs_mask), mask_is_optional=False)

    def states(self, own: Observation) -> Observation:
        leaves = [torch.as_tensor(leaf) for leaf in self.observations.split(own)]
        given, rows = dict(zip(self._paths, leaves, strict=True)), leaves[0].shape[0]
        given[AGENT,] = torch.tensor(self._k).expand(rows)
        if self._has_slots:
            mask = None if self._mask_leaf is None else as_masks(leaves[self._mask_leaf])
            given[MASK,] = self._widened(mask, rows)
        parts = [_typed(leaf, given.get(leaf.path), rows) for leaf in self._shared.leaves]
        return nest(self._shared.space, parts, batch=True)

    def mask(self, own: Tensor | None, rows: int, provenance: Provenance) -> Tensor | None:
        is_due = own is not None or (self._has_slots and not provenance.released_masks_only)
        return self._widened(own, rows) if is_due else None

    def noise(self, own: Tensor) -> Tensor:
        return _set_into(self._no_noise, self.columns, own)

    def _widened(self, own: Tensor | None, rows: int) -> Tensor:
        if own is None:
            return torch.tensor(self._open).expand(rows, -1)
        return _set_into(self._open, self._choices, own)


def _set_into(row: np.ndarray, columns: slice, own: Tensor) -> Tensor:
    """`row` for each row of `own`, which takes the place of these columns."""
    sides: Sequence[np.ndarray] = row[: columns.start], row[columns.stop :]
    before, after = (
        torch.tensor(side, device=own.device).expand(own.shape[0], -1) for side in sides
    )
    return torch.cat([part for part in (before, own, after) if part.shape[1]], dim=1)


def _typed(leaf: Leaf, values: Tensor | None, rows: int) -> Tensor:
    """As in a rollout. A leaf that isn't this agent's is blank."""
    blank = torch.from_numpy(np.full(leaf.shape, getattr(leaf, "start", 0), state_dtype(leaf)))
    return blank.expand(rows, *leaf.shape) if values is None else values.to(blank.dtype)
