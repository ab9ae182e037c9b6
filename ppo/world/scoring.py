"""What sequences of actions would earn in a model."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike

from ppo.errors import InputError, user_code
from ppo.interfaces import UserCode
from ppo.networks.batches import to_numpy
from ppo.world.ensemble import Elites, Ensemble, standardized, tensor_for
from ppo.world.imagining import ModelStepper, checked_penalty
from ppo.world.rewards import RewardFunction, call_reward, known_rewards, reward_function
from ppo.world.spaces import finite

KnownDynamics = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ArrayLike, ArrayLike]]


def calculate_sum_of_rewards(
    obs: ArrayLike,
    candidate_action_sequences: ArrayLike,
    model: Ensemble | KnownDynamics,
    *,
    reward: UserCode = None,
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
    first, sequences = to_numpy(obs)[None], to_numpy(candidate_action_sequences)
    finite(sequences, "the action sequences")
    if sequences.ndim < 2 or not sequences.size:
        raise InputError(f"got sequences of shape {sequences.shape}, where (N, H, action) is due.")
    if isinstance(model, Ensemble):
        stepper = ModelStepper(model, penalty, reward)
        rewards, ends = _follow_ensemble(stepper, first, sequences, beyond)
    else:
        checked_penalty(penalty, model)
        rewards, ends = _follow_function(model, first, sequences, reward_function(reward))
    alive = np.cumprod(1 - ends[:-1], axis=0)
    later = np.where(alive > 0, alive * rewards[1:], 0)  # whatever comes after an end, even NaN
    return (rewards[0] + later.sum(axis=0)).mean(axis=0)


@torch.inference_mode()
def _follow_ensemble(
    stepper: ModelStepper, first: np.ndarray, sequences: np.ndarray, beyond: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Rewards and the probabilities of an end, each (H, elites, N)."""
    model, (count, horizon) = stepper.model, sequences.shape[:2]
    world, elites, shape = model.spaces, Elites(model), (horizon, len(model.elites), count)
    by_step = sequences.swapaxes(0, 1).reshape(horizon * count, *sequences.shape[2:])
    actions = world.read_actions(by_step, len(by_step)).reshape(horizon, 1, count, -1)
    state = tensor_for(model, world.read_obs(first)).expand(*shape[1:], -1)
    states, steps = [], []
    for codes in tensor_for(model, world.encode(actions)).expand(*shape, -1):
        states.append(state)
        steps.append(elites.outputs(state, codes))
        state = elites.advance(state, elites.targets(steps[-1]))
    outputs = torch.stack(steps)
    rewards = elites.targets(outputs)[..., -1].cpu().double().numpy()
    # In float64, where a small risk still tells one sequence from another.
    ends = outputs[..., -1].cpu().double().sigmoid().numpy()
    if stepper.reward:
        flat = to_numpy(torch.stack(states)), actions.repeat(len(model.elites), axis=1)
        known = known_rewards(stepper.reward, world, *(a.reshape(rewards.size, -1) for a in flat))
        rewards, ends = known[0].reshape(shape), np.maximum(ends, known[1].reshape(shape))
    if stepper.penalty:
        rewards = rewards - stepper.penalty * elites.disagreement(outputs.swapaxes(0, 1))[:, None]
    if beyond and model.outlook.reward:
        after = (1 - ends[-1]) * model.outlook.worth(standardized(model, state))
        rewards = np.concatenate([rewards[:-1], rewards[-1:] + after])
    return rewards, ends


def _follow_function(
    model: KnownDynamics, first: np.ndarray, sequences: np.ndarray, reward: RewardFunction | None
) -> tuple[np.ndarray, np.ndarray]:
    states, steps = first.repeat(len(sequences), axis=0), []
    for actions in sequences.swapaxes(0, 1):
        known = call_reward(reward, states, actions) if reward else None
        with user_code("the model"):
            states, rewards, ends = model(states, actions)
            if known:
                rewards, ends = known[0], np.maximum(np.ravel(ends), known[1])
            steps.append([np.reshape(values, (1, len(sequences))) for values in (rewards, ends)])
    rewards, ends = np.array(steps, float).swapaxes(0, 1)
    return rewards, ends
