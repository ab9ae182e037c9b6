"""Fit an ensemble to transitions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppo.config.parsing import count, real
from ppo.config.settings import parse_argument, parse_value
from ppo.errors import InputError
from ppo.interfaces import Numbers
from ppo.nn.normalizers import Moments
from ppo.utils.seeds import derive_seed
from ppo.world.buffer import ReplayBuffer, Transitions
from ppo.world.ensemble import Ensemble, split_outputs, standardized, tensor_for
from ppo.world.spaces import WorldSpaces

STEPS_BETWEEN_CHECKS = 50
MIN_IMPROVEMENT = 0.01  # by which a held-out loss must fall to count as progress
MAX_HELD_OUT = 5000
NOISE_WEIGHT = 0.01  # fitting the noise must not pull the layers away from fitting the means
GOLDEN_RATIO = 0.6180339887


class Rows(NamedTuple):
    features: Tensor
    targets: Tensor
    terminals: Tensor

    def take(self, indices: np.ndarray) -> "Rows":
        return Rows(*(tensor[torch.from_numpy(indices)] for tensor in self))


def train_predict_model(
    env_pool: ReplayBuffer,
    model: Ensemble,
    *,
    batch_size: int = 128,
    holdout: float = 0.1,
    patience: int = 4,
    max_steps: int = 2000,
    lr: float = 3e-3,
    for_planning: bool = True,
    seed: int | None = None,
) -> Numbers:
    """Go on fitting `model` to all of `env_pool`, and choose its elites.

    The held-out loss is checked every 50 steps. A check with no improvement halves the learning
    rate, and `patience` of them in a row end the fit. Each member keeps its best weights.
    `for_planning` also fits how soon a termination follows each state, which only a planner uses.
    Returns the elites' held-out `model_loss`, and the `model_steps` taken.
    """
    size = parse_value("batch_size", batch_size, count(1))
    patience = parse_value("patience", patience, count(1))
    max_steps = parse_value("max_steps", max_steps, count(1))
    training, held_out = _hold_out(len(env_pool), parse_value("holdout", holdout, real(0, 0.9)))
    rng = np.random.default_rng(derive_seed(parse_argument("seed", seed), "fitting"))
    parameters = [*model.weights, *model.biases]  # those whose first axis is the members
    optimizer = torch.optim.Adam(parameters, parse_argument("lr", lr), fused=True)
    data = _flattened(env_pool.all(), model.spaces)
    rows = _standardize(data, model)
    unseen = rows.take(np.tile(held_out, (model.members, 1)))
    best = _Best(parameters, _errors(model, unseen))
    steps = stale = 0
    try:
        while steps < max_steps and stale < patience:
            for _ in range(min(STEPS_BETWEEN_CHECKS, max_steps - steps)):
                # Each member draws its own rows, which keeps them apart where data is thin.
                _step(model, optimizer, rows.take(rng.choice(training, (model.members, size))))
                steps += 1
            stale = 0 if best.update(_errors(model, unseen)) else stale + 1
            optimizer.param_groups[0]["lr"] *= 0.5 if stale else 1
    finally:
        best.restore()
    _calibrate_noise(model, unseen)
    model.elites.copy_(best.losses.argsort(stable=True)[: len(model.elites)])
    if for_planning:
        flat = (tensor_for(model, obs) for obs in (data.obs, data.next_obs))
        states, after = (standardized(model, tensor) for tensor in flat)
        model.outlook.fit(data, states, after, int(rng.integers(2**62)))
    model.fits += 1
    return {"model_loss": best.losses[model.elites].mean().item(), "model_steps": steps}


def _hold_out(rows: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced, and by a row's place, so that a later fit holds the same rows out."""
    everything = np.arange(rows)
    is_held = (everything + 1) * GOLDEN_RATIO % 1 < share
    if is_held.all() or not is_held.any():  # too few rows to spare any
        return everything, everything[-MAX_HELD_OUT:]
    held = everything[is_held]
    return everything[~is_held], held[:: 1 + len(held) // MAX_HELD_OUT]


def _flattened(data: Transitions, world: WorldSpaces) -> Transitions:
    """With observations and actions as the networks take them."""
    try:
        obs, after = world.read_obs(data.obs), world.read_obs(data.next_obs)
        codes = world.encode(world.read_actions(data.actions, len(obs)))
    except InputError as error:
        raise InputError(f"the buffer doesn't fit the model's spaces: {error}") from None
    return data._replace(obs=obs, actions=codes, next_obs=after)


def _standardize(data: Transitions, model: Ensemble) -> Rows:
    """Set the model's normalizers from the data, and pass its rows through them."""
    features = tensor_for(model, np.column_stack([data.obs, data.actions]))
    targets = tensor_for(model, np.column_stack([data.next_obs - data.obs, data.rewards]))
    for normalizer, values in [(model.inputs, features), (model.targets, targets)]:
        normalizer.count.zero_()
        normalizer.take_in(Moments.of(values.cpu().numpy()))
    # Not clipped as the features are: a rare large reward must keep its size.
    targets = (targets - model.targets.shift) / model.targets.scale
    return Rows(model.inputs(features), targets, tensor_for(model, data.terminals))


def _losses(model: Ensemble, rows: Rows) -> tuple[Tensor, Tensor]:
    """For each member: the error of its predictions, and the misfit of its noise to that error.

    One likelihood for both would let a member excuse a hard region as noisy, and never learn it.
    """
    means, log_stds, logits = split_outputs(model(rows.features))
    squares = (means - rows.targets).square()
    ends = nn.functional.binary_cross_entropy_with_logits(logits, rows.terminals, reduction="none")
    noise = log_stds + 0.5 * squares.detach() * (-2 * log_stds).exp()
    return squares.mean((1, 2)) + ends.mean(1), noise.mean((1, 2))


@torch.no_grad()
def _errors(model: Ensemble, rows: Rows) -> Tensor:
    return _losses(model, rows)[0]


@torch.no_grad()
def _calibrate_noise(model: Ensemble, held_out: Rows) -> None:
    """Give each member's noise the size of its errors on rows that it has not seen."""
    means, log_stds, _ = split_outputs(model(held_out.features))
    misfit = ((means - held_out.targets) / log_stds.exp()).square().mean(1, keepdim=True)
    _, bias = model.biases[-1][..., :-1].chunk(2, dim=-1)
    bias += 0.5 * misfit.clamp(min=1e-8).log()


@torch.enable_grad()
def _step(model: Ensemble, optimizer: torch.optim.Optimizer, rows: Rows) -> None:
    errors, noise = _losses(model, rows)
    optimizer.zero_grad()
    (errors + NOISE_WEIGHT * errors.detach() * noise).sum().backward()
    optimizer.step()


class _Best:
    """Each member's best weights so far."""

    def __init__(self, parameters: list[nn.Parameter], losses: Tensor) -> None:
        self.losses, self._pairs = losses, [(p.detach().clone(), p) for p in parameters]

    def update(self, losses: Tensor) -> bool:
        """Whether any member has clearly improved."""
        better, improved = losses < self.losses, losses < (1 - MIN_IMPROVEMENT) * self.losses
        for kept, parameter in self._pairs:
            kept[better] = parameter.detach()[better]
        self.losses = torch.where(better, losses, self.losses)
        return bool(improved.any())

    @torch.no_grad()
    def restore(self) -> None:
        for kept, parameter in self._pairs:
            parameter.copy_(kept)
            parameter.grad = None
