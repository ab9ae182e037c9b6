"""What sequences of actions would earn in a model."""

from typing import Any

import numpy as np
import torch

from ppo.errors import InputError, user_code
from ppo.networks.batches import to_numpy
from ppo.world.ensemble import Ensemble
from ppo.world.imagining import checked_penalty
from ppo.world.rewards import RewardFunction, known_rewards, reward_function
from ppo.world.spaces import finite


def calculate_sum_of_rewards(
    obs: Any,
    candidate_action_sequences: Any,
    model: Any,
    *,
    reward: Any = None,
    penalty: float = 0.0,
    beyond: bool = False,
) -> np.ndarray:
    """The expected return, (N,), of each of (N, H, action) sequences from one observation.

    Each elite follows each sequence by its own mean predictions, and their returns are averaged.
    A reward counts by the probability that no earlier step was terminal.
    `model` is an `Ensemble`, or known dynamics as a function from batches of (obs, actions) to
    (next_obs, rewards, terminals). `beyond` adds what an ensemble expects after the last step,
    from how soon a termination followed such states in its data.
    """
    sequences = to_numpy(candidate_action_sequences)
    finite(sequences, "the action sequences")
    if sequences.ndim < 2 or not sequences.size:
        raise InputError(f"got sequences of shape {sequences.shape}, where (N, H, action) is due.")
    function, penalty = reward_function(reward), checked_penalty(penalty, model)
    if isinstance(model, Ensemble):
        rewards, ends = _follow_ensemble(model, obs, sequences, function, penalty, beyond)
    else:
        rewards, ends = _follow_function(model, obs, sequences, function)
    alive = np.cumprod(1 - ends[:-1], axis=0)
    later = np.where(alive > 0, alive * rewards[1:], 0)  # whatever comes after an end, even NaN
    return (rewards[0] + later.sum(axis=0)).mean(axis=0)


@torch.inference_mode()
def _follow_ensemble(
    model: Ensemble,
    obs: Any,
    sequences: np.ndarray,
    reward: RewardFunction | None,
    penalty: float,
    beyond: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Rewards and the probabilities of an end, each (H, elites, N)."""
    world, (count, horizon), layers = model._spaces, sequences.shape[:2], model._elite_layers()
    by_step = sequences.swapaxes(0, 1).reshape(horizon * count, *sequences.shape[2:])
    actions = world.read_actions(by_step, len(by_step)).reshape(horizon, 1, count, -1)
    shape = horizon, len(model.elites), count
    state = model._here(world.read_obs(to_numpy(obs)[None])).expand(*shape[1:], -1)
    states, steps = [], []
    for codes in model._encode(actions).expand(*shape, -1):
        states.append(state)
        steps.append(model(model.inputs(torch.cat([state, codes], dim=2)), layers))
        state = model._advance(state, model._targets(steps[-1]))
    outputs = torch.stack(steps)
    rewards = model._targets(outputs)[..., -1].cpu().double().numpy()
    # In float64, where a small risk still tells one sequence from another.
    ends = outputs[..., -1].cpu().double().sigmoid().numpy()
    if reward:
        flat = (
            torch.stack(states).cpu().numpy(),
            np.broadcast_to(actions, (*shape, actions.shape[3])),
        )
        known = known_rewards(reward, world, *(a.reshape(rewards.size, -1) for a in flat))
        rewards, ends = known[0].reshape(shape), np.maximum(ends, known[1].reshape(shape))
    if penalty:
        doubt = model._disagreement(outputs.swapaxes(0, 1))
        rewards = rewards - penalty * doubt[:, None].cpu().numpy()
    if beyond and model.outlook.reward:
        after = (1 - ends[-1]) * model.outlook.worth(model._standardized(state))
        rewards = np.concatenate([rewards[:-1], rewards[-1:] + after])
    return rewards, ends


def _follow_function(
    model: Any, obs: Any, sequences: np.ndarray, reward: RewardFunction | None
) -> tuple[np.ndarray, np.ndarray]:
    count, steps = len(sequences), []
    states = np.repeat(to_numpy(obs)[None], count, axis=0)
    for actions in sequences.swapaxes(0, 1):
        with user_code("the model"):
            known = reward(states, actions) if reward else None
            states, rewards, ends = model(states, actions)
            if isinstance(known, tuple):
                known, ends = known[0], np.maximum(np.ravel(ends), np.ravel(known[1]))
            pair = rewards if known is None else known, ends
            steps.append([np.reshape(values, (1, count)) for values in pair])
    rewards, ends = np.array(steps, float).swapaxes(0, 1)
    return rewards, ends
