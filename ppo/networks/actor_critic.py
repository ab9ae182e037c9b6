"""The policy and value network."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.settings import DEFAULTS, parse_argument
from ppo.errors import InputError, RunError
from ppo.networks.batches import actions_tensor, assign, flat_actions, states_tensor, to_numpy
from ppo.networks.distributions import ActionHead
from ppo.networks.encoders import DefaultEncoder, Inputs, UserEncoder
from ppo.networks.normalizers import Moments, Normalizer
from ppo.networks.provenance import Provenance
from ppo.networks.threads import torch_threads
from ppo.networks.trunk import Trunk
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.importing import name_of
from ppo.utils.nested import map_leaves
from ppo.utils.seeds import derive_seed


class ActorCritic(nn.Module):
    """One trunk with an action head and a value head, for any supported pair of spaces.

    It takes raw observations, and gives actions in the environment's units and values in reward
    units. Its normalizers change only in `update_normalizers`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        hidden: Sequence[int] = DEFAULTS.hidden,
        separate_critic: bool = False,
        recurrent: bool = False,
        encoder: Any = None,
        initial_std: float = DEFAULTS.initial_std,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.observation_layout = ObservationLayout(observation_space)
        self.action_layout = ActionLayout(action_space)
        self.observation_space, self.action_space = (
            self.observation_layout.space,
            self.action_layout.space,
        )
        hidden, seed = parse_argument("hidden", hidden), parse_argument("seed", seed)
        self.provenance = Provenance()
        self.provenance.architecture = {
            "hidden": list(hidden),
            "separate_critic": bool(separate_critic),
            "recurrent": bool(recurrent),
            "encoder": None if encoder is None else name_of(encoder),
        }
        if seed is None:  # so that torch.manual_seed serves as well
            seed = int(torch.randint(2**62, (), device="cpu"))
        # The orthogonal weights would round differently for each number of threads.
        with torch.random.fork_rng(devices=[]), torch_threads(1):
            torch.default_generator.manual_seed(derive_seed(seed, "weights"))
            self.inputs = Inputs(self.observation_layout)
            self.trunks = nn.ModuleList(
                Trunk(self._make_encoder(encoder), hidden, recurrent)
                for _ in range(2 if separate_critic else 1)
            )
            size: Any = self.trunks[0].size
            self.actor = nn.Linear(size, self.action_layout.num_outputs)
            self.critic = nn.Linear(size, 1)
            self._initialize()
        self.head = ActionHead(self.action_layout, parse_argument("initial_std", initial_std))
        self.value_normalizer = Normalizer(1)
        self.memory_size: int = 2 * size * len(self.trunks) if recurrent else 0
        self.trained_steps = 0
        self._reseed(seed)
        self._memory: Tensor | None = None

    def forward(
        self, states: Any, memory: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The action head's inputs, the values, and the next memory. Most callers want `act`."""
        leaves = self.inputs.leaves(states)
        inputs: Any = self.inputs, leaves, *self.inputs(leaves)
        memories: Sequence[Any] = [None] * len(self.trunks)
        if self.memory_size:
            memory = (
                inputs[2].new_zeros(len(leaves[0]), self.memory_size) if memory is None else memory
            )
            memories = self._here(memory).chunk(len(self.trunks), dim=1)
        results = [
            trunk(inputs, part, self._here(starts))
            for trunk, part in zip(self.trunks, memories, strict=True)
        ]
        scale, shift = self.value_normalizer.scale, self.value_normalizer.shift
        values = self.critic(results[-1][0])[:, 0] * scale + shift
        kept = [part for _, part in results if part is not None]
        return self.actor(results[0][0]), values, torch.cat(kept, dim=1) if kept else None

    def act(
        self,
        states: Any,
        actions: Any = None,
        *,
        mask: Any = None,
        memory: Tensor | None = None,
        starts: Tensor | None = None,
        noise: Any = None,
    ) -> dict[str, Any]:
        """Sample actions for a batch of states, or score the `actions` given.

        Returns `a`, the unclipped actions, and `log_pi_a`, `ent` and `v`, each (rows,).
        A recurrent policy takes each row's `memory` (zeros if not given) and returns the next as
        `memory`. With `starts`, rows are sequences laid end to end, and only the memory of each
        one's first row is read. `noise` replaces the policy's own random draws.
        """
        outputs, values, memory = self(states, memory, starts)
        mask = None if mask is None else self._here(mask).bool()
        if actions is None:
            if noise is None:
                noise = self.action_layout.draw_noise(self._rng, (len(outputs),))
            flat = self.head.choose(outputs.detach(), mask, self._here(noise)).detach()
            actions = actions_tensor(self.action_layout, flat)
        else:
            flat = self._here(flat_actions(self.action_layout, actions, len(outputs)))
        log_prob, entropy = self.head.score(outputs, mask, flat)
        result = {"a": actions, "log_pi_a": log_prob, "ent": entropy, "v": values}
        return result if memory is None else result | {"memory": memory}

    @torch.no_grad()
    def predict(self, obs: Any, deterministic: bool = True, mask: Any = None) -> Any:
        """An action in the space for one raw observation, or a batch of them for a batch."""
        leaves, batch = self._read_observation(obs)
        rows = batch[0] if batch else 1
        allowed = self._read_mask(mask, batch)
        if self._memory is not None and len(self._memory) != rows:
            raise InputError(
                f"the policy remembers {len(self._memory)} episodes and got {rows} observations: "
                "call reset() first."
            )
        outputs, _, self._memory = self(
            states_tensor(self.observation_layout, leaves), self._memory
        )
        noise = self.action_layout.no_noise((rows,))
        if not deterministic:
            noise = self.action_layout.draw_noise(self._rng, (rows,))
        if not outputs.isfinite().all():
            raise RunError("the policy's output is not finite: its weights have diverged.")
        flat = to_numpy(self.head.choose(outputs, self._here(allowed), self._here(noise)))
        flat = self.action_layout.bound(flat)
        return self.action_layout.to_batch(flat) if batch else self.action_layout.to_list(flat)[0]

    def reset(self) -> None:
        """Clear the memory that `predict` keeps. Call it at the start of each episode."""
        self._memory = None

    def value_loss(self, v: Tensor, returns: Any) -> Tensor:
        """The mean squared error, in units of the returns' spread, so that it fits any reward."""
        error = v.reshape(-1) - self._here(returns).reshape(v.numel())
        return (error / self.value_normalizer.scale).square().mean()

    def update_normalizers(self, states: Any, returns: Any) -> None:
        """Take in a rollout's states and returns. Call it after the epochs on that rollout."""
        self._absorb(self._measure(states, returns))

    def _measure(self, states: Any, returns: Any) -> list[Moments]:
        arrays = [to_numpy(values) for values in self.observation_layout.split(states)]
        returns = to_numpy(returns).reshape(-1, 1)
        if not np.isfinite(returns).all() or self.observation_layout.complaint(arrays):
            raise InputError("the states or returns hold NaN or infinity; nothing was updated.")
        return [*self.inputs.measure(states), Moments.of(returns)]

    def _absorb(self, moments: list[Moments]) -> None:
        self.inputs.update(moments[:-1])
        self._rescale_values(moments[-1])

    def _knows_value_scale(self) -> bool:
        return bool(self.value_normalizer.var.item())

    def _add_to_values(self, offset: float) -> None:
        bias = self.critic.bias
        assign(bias, to_numpy(bias) + offset / self.value_normalizer.scale.item())

    def _rescale_values(self, returns: Moments) -> None:
        """Move the value scale, and the value head against it (PopArt: van Hasselt et al., 2016).

        Otherwise every predicted value would jump with the statistics, and the jumps would feed
        back into the returns through bootstrapping.
        """
        normalizer, weight, bias = self.value_normalizer, self.critic.weight, self.critic.bias
        shift, scale = normalizer.shift.item(), normalizer.scale.item()
        was_known = self._knows_value_scale()
        normalizer.update(returns)
        new_shift, new_scale = normalizer.shift.item(), normalizer.scale.item()
        if was_known:
            assign(weight, to_numpy(weight) * (scale / new_scale))
            assign(bias, (bias.item() * scale + shift - new_shift) / new_scale)
        else:  # what was learned at a scale of 1 is only noise beside tiny returns
            assign(weight, to_numpy(weight) * min(scale / new_scale, 1))
            assign(bias, 0)

    def _reseed(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(derive_seed(seed, "sampling"))

    def _make_encoder(self, encoder: Any) -> nn.Module:
        return DefaultEncoder(self.inputs) if encoder is None else UserEncoder(self.inputs, encoder)

    def _initialize(self) -> None:
        """Orthogonal weights, with heads that start out even in actions and zero in value."""
        if self.actor.weight.is_meta:
            return
        gains: dict[Any, float] = {self.actor: 0.01, self.critic: 0.0}
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d) and ".encoder.module" not in name:
                nn.init.orthogonal_(module.weight, gains.get(module, math.sqrt(2)))
                nn.init.zeros_(module.bias)  # type: ignore[arg-type]

    def _here(self, values: Any) -> Any:
        return None if values is None else torch.as_tensor(values, device=self.actor.weight.device)

    def _read_observation(self, obs: Any) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """Checked leaves with a batch axis, and the batch's shape: () for one observation."""
        layout, first = self.observation_layout, self.observation_layout.leaves[0]
        try:
            if isinstance(obs, Tensor | dict):
                obs = map_leaves(lambda x: to_numpy(x) if isinstance(x, Tensor) else x, obs)
            try:
                shape = np.shape(layout.split(obs)[0])
            except ValueError as error:
                if isinstance(error, InputError):
                    raise
                raise InputError("a ragged observation (is it the pair from reset()?)") from None
            batch = shape[:1] if shape and shape[1:] == first.shape else ()
            leaves = layout.convert(obs, batch)
            if complaint := layout.complaint(leaves):
                raise InputError(complaint)
        except InputError as error:
            raise InputError(f"predict() got {error}.") from None
        return leaves if batch else [leaf[None] for leaf in leaves], batch

    def _read_mask(self, mask: Any, batch: tuple[int, ...]) -> np.ndarray | None:
        if mask is None or not self.action_layout.mask_size:
            if self.provenance.needs_mask:
                raise InputError(
                    "this policy was trained with action masks: call predict(obs, mask=mask)."
                )
            return None
        try:
            allowed = self.action_layout.convert_mask(mask, batch).reshape(
                -1, self.action_layout.mask_size
            )
        except InputError as error:
            raise InputError(f"predict() got {error}.") from None
        if not self.action_layout.has_choice(allowed).all():
            raise InputError("predict() got an action mask that allows no action.")
        return allowed
