"""The stock policy, made of the parts in `ppo.nn`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.literals import recorded
from ppo.config.resolve import AUTO, Task, chosen_keywords, resolve
from ppo.config.settings import ARCHITECTURE, DEFAULTS, Config, parse_argument
from ppo.errors import InputError
from ppo.interfaces import Action, Observation, Settings, UserCode
from ppo.nn.batches import ArrayLike, module_list, on_device
from ppo.nn.bounded import DISTRIBUTIONS
from ppo.nn.encoders import ELEMENT_FEATURES, ElementEncoder, Encoder, initialize
from ppo.nn.heads import ACTION_GAIN, VALUE_GAIN, ElementHead
from ppo.nn.inputs import ObservationNormalizer
from ppo.nn.normalizers import ValueNormalizer, holding_updates
from ppo.nn.predictor import Predictor
from ppo.nn.provenance import SAVED_DEFAULTS, Provenance, check_fit
from ppo.nn.threads import seeded
from ppo.nn.trunk import Trunk
from ppo.nn.user_encoder import UserEncoder
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.importing import name_of
from ppo.utils.nested import KeyPath, Nested, map_leaves, pick
from ppo.utils.seeds import derive_seed
from ppo.vector.masks import as_pairs, may_be_paired


class ActorCritic(nn.Module):
    """One trunk with an action head and a value head, for any supported pair of spaces.

    It takes raw observations, and gives actions in the environment's units and values in reward
    units. Its normalizers change only in `update_normalizers`. The keywords and their defaults are
    those of `train`; `critic_hidden` and `critic_only` each give the value its own trunk.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        hidden: Sequence[int] = DEFAULTS.hidden,
        activation: str = AUTO,
        layer_norm: bool = AUTO,
        separate_critic: bool = AUTO,
        critic_hidden: Sequence[int] | None = AUTO,
        critic_only: Sequence[str] = (),
        raw_observations: bool | Sequence[str] = False,
        distribution: str = DEFAULTS.distribution,
        choose_from: bool | Sequence[str] = False,
        recurrent: bool = False,
        memory_last: bool = AUTO,
        encoder: UserCode = None,
        encoder_kwargs: Mapping[str, object] | str | None = None,
        initial_std: float = AUTO,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.observation_layout = observations = ObservationLayout(observation_space)
        self.action_layout = actions = ActionLayout(action_space)
        self.observation_space, self.action_space = observations.space, actions.space
        observations.require_whole()
        chosen = chosen_keywords(
            hidden=hidden, activation=activation, layer_norm=layer_norm,
            separate_critic=separate_critic, critic_hidden=critic_hidden, critic_only=critic_only,
            raw_observations=raw_observations, distribution=distribution, recurrent=recurrent,
            encoder=encoder, encoder_kwargs=encoder_kwargs, initial_std=initial_std,
            choose_from=choose_from, memory_last=memory_last,
        )  # fmt: skip
        if chosen.get("memory_last") and not chosen["recurrent"]:
            raise InputError("memory_last is for the LSTM, and there is none: set recurrent.")
        subclass = {} if type(self) is ActorCritic else {"policy": type(self)}
        config = resolve(SAVED_DEFAULTS.get({}) | chosen | subclass, Task(observations, actions))
        shape = _checked_shape(config)
        observations.named_paths("raw_observations", config.raw_observations)  # for its errors
        unseen = observations.named_paths("critic_only", config.critic_only)
        seed = parse_argument("seed", seed)
        if seed is None:  # so that torch.manual_seed serves as well
            seed = int(torch.randint(2**62, (), device="cpu"))
        with seeded(derive_seed(seed, "weights")):
            self._make_layers(config, observations.for_actor(unseen))
        self.memory_size = sum(trunk.memory_size for trunk in self.trunks)
        self.trained_steps = 0
        both, architecture = (observations.space, actions.space), _architecture(shape)
        noise = {"initial_std": config.initial_std} if "initial_std" in chosen else {}
        self.provenance = Provenance(
            both,
            critic_only=unseen,
            architecture=architecture,
            defaults={name: shape[name] for name in ARCHITECTURE if name not in chosen},
            network_settings={} if subclass else architecture | noise,
        )
        self.provenance.note_layers(self)
        self.predictor = Predictor(self, both, seed)

    def forward(
        self, states: Observation, memory: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The action head's inputs, the values, and the next memory. Most callers want `act`."""
        obs, trunks = self.inputs(states), self.trunks
        memories: Sequence[Tensor | None] = [None] * len(trunks)
        if self.memory_size:
            like = self.value_normalizer.scale
            if memory is None:
                rows = self.observation_layout.split(obs)[0].shape[0]
                memory = like.new_zeros(rows, self.memory_size)
            memories = on_device(memory, like.device).split([t.memory_size for t in trunks], 1)
            starts = on_device(starts, like.device)
        results = [trunk(obs, own, starts) for trunk, own in zip(trunks, memories, strict=True)]
        features, kept = zip(*results, strict=True)
        values = self.value_normalizer(self.critic(features[-1])[:, 0])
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
        one's first row is read. Without `noise`, it samples with torch's global generator.
        """
        outputs, values, memory = self(states, memory, starts)
        if mask is None and self.predictor.reads_mask:
            mask = self.predictor.mask_in(map_leaves(torch.as_tensor, states))
        inputs = (outputs, self._elements(states)) if self.chosen_sets else (outputs,)
        result = self.head(*inputs, actions, mask=mask, noise=noise) | {"v": values}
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
        return self.predictor(obs, deterministic, mask, agent)

    def reset(self) -> None:
        """Clear the memory that `predict` keeps. Call it at the start of each episode."""
        self.predictor.reset()

    def for_actions(self, action_space: spaces.Space) -> Self:
        """A copy for a space with room for more of the elements that it chooses from, or fewer."""
        twin, layout = copy.deepcopy(self), ActionLayout(action_space)
        if self.action_layout.paired and may_be_paired(layout):
            layout = ActionLayout(as_pairs(layout.space))
        if not (self.chosen_sets and twin.head.resize(layout.space)):
            check_fit(self, self.observation_space, layout.space)
        twin.action_layout, twin.action_space = layout, layout.space
        twin.provenance.spaces = both = twin.observation_space, twin.action_space
        twin.predictor = Predictor(twin, both)
        return twin

    def value_loss(self, v: Tensor, returns: ArrayLike) -> Tensor:
        """The mean squared error, in units of the returns' variance, so it fits any reward."""
        return self.value_normalizer.loss(v, returns)

    def update_normalizers(self, states: Observation, returns: ArrayLike) -> None:
        """Take in a rollout's states and returns. Call it after the epochs on that rollout."""
        last = list(self.critic.modules())[-1]  # a subclass may have put other layers there
        layer = last if isinstance(last, nn.Linear) and last.bias is not None else None
        with holding_updates() as updates:  # so that a NaN in either leaves both as they were
            self.inputs.update(states)
            self.value_normalizer.update(returns, layer)
        for update in updates:
            update.submit()

    def _make_layers(self, config: Config, seen: ObservationLayout) -> None:
        """`seen` is the part of an observation that the actor gets."""
        self.inputs = ObservationNormalizer(
            self.observation_space, raw=config.raw_observations, for_encoder=config.encoder is None
        )
        trunks = [self._make_trunk(config, seen, config.hidden)]
        if config.separate_critic or config.critic_only or config.critic_hidden is not None:
            widths = config.hidden if config.critic_hidden is None else config.critic_hidden
            trunks.append(self._make_trunk(config, self.observation_layout, widths))
        self.trunks = module_list(trunks)
        self.actor: UserCode = nn.Linear(trunks[0].size, self.action_layout.num_outputs)
        self.critic = nn.Linear(trunks[-1].size, 1)
        for layer in [layer for trunk in trunks for layer in trunk.layers]:
            initialize(layer)
        initialize(self.actor, ACTION_GAIN)
        initialize(self.critic, VALUE_GAIN)
        self.head: UserCode = DISTRIBUTIONS[config.distribution](
            self.action_space, config.initial_std
        )
        self.value_normalizer = ValueNormalizer()
        self.chosen_sets: list[KeyPath] = []  # that of each choice among elements
        if config.choose_from:
            self._make_element_head(config, seen)

    def _make_element_head(self, config: Config, seen: ObservationLayout) -> None:
        """It has encoders of its own, so it serves behind any trunk."""
        keys: Nested = [True] if config.choose_from is True else config.choose_from
        sets = [None if key == "none" else seen.named_set("choose_from", key) for key in keys]
        self.chosen_sets = [one.path for one in sets if one]
        self.choosers = module_list(ElementEncoder(one.space) for one in sets if one)
        self.actor = nn.Identity()
        sizes = [ELEMENT_FEATURES if one else None for one in sets]
        self.head = ElementHead(
            self.trunks[0].size, sizes, self.action_space,
            distribution=config.distribution, initial_std=config.initial_std,
        )  # fmt: skip

    def _elements(self, states: Observation) -> list[Nested]:
        obs, pairs = self.inputs(states), zip(self.choosers, self.chosen_sets, strict=True)
        return [encode(pick(obs, "observation", path)) for encode, path in pairs]

    def _make_trunk(self, config: Config, seen: ObservationLayout, widths: Sequence[int]) -> Trunk:
        encoder: Encoder | UserEncoder
        if config.encoder is None:
            encoder = Encoder(seen.space)
        else:
            encoder = UserEncoder(seen, config.encoder, config.encoder_kwargs)
            self.inputs.pass_ids(encoder.ids)
        layers = widths, config.activation, config.layer_norm
        return Trunk(encoder, *layers, config.recurrent, config.memory_last)


def fitted(policy: UserCode, action_space: spaces.Space) -> UserCode:
    """The policy, or its copy for an environment with another number of elements to choose from."""
    is_other = getattr(policy, "chosen_sets", None) and policy.action_space != action_space
    return policy.for_actions(action_space) if is_other else policy


def _checked_shape(config: Config) -> Settings:
    shape = {name: config[name] for name in ARCHITECTURE}
    shape["memory_last"] &= config.recurrent  # as a saved policy's default, it reaches any network
    if shape["encoder_kwargs"] and config.encoder is None:
        raise InputError("encoder_kwargs are the arguments of an encoder: name one, or drop them.")
    for name in ("activation", "layer_norm"):
        if shape[name] != getattr(DEFAULTS, name) and not (
            shape["hidden"] or shape["critic_hidden"]
        ):
            raise InputError(f"{name} is for the hidden layers, and there are none: set hidden.")
    return shape


def _architecture(shape: Settings) -> Settings:
    """The keywords as plain data."""
    plain = {name: list(value) if type(value) is tuple else value for name, value in shape.items()}
    plain["encoder"] = None if shape["encoder"] is None else name_of(shape["encoder"])
    plain["encoder_kwargs"] = recorded(shape["encoder_kwargs"])
    return plain
