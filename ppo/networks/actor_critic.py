"""The policy and value network."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.settings import DEFAULTS, parse_argument
from ppo.errors import InputError
from ppo.interfaces import Action, Observation, UserCode
from ppo.networks.batches import (
    ArrayLike,
    actions_tensor,
    flat_actions,
    module_list,
    on_device,
    to_numpy,
)
from ppo.networks.distributions import ActionHead
from ppo.networks.encoders import DefaultEncoder, UserEncoder
from ppo.networks.inputs import Inputs
from ppo.networks.normalizers import Moments, ValueNormalizer
from ppo.networks.predictor import Predictor
from ppo.networks.provenance import Provenance
from ppo.networks.threads import seeded
from ppo.networks.trunk import Trunk
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.importing import name_of
from ppo.utils.nested import Nested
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
        encoder: UserCode = None,
        initial_std: float = DEFAULTS.initial_std,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.observation_layout = observations = ObservationLayout(observation_space)
        self.action_layout = actions = ActionLayout(action_space)
        self.observation_space, self.action_space = observations.space, actions.space
        hidden, seed = parse_argument("hidden", hidden), parse_argument("seed", seed)
        architecture = {
            "hidden": list(hidden),
            "separate_critic": bool(separate_critic),
            "recurrent": bool(recurrent),
            "encoder": None if encoder is None else name_of(encoder),
        }
        if seed is None:  # so that torch.manual_seed serves as well
            seed = int(torch.randint(2**62, (), device="cpu"))
        with seeded(derive_seed(seed, "weights")):
            self.inputs = Inputs(observations)
            trunks = [
                Trunk(self._make_encoder(encoder), hidden, recurrent)
                for _ in range(2 if separate_critic else 1)
            ]
            self.trunks = module_list(trunks)
            self.actor = nn.Linear(trunks[0].size, actions.num_outputs)
            self.critic = nn.Linear(trunks[-1].size, 1)
            self._initialize()
        self.head = ActionHead(actions, parse_argument("initial_std", initial_std))
        self.value_normalizer = ValueNormalizer()
        self.memory_size = sum(2 * trunk.size for trunk in trunks) if recurrent else 0
        self.trained_steps = 0
        self.provenance = Provenance(architecture)
        self.predictor = Predictor(observations, actions, seed)

    def forward(
        self, states: Observation, memory: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The action head's inputs, the values, and the next memory. Most callers want `act`."""
        normalized = self.inputs(states)
        memories: Sequence[Tensor | None] = [None] * len(self.trunks)
        if self.memory_size:
            if memory is None:
                memory = normalized.vector.new_zeros(len(normalized.vector), self.memory_size)
            memories = self._here(memory).chunk(len(self.trunks), dim=1)
        features, kept = zip(
            *(
                trunk(normalized, part, self._here(starts))
                for trunk, part in zip(self.trunks, memories, strict=True)
            ),
            strict=True,
        )
        scale, shift = self.value_normalizer.scale, self.value_normalizer.shift
        values = self.critic(features[-1])[:, 0] * scale + shift
        return self.actor(features[0]), values, None if kept[0] is None else torch.cat(kept, dim=1)

    def act(
        self,
        states: Observation,
        actions: Action = None,
        *,
        mask: ArrayLike | None = None,
        memory: Tensor | None = None,
        starts: Tensor | None = None,
        noise: ArrayLike | None = None,
    ) -> dict[str, Nested]:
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
                noise = self.action_layout.draw_noise(self.predictor.rng, (len(outputs),))
            flat = self.head.choose(outputs.detach(), mask, self._here(noise)).detach()
            actions = actions_tensor(self.action_layout, flat)
        else:
            flat = self._here(flat_actions(self.action_layout, actions, len(outputs)))
        log_prob, entropy = self.head.score(outputs, mask, flat)
        result = {"a": actions, "log_pi_a": log_prob, "ent": entropy, "v": values}
        return result if memory is None else result | {"memory": memory}

    def predict(self, obs: Observation, deterministic: bool = True, mask: object = None) -> Action:
        """An action in the space for one raw observation, or a batch of them for a batch."""
        needs_mask = self.provenance.needs_mask
        return self.predictor.predict(partial(choose, self), obs, deterministic, mask, needs_mask)

    def reset(self) -> None:
        """Clear the memory that `predict` keeps. Call it at the start of each episode."""
        self.predictor.memory = None

    def value_loss(self, v: Tensor, returns: ArrayLike) -> Tensor:
        """The mean squared error, in units of the returns' spread, so that it fits any reward."""
        return self.value_normalizer.loss(v, returns)

    def update_normalizers(self, states: Observation, returns: ArrayLike) -> None:
        """Take in a rollout's states and returns. Call it after the epochs on that rollout."""
        take_in(self, measure(self, states, returns))

    def _make_encoder(self, encoder: UserCode) -> DefaultEncoder | UserEncoder:
        return DefaultEncoder(self.inputs) if encoder is None else UserEncoder(self.inputs, encoder)

    def _initialize(self) -> None:
        """Orthogonal weights, with heads that start out even in actions and zero in value."""
        if self.actor.weight.is_meta:
            return
        gains: dict[nn.Module, float] = {self.actor: 0.01, self.critic: 0.0}
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d) and ".encoder.module" not in name:
                nn.init.orthogonal_(module.weight, gains.get(module, math.sqrt(2)))
                nn.init.zeros_(module.bias)  # type: ignore[arg-type]

    def _here(self, values: ArrayLike | None) -> Nested:
        return on_device(values, self.value_normalizer.scale.device)


def choose(
    policy: ActorCritic,
    states: Observation,
    mask: np.ndarray | None,
    memory: Tensor | None,
    noise: np.ndarray,
) -> tuple[np.ndarray, Tensor | None]:
    """Flat actions, which are NaN if the weights have diverged, and the next memory."""
    outputs, _, memory = policy(states, memory)
    device = outputs.device
    flat = to_numpy(policy.head.choose(outputs, on_device(mask, device), on_device(noise, device)))
    return flat if outputs.isfinite().all() else flat * np.nan, memory


def value_head(policy: ActorCritic) -> nn.Linear | None:
    """The last layer of the critic, unless a subclass has put something else there."""
    last = list(policy.critic.modules())[-1]
    return last if isinstance(last, nn.Linear) and last.bias is not None else None


def measure(policy: ActorCritic, states: Observation, returns: ArrayLike) -> list[Moments]:
    """The first half of `update_normalizers`. Ranks pool the result before the second."""
    layout, column = policy.observation_layout, to_numpy(returns).reshape(-1, 1)
    if not np.isfinite(column).all() or layout.complaint(list(map(to_numpy, layout.split(states)))):
        raise InputError("the states or returns hold NaN or infinity; nothing was updated.")
    return [*policy.inputs.measure(states), Moments.of(column)]


def take_in(policy: ActorCritic, moments: list[Moments]) -> None:
    policy.inputs.update(moments[:-1])
    policy.value_normalizer.rescale(value_head(policy), moments[-1])
