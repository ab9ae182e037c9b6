"""Probabilistic networks that predict what an action does (Chua et al., 2018)."""

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppo.config.parsing import count
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.errors import InputError
from ppo.networks.normalizers import Normalizer
from ppo.spaces.serial import decode_space, encode_space
from ppo.storage.archive import read_archive
from ppo.storage.checkpoint import describe_weights, save
from ppo.storage.locations import CHECKPOINT, find_checkpoint
from ppo.utils.seeds import derive_seed
from ppo.world.spaces import WorldSpaces
from ppo.world.terminal_value import TerminalValue

# Of the noise in a standardized target.
LEAST_LOG_STD, MOST_LOG_STD = -8.0, 1.0
Layers = Sequence[tuple[Tensor, Tensor]]


class Prediction(NamedTuple):
    """What each elite expects. The first two axes are (elites, rows)."""

    next_obs: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray  # probabilities


class Ensemble(nn.Module):
    """`members` networks, evaluated as one batched product. The `elites` that fit best predict.

    Each gives a Gaussian over the change in state and the reward, and the odds of a termination.
    """

    elites: Tensor
    fits: Tensor
    lowest: Tensor
    highest: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        members: int = DEFAULTS.members,
        elites: int | None = None,
        hidden: Sequence[int] = DEFAULTS.model_hidden,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self._spaces = world = WorldSpaces(observation_space, action_space)
        self.observation_space, self.action_space = world.observations, world.actions
        self.members = parse_argument("members", members)
        elites = math.ceil(0.6 * self.members) if elites is None else elites
        elites = parse_value("elites", elites, count(1, self.members))
        self.hidden = parse_argument("model_hidden", hidden)
        # A target is the change in state and then the reward.
        self.inputs = Normalizer(world.obs_size + world.action_size)
        self.targets = Normalizer(world.obs_size + 1)
        sizes = [world.obs_size + world.action_size, *self.hidden, 2 * (world.obs_size + 1) + 1]
        rng = torch.Generator().manual_seed(derive_seed(parse_argument("seed", seed), "ensemble"))
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in itertools.pairwise(sizes):
            self.weights.append(
                torch.randn(self.members, inputs, outputs, generator=rng) / math.sqrt(inputs)
            )
            self.biases.append(torch.zeros(self.members, 1, outputs))
        self.outlook = TerminalValue(world.obs_size, derive_seed(rng.initial_seed(), "outlook"))
        self.register_buffer("elites", torch.arange(elites))
        self.register_buffer("fits", torch.zeros((), dtype=torch.int64))
        for name, bound in [
            ("lowest", world.observations.low),
            ("highest", world.observations.high),
        ]:
            self.register_buffer(name, torch.tensor(bound.ravel()).float(), persistent=False)

    def forward(self, features: Tensor, layers: Layers | None = None) -> Tensor:
        """From standardized (members, rows, features) to means, log stds and a logit, joined."""
        *hidden, (weight, bias) = layers or zip(self.weights, self.biases, strict=True)
        for hidden_weight, hidden_bias in hidden:
            features = nn.functional.silu(torch.baddbmm(hidden_bias, features, hidden_weight))
        return torch.baddbmm(bias, features, weight)

    @torch.no_grad()
    def predict(self, obs: Any, actions: Any) -> Prediction:
        """Each elite's mean prediction for a batch."""
        states, outputs = self._ask(obs, actions)
        change = self._targets(outputs)
        next_obs = self._advance(states, change)
        return Prediction(
            next_obs.reshape(*next_obs.shape[:2], *self.observation_space.shape).cpu().numpy(),
            change[..., -1].cpu().numpy(),
            outputs[..., -1].sigmoid().cpu().numpy(),
        )

    @torch.no_grad()
    def uncertainty(self, obs: Any, actions: Any) -> np.ndarray:
        """How far the elites disagree on each row, in standard deviations of the reward."""
        return self._disagreement(self._ask(obs, actions)[1]).cpu().numpy()

    def save(self, path: str | os.PathLike[str]) -> None:
        save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Ensemble":
        """The model in a file, or that of a run which learned one."""
        path = find_checkpoint(path)
        content = read_archive(path, CHECKPOINT)
        found = content.get("ensemble") or content.get("training", {}).get("learner", {})
        if not (found := found.get("ensemble", found)).get("members"):
            raise InputError(f"{path} holds no learned model.")
        return build_ensemble(found)

    def _ask(self, obs: Any, actions: Any) -> tuple[Tensor, Tensor]:
        """Flat states, and the elites' outputs for them."""
        flat = self._spaces.read_obs(obs)
        states = self._here(flat)
        codes = self._encode(self._spaces.read_actions(actions, len(flat)))
        features = self.inputs(torch.cat([states, codes], dim=1))
        return states, self(features.expand(len(self.elites), -1, -1), self._elite_layers())

    def _standardized(self, states: Tensor) -> Tensor:
        size = self._spaces.obs_size
        return (states - self.inputs.shift[:size]) / self.inputs.scale[:size]

    def _elite_layers(self) -> Layers:
        pairs = zip(self.weights, self.biases, strict=True)
        return [(weight[self.elites], bias[self.elites]) for weight, bias in pairs]

    def _encode(self, flat: np.ndarray) -> Tensor:
        """(..., width) actions as the networks take them: one-hot, or the numbers themselves."""
        if self._spaces.is_discrete:
            choices = self.action_space.start + np.arange(self.action_space.n)
            flat = flat == choices
        return self._here(flat)

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Standardized means and log stds, and the logits."""
        means, raw = outputs[..., :-1].chunk(2, dim=-1)
        return means, raw.clamp(LEAST_LOG_STD, MOST_LOG_STD), outputs[..., -1]

    def _targets(self, outputs: Tensor) -> Tensor:
        """Targets in their own units. One that has never varied is predicted exactly."""
        means = outputs[..., : len(self.targets.shift)]
        return torch.addcmul(self.targets.shift, means, self._spread())

    def _spread(self) -> Tensor:
        return self.targets.var.sqrt().float()

    def _advance(self, states: Tensor, targets: Tensor) -> Tensor:
        return (states + targets[..., :-1]).clamp(self.lowest, self.highest)

    def _disagreement(self, outputs: Tensor) -> Tensor:
        """From (elites, ..., outputs): the root mean square over targets of the elites' spread."""
        means = self._split(outputs)[0]
        spread = (means - means.mean(0)).square().mean((0, -1)).sqrt()
        return spread * self.targets.scale[-1]

    def _here(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.lowest.device)

    def checkpoint_content(self) -> dict[str, Any]:
        return {
            "ensemble": {
                "observation_space": encode_space(self.observation_space),
                "action_space": encode_space(self.action_space),
                "members": self.members,
                "hidden": list(self.hidden),
                "weights": describe_weights(self.state_dict()),
            }
        }

    def _load(self, description: dict[str, Any]) -> None:
        self.load_state_dict({k: torch.tensor(v) for k, v in description["weights"].items()})


def build_ensemble(description: dict[str, Any]) -> Ensemble:
    weights, hidden = description["weights"], list(description["hidden"])
    pair = [decode_space(description[name]) for name in ("observation_space", "action_space")]
    # Sizes that the file's own weights don't bear out are refused before anything is allocated.
    world, members = WorldSpaces(*pair), description["members"]
    sizes = [world.obs_size + world.action_size, *hidden, 2 * world.obs_size + 3]
    for k, shape in enumerate(itertools.pairwise(sizes)):
        if np.shape(weights.get(f"weights.{k}")) != (members, *shape):
            raise InputError("the saved model is corrupt: its sizes are not those of its weights.")
    model = Ensemble(*pair, members=members, elites=len(weights["elites"]), hidden=hidden, seed=0)
    model._load(description)
    return model
