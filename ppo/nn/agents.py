"""A shared policy as the policy of one of its agents, to deploy or export."""

from dataclasses import replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from ppo.errors import InputError
from ppo.interfaces import Observation, UserCode
from ppo.nn.batches import actions_tensor, completed, flat_actions
from ppo.nn.choosing import Chooser
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import Nested, map_leaves
from ppo.vector.agents.roster import MASK, Roster
from ppo.vector.env_info import AGENT
from ppo.vector.masks import as_masks, mask_leaf


class OneAgent(nn.Module):
    """It has that agent's own `spaces`. It only plays: the shared policy is what learns."""

    def __init__(self, shared: UserCode, name: object) -> None:
        super().__init__()
        if not shared.provenance.agents:
            raise InputError(
                "this policy was not trained on a game of many agents: leave `agent` out."
            )
        self.shared, self.memory_size = shared, getattr(shared, "memory_size", 0)
        self._whole = ObservationLayout(shared.provenance.spaces[0])
        self._chooser = Chooser(shared, ActionLayout(shared.provenance.spaces[1]))
        roster = Roster.from_plain(shared.provenance.agents)
        self._index = k = roster.index(name)
        _, self._observations, self._actions = roster.agents[k]
        self.spaces = self._observations.space, self._actions.space
        self._paths = [roster.own_path(k) + leaf.path for leaf in self._observations.leaves]
        self._mask_leaf = mask_leaf(self._observations, self._actions)
        self._columns, self._choices = roster.own_columns(k), roster.own_choices(k)
        # What the shared mask and noise hold in the other agents' columns.
        self._open, self._no_noise = roster.shared_mask(k, None), roster.actions.no_noise((1,))[0]
        self._is_always_masked = roster.adds_mask
        self.follow_shared()

    def follow_shared(self) -> None:
        """Take over what it has learned of masks. Only those from the infos have to be passed."""
        shared = self.shared.provenance
        needs_mask = shared.needs_mask and not shared.mask_is_observed and self._actions.mask_size
        self.provenance = replace(
            shared, spaces=self.spaces, critic_only=frozenset(), agents=None, own_parts=None,
            needs_mask=bool(needs_mask), mask_is_observed=False,
        )  # fmt: skip

    def act(
        self,
        states: Observation,
        mask: Tensor | None = None,
        memory: Tensor | None = None,
        noise: Tensor | None = None,
        deterministic: bool = False,
    ) -> dict[str, Nested]:
        if noise is None:
            raise InputError("the policy of one agent plays through predict(), and can't learn.")
        rows, device, chooser = noise.shape[0], noise.device, self._chooser
        if mask is not None or self._is_always_masked:
            mask = self._shared_mask(mask, rows).to(device)
        shared = map_leaves(lambda x: x.to(device), self._shared_states(states, rows))
        noise = _set_into(self._no_noise, self._columns, noise)
        out = chooser.act(shared, mask, memory, noise, deterministic)
        own = flat_actions(chooser.actions, out["a"], rows)[:, self._columns]
        return out | {"a": actions_tensor(self._actions, own)}

    def checkpoint_content(self) -> NoReturn:
        raise InputError(
            "one agent's part of a policy can't be saved alone. Save the whole policy and load it "
            "with `agent`, or export this one."
        )

    def _shared_states(self, own: Observation, rows: int) -> Observation:
        leaves = [torch.as_tensor(leaf) for leaf in self._observations.split(own)]
        given = dict(zip(self._paths, leaves, strict=True))
        given[AGENT,] = torch.tensor(self._index).expand(rows)
        if self._is_always_masked:
            mask = None if self._mask_leaf is None else as_masks(leaves[self._mask_leaf])
            given[MASK,] = self._shared_mask(mask, rows)
        return completed(self._whole, given, rows)

    def _shared_mask(self, own: Tensor | None, rows: int) -> Tensor:
        if own is None:
            return torch.tensor(self._open).expand(rows, -1)
        return _set_into(self._open, self._choices, own)


def _set_into(row: np.ndarray, columns: slice, own: Tensor) -> Tensor:
    """`row` for each row of `own`, which takes the place of these columns."""
    before, after = (
        torch.tensor(side, device=own.device).expand(own.shape[0], -1)
        for side in (row[: columns.start], row[columns.stop :])
    )
    return torch.cat([part for part in (before, own, after) if part.shape[1]], dim=1)
