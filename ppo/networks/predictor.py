"""Deploying a policy: from raw observations, checked, to actions that are in the space."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ppo.errors import InputError, RunError, notice_once
from ppo.interfaces import Action, Observation
from ppo.networks.batches import states_tensor, to_numpy
from ppo.networks.provenance import Provenance
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import map_leaves
from ppo.utils.seeds import derive_seed
from ppo.vector.masks import as_masks, mask_leaf

if TYPE_CHECKING:
    from ppo.networks.agents import Seat

# From states, masks, memory and noise to flat actions and the next memory.
Choose = Callable[
    [Observation, np.ndarray | None, Tensor | None, np.ndarray], tuple[np.ndarray, Tensor | None]
]


class Predictor:
    """Keeps what `predict` needs between calls: a memory and a random stream."""

    def __init__(
        self, observations: ObservationLayout, actions: ActionLayout, seed: int | None
    ) -> None:
        self.observations, self.actions = observations, actions
        self.memory: Tensor | None = None
        self._mask_leaf = mask_leaf(observations, actions)
        self._seats: dict[str, tuple[Seat, Predictor]] = {}  # by agent, in a game of many
        self.reseed(seed)

    def reseed(self, seed: int | None) -> None:
        self.rng = np.random.default_rng(derive_seed(seed, "sampling"))

    def reads_mask(self, provenance: Provenance) -> bool:
        """Whether the observation holds a mask, which serves where no other is given."""
        return self._mask_leaf is not None and not provenance.released_masks_only

    def mask_in(self, states: Observation) -> Tensor:
        return as_masks(torch.as_tensor(self.observations.split(states)[self._mask_leaf or 0]))

    @torch.no_grad()
    def predict(
        self,
        choose: Choose,
        obs: Observation,
        deterministic: bool,
        mask: object,
        provenance: Provenance,
        agent: object = None,
    ) -> Action:
        if agent is not None:
            seat, own = self._seat(agent, provenance)
            own.rng, choose = self.rng, partial(_choose_in_seat, seat, provenance, choose)
            try:
                return own.predict(choose, obs, deterministic, mask, seat.provenance(provenance))
            except InputError as error:
                raise InputError(f"agent {agent!r}: {error}") from None
        if provenance.agents and not (isinstance(obs, Mapping) and "agent" in obs):
            first = provenance.agents["agents"][0][0]
            raise InputError(f"this policy plays many agents: call predict(obs, agent={first!r}).")
        if provenance.needs_mask and mask is None and not self.reads_mask(provenance):
            lack = "this policy was trained with action masks: call predict(obs, mask=mask)."
            if not provenance.mask_is_optional:
                raise InputError(lack)
            notice_once(f"warning: {lack}")
        try:
            leaves, batch = self._read_observation(obs)
            allowed = self._read_mask(mask, batch)
        except InputError as error:
            raise InputError(f"predict() got {error}.") from None
        if allowed is None and self.reads_mask(provenance):
            allowed = as_masks(leaves[self._mask_leaf or 0])
        rows, layout = len(leaves[0]), self.actions
        if self.memory is not None and len(self.memory) != rows:
            raise InputError(
                f"the policy remembers {len(self.memory)} episodes and got {rows} observations: "
                "call reset() first."
            )
        noise = layout.no_noise((rows,)) if deterministic else layout.draw_noise(self.rng, (rows,))
        states = states_tensor(self.observations, leaves)
        flat, self.memory = choose(states, allowed, self.memory, noise)
        if np.isnan(flat).any():
            raise RunError("the policy's output is not finite: its weights have diverged.")
        flat = layout.bound(flat)
        return layout.to_batch(flat) if batch else layout.to_list(flat)[0]

    def _seat(self, agent: object, provenance: Provenance) -> tuple["Seat", "Predictor"]:
        """With a predictor for that agent's own spaces."""
        from ppo.networks.agents import Seat

        if not provenance.agents:
            raise InputError(
                "predict() got an agent, but train() didn't make this policy for a game of many: "
                "leave `agent` out."
            )
        if str(agent) not in self._seats:
            seat = Seat(provenance, agent, self.observations)
            self._seats[str(agent)] = seat, Predictor(seat.observations, seat.actions, None)
        return self._seats[str(agent)]

    def _read_observation(self, obs: Observation) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """Checked leaves with a batch axis, and the batch's shape: () for one observation."""
        layout = self.observations
        if isinstance(obs, Tensor | dict):
            obs = map_leaves(lambda x: to_numpy(x) if isinstance(x, Tensor) else x, obs)
        first = layout.split(obs)[0]
        try:
            shape = np.shape(first)
        except ValueError:
            raise InputError("a ragged observation (is it the pair from reset()?)") from None
        batch = shape[:1] if shape and shape[1:] == layout.leaves[0].shape else ()
        leaves = layout.convert(obs, batch)
        if complaint := layout.complaint(leaves):
            raise InputError(complaint)
        return leaves if batch else [leaf[None] for leaf in leaves], batch

    def _read_mask(self, mask: object, batch: tuple[int, ...]) -> np.ndarray | None:
        if mask is None or not self.actions.mask_size:
            return None
        allowed = self.actions.convert_mask(mask, batch).reshape(-1, self.actions.mask_size)
        if not self.actions.has_choice(allowed).all():
            raise InputError("an action mask that allows no action")
        return allowed


def _choose_in_seat(
    seat: "Seat",
    provenance: Provenance,
    choose: Choose,
    states: Observation,
    mask: np.ndarray | None,
    memory: Tensor | None,
    noise: np.ndarray,
) -> tuple[np.ndarray, Tensor | None]:
    allowed = seat.mask(None if mask is None else torch.tensor(mask), len(noise), provenance)
    draws = seat.noise(torch.tensor(noise)).numpy()
    flat, memory = choose(seat.states(states), map_leaves(to_numpy, allowed), memory, draws)
    return flat[:, seat.columns], memory
