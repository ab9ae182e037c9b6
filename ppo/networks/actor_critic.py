"""The policy and value network."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.literals import recorded
from ppo.config.settings import DEFAULTS, parse_argument
from ppo.errors import InputError
from ppo.interfaces import Action, Observation, Settings, UserCode
from ppo.networks.actor_view import ActorView
from ppo.networks.batches import ArrayLike, for_statistics, module_list, on_device, to_numpy
from ppo.networks.bounded import HEADS
from ppo.networks.encoders import DefaultEncoder, UserEncoder
from ppo.networks.inputs import Inputs, complaint
from ppo.networks.keys import named_paths
from ppo.networks.normalizers import Moments, ValueNormalizer
from ppo.networks.predictor import Predictor
from ppo.networks.provenance import Provenance
from ppo.networks.threads import seeded
from ppo.networks.trunk import ACTION_GAIN, HIDDEN_GAIN, VALUE_GAIN, Trunk, initialize
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.importing import name_of
from ppo.utils.nested import Nested
from ppo.utils.seeds import derive_seed


class ActorCritic(nn.Module):
    """One trunk with an action head and a value head, for any supported pair of spaces.

    It takes raw observations, and gives actions in the environment's units and values in reward
    units. Its normalizers change only in `update_normalizers`. The keywords mean what the flags of
    `ppo train` do; `critic_hidden` and `critic_only` each give the value its own trunk.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        hidden: Sequence[int] = DEFAULTS.hidden,
        activation: str = DEFAULTS.activation,
        layer_norm: bool = False,
        separate_critic: bool = False,
        critic_hidden: Sequence[int] | None = None,
        critic_only: Sequence[str] = (),
        raw_observations: bool | Sequence[str] = False,
        distribution: str = DEFAULTS.distribution,
        recurrent: bool = False,
        encoder: UserCode = None,
        encoder_kwargs: Mapping[str, object] | str | None = None,
        initial_std: float = DEFAULTS.initial_std,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.observation_layout = observations = ObservationLayout(observation_space)
        self.action_layout = actions = ActionLayout(action_space)
        self.observation_space, self.action_space = observations.space, actions.space
        shape = _checked_shape(
            encoder,
            hidden=hidden,
            activation=activation,
            layer_norm=layer_norm,
            separate_critic=bool(separate_critic),
            critic_hidden=critic_hidden,
            critic_only=critic_only,
            raw_observations=raw_observations,
            distribution=distribution,
            recurrent=bool(recurrent),
            encoder_kwargs=encoder_kwargs,
        )
        raw = named_paths(observations, "raw_observations", shape["raw_observations"])
        unseen = named_paths(observations, "critic_only", shape["critic_only"])
        self.actor_view = ActorView(observations, unseen) if unseen else None
        seen = self.actor_view.layout if self.actor_view else observations
        seed = parse_argument("seed", seed)
        if seed is None:  # so that torch.manual_seed serves as well
            seed = int(torch.randint(2**62, (), device="cpu"))
        with seeded(derive_seed(seed, "weights")):
            self.inputs = Inputs(observations, raw)
            trunks = [self._make_trunk(seen, shape["hidden"], shape)]
            if separate_critic or unseen or shape["critic_hidden"] is not None:
                widths = shape["hidden" if shape["critic_hidden"] is None else "critic_hidden"]
                trunks.append(self._make_trunk(observations, widths, shape))
            self.trunks = module_list(trunks)
            self.actor = nn.Linear(trunks[0].size, actions.num_outputs)
            self.critic = nn.Linear(trunks[-1].size, 1)
            self._initialize()
        self.head = HEADS[shape["distribution"]](
            actions, parse_argument("initial_std", initial_std)
        )
        self.value_normalizer = ValueNormalizer()
        self.memory_size = sum(2 * trunk.size for trunk in trunks) if recurrent else 0
        self.trained_steps = 0
        self.provenance = Provenance(_architecture(shape))
        self.predictor = Predictor(seen, actions, seed)

    def forward(
        self, states: Observation, memory: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The action head's inputs, the values, and the next memory. Most callers want `act`."""
        normalized = self.inputs(states)
        memories: Sequence[Tensor | None] = [None] * len(self.trunks)
        if self.memory_size:
            if memory is None:
                memory = normalized.vector.new_zeros(len(normalized.vector), self.memory_size)
            memories = self._here(memory).split([2 * trunk.size for trunk in self.trunks], dim=1)
        views = self.actor_view(normalized) if self.actor_view else normalized, normalized
        features, kept = zip(
            *(
                trunk(view, part, self._here(starts))
                for trunk, view, part in zip(self.trunks, views, memories, strict=False)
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
        if actions is None and noise is None:
            noise = self.action_layout.draw_noise(self.predictor.rng, (len(outputs),))
        if mask is None and self.predictor.reads_mask(self.provenance):
            mask = self.predictor.mask_in(states)
        result = self.head.act(outputs, actions, mask, noise) | {"v": values}
        return result if memory is None else result | {"memory": memory}

    def predict(
        self,
        obs: Observation,
        deterministic: bool = True,
        mask: object = None,
        agent: object = None,
    ) -> Action:
        """An action in the space for one raw observation, or a batch of them for a batch.

        In a game of many agents, `agent` names the one that has made this observation.
        """
        return self.predictor.predict(
            partial(choose, self), obs, deterministic, mask, self.provenance, agent
        )

    def reset(self) -> None:
        """Clear the memory that `predict` keeps. Call it at the start of each episode."""
        self.predictor.memory = None

    def value_loss(self, v: Tensor, returns: ArrayLike) -> Tensor:
        """The mean squared error, in units of the returns' spread, so that it fits any reward."""
        return self.value_normalizer.loss(v, returns)

    def update_normalizers(self, states: Observation, returns: ArrayLike) -> None:
        """Take in a rollout's states and returns. Call it after the epochs on that rollout."""
        take_in(self, measure(self, states, returns))

    def _make_trunk(
        self, layout: ObservationLayout, widths: Sequence[int], shape: Settings
    ) -> Trunk:
        encoder = (
            DefaultEncoder(layout)
            if shape["encoder"] is None
            else UserEncoder(
                layout, self.inputs.raw_paths, shape["encoder"], shape["encoder_kwargs"]
            )
        )
        return Trunk(encoder, widths, shape["activation"], shape["layer_norm"], shape["recurrent"])

    def _initialize(self) -> None:
        gains: dict[nn.Module, float] = {self.actor: ACTION_GAIN, self.critic: VALUE_GAIN}
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d) and ".encoder.module" not in name:
                initialize(module, gains.get(module, HIDDEN_GAIN))

    def _here(self, values: ArrayLike | None) -> Nested:
        return on_device(values, self.value_normalizer.scale.device)


def _checked_shape(encoder: UserCode, **given: object) -> Settings:
    shape = {name: parse_argument(name, value) for name, value in given.items()}
    if shape["encoder_kwargs"] and encoder is None:
        raise InputError("encoder_kwargs are the arguments of an encoder: name one, or drop them.")
    for name in ("activation", "layer_norm"):
        if shape[name] != getattr(DEFAULTS, name) and not (
            shape["hidden"] or shape["critic_hidden"]
        ):
            raise InputError(f"{name} is for the hidden layers, and there are none: set hidden.")
    return shape | {"encoder": encoder}


def _architecture(shape: Settings) -> Settings:
    """The keywords as plain data. Version 0.1 knows four, and reads a file that has no others."""
    plain = {name: list(value) if type(value) is tuple else value for name, value in shape.items()}
    plain["encoder"] = None if shape["encoder"] is None else name_of(shape["encoder"])
    plain["encoder_kwargs"] = recorded(shape["encoder_kwargs"])
    always = "hidden", "separate_critic", "recurrent", "encoder"
    return {k: v for k, v in plain.items() if k in always or shape[k] != getattr(DEFAULTS, k)}


def choose(
    policy: ActorCritic,
    states: Observation,
    mask: np.ndarray | None,
    memory: Tensor | None,
    noise: np.ndarray,
) -> tuple[np.ndarray, Tensor | None]:
    """Flat actions, which are NaN if the weights have diverged, and the next memory."""
    if policy.actor_view:
        states = policy.actor_view.with_blanks(states)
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
    layout, targets = policy.observation_layout, Moments.of(for_statistics(returns).reshape(-1, 1))
    if not np.isfinite(targets.mean).all() or complaint(layout, layout.split(states)):
        raise InputError("the states or returns hold NaN or infinity; nothing was updated.")
    return [*policy.inputs.measure(states), targets]


def take_in(policy: ActorCritic, moments: list[Moments]) -> None:
    policy.inputs.update(moments[:-1])
    policy.value_normalizer.rescale(value_head(policy), moments[-1])
