"""Probabilistic networks that predict what an action does (Chua et al., 2018)."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ppo.config.parsing import count
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.errors import InputError
from ppo.interfaces import PathLike, State
from ppo.nn.batches import to_numpy
from ppo.nn.normalizers import RunningStatistics
from ppo.nn.threads import seeded
from ppo.spaces.serial import decode_space, encode_space
from ppo.storage.archive import read_archive
from ppo.storage.checkpoint import save
from ppo.storage.locations import CHECKPOINT, find_checkpoint
from ppo.storage.weights import describe_weights
from ppo.utils.nested import map_leaves
from ppo.utils.seeds import derive_seed
from ppo.world.buffer import Transitions
from ppo.world.spaces import WorldSpaces

# Of the noise in a standardized target.
MIN_LOG_STD, MAX_LOG_STD = -8.0, 1.0
Layers = Sequence[tuple[Tensor, Tensor]]

# Of the terminal value.
GAMMA, LAMBDA = 0.99, 0.95
WIDTH, ROUNDS, STEPS_IN_ROUND, BATCH, LR = 32, 6, 60, 256, 3e-3
MIN_TERMINATIONS = 5  # a fit to fewer is noise, and large enough to drown the rewards
DOUBLINGS = 8  # after 2**8 steps, the weight of a lambda-return is spent


class Prediction(NamedTuple):
    """What each elite expects. The first two axes are (elites, rows)."""

    next_obs: np.ndarray
    rewards: np.ndarray
    terminals: np.ndarray  # probabilities


class Ensemble(nn.Module):
    """`members` networks, evaluated as one batched product. The `elites` that fit best predict.

    Each gives a Gaussian over the change in state and the reward, and the odds of a termination.
    `masked` is for environments that give action masks apart from their observations.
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
        masked: bool = False,
    ) -> None:
        super().__init__()
        self.spaces = world = WorldSpaces(observation_space, action_space, masked)
        self.observation_space, self.action_space = world.observations, world.actions
        self.members = parse_argument("members", members)
        elites = math.ceil(0.6 * self.members) if elites is None else elites
        elites = parse_value("elites", elites, count(1, self.members))
        self.hidden = parse_argument("model_hidden", hidden)
        # A target is the change in state and then the reward.
        self.inputs = RunningStatistics(world.obs_size + world.action_size)
        self.targets = RunningStatistics(world.obs_size + 1)
        rng = torch.Generator().manual_seed(derive_seed(parse_argument("seed", seed), "ensemble"))
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in _layer_shapes(world, self.hidden):
            normal = torch.randn(self.members, inputs, outputs, generator=rng)
            self.weights.append(normal / math.sqrt(inputs))
            self.biases.append(torch.zeros(self.members, 1, outputs))
        # The name is a key in stored files.
        self.outlook = TerminalValue(world.obs_size, derive_seed(rng.initial_seed(), "outlook"))
        self.register_buffer("elites", torch.arange(elites))
        self.register_buffer("fits", torch.zeros((), dtype=torch.int64))
        for name, bound in zip(("lowest", "highest"), world.bounds, strict=True):
            self.register_buffer(name, torch.tensor(bound).float(), persistent=False)

    def forward(self, features: Tensor, layers: Layers | None = None) -> Tensor:
        """From standardized (members, rows, features) to means, log stds and a logit, joined."""
        *hidden, (weight, bias) = layers or zip(self.weights, self.biases, strict=True)
        for hidden_weight, hidden_bias in hidden:
            features = nn.functional.silu(torch.baddbmm(hidden_bias, features, hidden_weight))
        return torch.baddbmm(bias, features, weight)

    @torch.no_grad()
    def predict(self, obs: ArrayLike, actions: ArrayLike) -> Prediction:
        """Each elite's mean prediction for a batch."""
        elites = Elites(self)
        states, outputs = elites.outputs_for(obs, actions)
        targets = elites.targets(outputs)
        next_obs = to_numpy(elites.advance(states, targets))
        next_obs = next_obs.reshape(*next_obs.shape[:2], *self.spaces.state_shape)
        return Prediction(next_obs, *map(to_numpy, (targets[..., -1], outputs[..., -1].sigmoid())))

    @torch.no_grad()
    def uncertainty(self, obs: ArrayLike, actions: ArrayLike) -> np.ndarray:
        """How far the elites disagree on each row, in standard deviations of the reward."""
        elites = Elites(self)
        return elites.disagreement(elites.outputs_for(obs, actions)[1])

    def save(self, path: PathLike) -> None:
        save(self, path)

    @staticmethod
    def load(path: PathLike) -> "Ensemble":
        """The model in a file, or that of a run which learned one."""
        path = find_checkpoint(path)
        content = read_archive(path, CHECKPOINT)
        found = content.get("ensemble") or content.get("training", {}).get("learner", {})
        if not (found := found.get("ensemble", found)).get("members"):
            raise InputError(f"{path} holds no learned model.")
        return build_ensemble(found)

    def checkpoint_content(self) -> State:
        description = {
            "observation_space": encode_space(self.observation_space),
            "action_space": encode_space(self.action_space),
            "masked": self.spaces.masked,
            "members": self.members,
            "hidden": list(self.hidden),
            "weights": describe_weights(self.state_dict()),
        }
        return {"ensemble": description}


class Elites:
    """The arithmetic of a prediction, by an ensemble's elites as they are now."""

    def __init__(self, model: Ensemble) -> None:
        pairs = zip(model.weights, model.biases, strict=True)
        self._model, self._layers = model, [(w[model.elites], b[model.elites]) for w, b in pairs]

    def outputs_for(self, obs: ArrayLike, actions: ArrayLike) -> tuple[Tensor, Tensor]:
        """A batch's flat states, and the outputs for it."""
        model, world = self._model, self._model.spaces
        states = tensor_for(model, world.read_obs(obs))
        codes = tensor_for(model, world.encode(world.read_actions(actions, len(states))))
        return states, self.outputs(states, codes)

    def outputs(self, states: Tensor, codes: Tensor) -> Tensor:
        """(elites, rows, outputs), from rows that they share or from each elite's own."""
        features = self._model.inputs(torch.cat([states, codes], dim=-1))
        return self._model(features.expand(len(self._model.elites), -1, -1), self._layers)

    def targets(self, outputs: Tensor) -> Tensor:
        """Targets in their own units. One that has never varied is predicted exactly."""
        shift, variance = self._model.targets.shift, self._model.targets.var
        return torch.addcmul(shift, outputs[..., : len(shift)], variance.sqrt().float())

    def advance(self, states: Tensor, targets: Tensor) -> Tensor:
        return (states + targets[..., :-1]).clamp(self._model.lowest, self._model.highest)

    def disagreement(self, outputs: Tensor) -> np.ndarray:
        """From (elites, ..., outputs): the root mean square over targets of the elites' std."""
        means, _, _ = split_outputs(outputs)
        std = (means - means.mean(0)).square().mean((0, -1)).sqrt()
        return to_numpy(std * self._model.targets.scale[-1])


def split_outputs(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Standardized means and log stds, and the logits."""
    means, raw = outputs[..., :-1].chunk(2, dim=-1)
    return means, raw.clamp(MIN_LOG_STD, MAX_LOG_STD), outputs[..., -1]


def standardized(model: Ensemble, states: Tensor) -> Tensor:
    size = model.spaces.obs_size
    return (states - model.inputs.shift[:size]) / model.inputs.scale[:size]


def tensor_for(model: Ensemble, values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=model.lowest.device)


def _layer_shapes(world: WorldSpaces, hidden: Sequence[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise([world.obs_size + world.action_size, *hidden, 2 * world.obs_size + 3])


def build_ensemble(description: State) -> Ensemble:
    weights, hidden, members = (description[name] for name in ("weights", "hidden", "members"))
    pair = [decode_space(description[name]) for name in ("observation_space", "action_space")]
    masked = description.get("masked", False)
    # Sizes that the file's own weights don't bear out are refused before anything is allocated.
    for k, shape in enumerate(_layer_shapes(WorldSpaces(pair[0], pair[1], masked), hidden)):
        if np.shape(weights.get(f"weights.{k}")) != (members, *shape):
            raise InputError("the saved model is corrupt: its sizes are not those of its weights.")
    elites = len(weights["elites"])
    model = Ensemble(*pair, members=members, elites=elites, hidden=hidden, seed=0, masked=masked)
    model.load_state_dict(map_leaves(torch.tensor, weights))
    return model


class TerminalValue(nn.Module):
    """From a standardized state to the mean of GAMMA ** (steps until a termination).

    A cart that drifts towards its rail's end is lost long before a short plan shows it.
    """

    reward: Tensor  # of an ordinary step, or 0 until it is fitted

    def __init__(self, size: int, seed: int) -> None:
        super().__init__()
        with seeded(seed):
            hidden = nn.Linear(size, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()
            self.layers = nn.Sequential(*hidden, nn.Linear(WIDTH, 1))
        self.register_buffer("reward", torch.zeros(()))

    def forward(self, states: Tensor) -> Tensor:
        return self.layers(states)[..., 0]

    def value(self, states: Tensor) -> np.ndarray:
        """The discounted return of ordinary steps until the termination."""
        lasting = 1 - self(states).cpu().double().sigmoid().numpy()
        return self.reward.item() * lasting / (1 - GAMMA)

    def fit(self, data: Transitions, states: Tensor, following: Tensor, seed: int) -> None:
        """By TD(lambda). `states` and `following` are the data's observations, standardized."""
        if data.terminals.all() or data.terminals.sum() < MIN_TERMINATIONS:
            return
        rng, later = np.random.default_rng(seed), successors(data)
        optimizer = torch.optim.AdamW(self.parameters(), LR, fused=True)
        for _ in range(ROUNDS):
            values = self(following).detach().sigmoid().cpu().numpy()
            targets = states.new_tensor(lambda_targets(data.terminals, later, values))
            for rows in torch.from_numpy(rng.integers(len(states), size=(STEPS_IN_ROUND, BATCH))):
                with torch.enable_grad():
                    logits = self(states[rows])
                    nn.functional.binary_cross_entropy_with_logits(logits, targets[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
        self.reward.fill_(float(data.rewards[~data.terminals].mean()))


def successors(data: Transitions) -> np.ndarray:
    """For each row, a row that starts where it ends, or -1. Rows may be in any order."""
    starts = {obs.tobytes(): row for row, obs in enumerate(data.obs)}
    return np.array([starts.get(obs.tobytes(), -1) for obs in data.next_obs])


def lambda_targets(terminals: np.ndarray, later: np.ndarray, values: np.ndarray) -> np.ndarray:
    """1 for a terminal row, else GAMMA times a mix of its value and its successor's target."""
    carried = np.where((later >= 0) & ~terminals, GAMMA * LAMBDA, 0)
    targets = np.where(terminals, 1, (GAMMA - carried) * values)
    for _ in range(DOUBLINGS):
        targets, carried = targets + carried * targets[later], carried * carried[later]
        later = later[later]
    return targets
