"""`predict`, for any policy: from raw observations, checked, to actions that are in the space."""

from collections.abc import Mapping

import numpy as np
from gymnasium import Space
from torch import Tensor

from ppo.errors import InputError, RunError
from ppo.interfaces import Action, Observation, UserCode
from ppo.nn.batches import completed, states_tensor, to_numpy
from ppo.nn.choosing import Chooser
from ppo.nn.memory import Memory
from ppo.nn.provenance import provenance_of
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import map_leaves, walk
from ppo.utils.seeds import derive_seed
from ppo.vector.masks import as_masks, as_pairs, mask_leaf, may_be_paired


class Predictor(Chooser):
    """Keeps what `predict` needs between calls: a memory and a random stream."""

    def __init__(
        self, policy: UserCode, spaces: tuple[Space, Space], seed: int | None = None
    ) -> None:
        super().__init__(policy, ActionLayout(spaces[1]))
        self._whole = ObservationLayout(spaces[0])
        self.observations = self._whole.for_actor(provenance_of(policy).critic_only)
        self.memory: Memory | None = None
        self._mask_leaf = mask_leaf(self.observations, self.actions)
        self._agents: dict[str, Predictor] = {}  # in a game of many
        self.reseed(seed)

    def __call__(
        self,
        obs: Observation,
        deterministic: bool = True,
        mask: object = None,
        agent: object = None,
    ) -> Action:
        if agent is not None:
            predictor = self._of_agent(agent)
            try:
                return predictor(obs, deterministic, mask)
            except InputError as error:
                raise InputError(f"agent {agent!r}: {error}") from None
        self._check_call(obs, mask)
        try:
            leaves, batch = self._read_observation(obs)
            allowed = self._read_mask(mask, batch)
        except InputError as error:
            raise InputError(f"predict() got {error}.") from None
        rows, layout = len(leaves[0]), self.actions
        memory = self._memory_for(rows)
        seen = states_tensor(self.observations, leaves)
        allowed = self.mask_in(seen) if allowed is None else allowed
        noise = layout.no_noise((rows,)) if deterministic else layout.draw_noise(self._rng, (rows,))
        states = self.whole(seen, rows)
        flat, kept = self.choose(
            states, allowed, memory.read(seen) if memory else None, noise, deterministic
        )
        if np.isnan(flat).any():
            raise RunError("the policy's output is not finite: its weights have diverged.")
        if memory and kept is not None:
            memory.write(seen, kept)
        self.memory, flat = memory, layout.bound(flat)
        return layout.to_batch(flat) if batch else layout.to_list(flat)[0]

    def reset(self) -> None:
        for predictor in (self, *self._agents.values()):
            predictor.memory = None

    def reseed(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(derive_seed(seed, "sampling"))

    @property
    def reads_mask(self) -> bool:
        """Whether the observation holds a mask, which serves where no other is given."""
        return self._mask_leaf is not None and not provenance_of(self.policy).ignores_masks

    def mask_in(self, states: Observation) -> Observation:
        if not self.reads_mask:
            return None
        return as_masks(self.observations.split(states)[self._mask_leaf or 0])

    def whole(self, seen: Observation, rows: int) -> Observation:
        """The states that `act` takes, from the actor's keys alone. The values are of no use."""
        if self.observations is self._whole:
            return seen
        return completed(self._whole, dict(walk(seen)), rows)

    def _memory_for(self, rows: int) -> Memory | None:
        if self.memory is None and (size := getattr(self.policy, "memory_size", 0)):
            game = provenance_of(self.policy).agents
            return Memory(size, rows, len(game["agents"]) if game else 1)
        if self.memory and len(self.memory.table) != rows:
            raise InputError(
                f"the policy remembers {len(self.memory.table)} episodes and got {rows} "
                "observations: call reset() first."
            )
        return self.memory

    def _check_call(self, obs: Observation, mask: object) -> None:
        provenance = provenance_of(self.policy)
        if provenance.agents and not (isinstance(obs, Mapping) and "agent" in obs):
            first = provenance.agents["agents"][0][0]
            raise InputError(f"this policy plays many agents: call predict(obs, agent={first!r}).")
        if provenance.needs_mask and mask is None and not self.reads_mask:
            raise InputError(
                "this policy was trained with action masks: call predict(obs, mask=mask)."
            )

    def _of_agent(self, agent: object) -> "Predictor":
        from ppo.nn.agents import OneAgent

        if not provenance_of(self.policy).agents:
            raise InputError(
                "predict() got an agent, but train() didn't make this policy for a game of many: "
                "leave `agent` out."
            )
        if str(agent) not in self._agents:
            one = OneAgent(self.policy, agent)
            self._agents[str(agent)] = Predictor(one, one.spaces)
        predictor: UserCode = self._agents[str(agent)]
        predictor.policy.follow_shared()
        predictor._rng = self._rng  # noqa: SLF001
        return predictor

    def _read_observation(self, obs: Observation) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """Checked leaves with a batch axis, and the batch's shape: () for one observation."""
        layout = self.observations
        if isinstance(obs, Tensor | dict):
            obs = map_leaves(lambda x: to_numpy(x) if isinstance(x, Tensor) else x, obs)
        batch = layout.batch_shape(obs)
        leaves = layout.convert(obs, batch, grows=True)
        if complaint := layout.complaint(leaves):
            raise InputError(complaint)
        return leaves if batch else [leaf[None] for leaf in leaves], batch

    def _read_mask(self, mask: object, batch: tuple[int, ...]) -> np.ndarray | None:
        if mask is None or not self.actions.mask_size:
            return None
        layout = self.actions
        if is_table := may_be_paired(layout) and getattr(mask, "shape", 0) == (
            *batch,
            *layout.choices,
        ):
            layout = ActionLayout(as_pairs(layout.space))  # though it didn't learn with such masks
        allowed = layout.convert_mask(mask, batch).reshape(-1, layout.mask_size)
        if not layout.has_choice(allowed).all():
            raise InputError("an action mask that allows no action")
        return allowed.reshape(-1, *layout.choices) if is_table else allowed


def predicts_by_act(policy: object) -> bool:
    """Whether it is played through `act`: it has no `predict` but the one that it has from here."""
    predict = getattr(policy, "predict", None)
    if predict is None:
        return hasattr(policy, "act")
    is_ours = getattr(predict, "__module__", "").startswith("ppo.nn.")
    return is_ours and not hasattr(predict, "__wrapped__")
