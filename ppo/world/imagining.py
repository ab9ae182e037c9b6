"""Follow actions in a model: sampled rollouts (MBPO: Janner et al., 2019), and expected returns."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike

from ppo.config.parsing import count
from ppo.config.settings import parse_argument, parse_value
from ppo.errors import InputError, user_code
from ppo.interfaces import UserCode
from ppo.nn.batches import to_numpy
from ppo.nn.choosing import predict
from ppo.utils.importing import import_object
from ppo.vector.parallel import parallelEnv
from ppo.world.buffer import ReplayBuffer
from ppo.world.ensemble import Elites, Ensemble, split_outputs, standardized, tensor_for
from ppo.world.spaces import WorldSpaces, finite

KnownDynamics = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ArrayLike, ArrayLike]]

RewardFunction = Callable[[np.ndarray, np.ndarray], ArrayLike | tuple[ArrayLike, ArrayLike]]
FROM_ENV, METHOD = "env", "get_reward"


class ModelStepper:
    """Draws what follows each action, from an elite picked afresh for each row.

    `penalty` times the elites' disagreement is taken off the reward (MOPO: Yu et al., 2020).
    """

    def __init__(self, model: Ensemble, penalty: float, reward: UserCode) -> None:
        self.model, self.reward = model, reward_function(reward)
        self.penalty = checked_penalty(penalty, model)

    @torch.no_grad()
    def step(
        self, obs: np.ndarray, actions: ArrayLike, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(next observations, rewards, terminals)"""
        model, world, rows = self.model, self.model.spaces, len(obs)
        if not model.fits:
            raise InputError("the model has not been fitted: call train_predict_model first.")
        elites = Elites(model)
        states, outputs = elites.outputs_for(obs, actions)
        picked = torch.from_numpy(rng.integers(len(outputs), size=rows))
        means, log_stds, logits = split_outputs(outputs[picked, torch.arange(rows)])
        noise = tensor_for(model, rng.standard_normal(means.shape))
        targets = elites.targets(means + log_stds.exp() * noise)
        rewards = targets[:, -1].cpu().numpy()
        terminals = rng.random(rows) < logits.sigmoid().cpu().numpy()
        if self.reward:
            flat = to_numpy(states), world.read_actions(actions, rows)
            rewards, known_ends = _known_rewards(self.reward, world, *flat)
            terminals |= known_ends
        if self.penalty:
            rewards = rewards - self.penalty * elites.disagreement(outputs)
        return world.snapped(to_numpy(elites.advance(states, targets))), rewards, terminals


def checked_penalty(penalty: float, model: object) -> float:
    penalty = parse_argument("penalty", penalty)
    if penalty and len(getattr(model, "elites", ())) < 2:
        raise InputError("a penalty needs an ensemble of at least two elites, to disagree.")
    return float(penalty)


def rollout_model(
    model: Ensemble,
    agent: UserCode,
    model_pool: ReplayBuffer,
    env_pool: ReplayBuffer,
    rollout_length: int,
    *,
    batch_size: int = 1000,
    penalty: float = 0.0,
    reward: UserCode = None,
    seed: int | None = None,
) -> int:
    """Branch from `batch_size` real states, and add the imagined steps to `model_pool`.

    A branch that terminates is dropped from then on. `agent` has a `predict` that takes batches,
    or is such a function. Returns the number of steps added.
    """
    length = parse_value("rollout_length", rollout_length, count(1))
    stepper = ModelStepper(model, penalty, reward)
    rng = np.random.default_rng(parse_argument("seed", seed))
    obs, added, world = env_pool.sample(batch_size, rng).obs, 0, model.spaces
    alive = np.ones(len(obs), bool)  # the others stay in the batch, which a memory goes by
    if getattr(agent, "memory_size", 0):
        agent.reset()
    for _ in range(length):
        seen, mask = world.observe(obs), world.masks_in(obs) if world.has_masks else None
        chosen = predict(agent, seen, False, mask) if hasattr(agent, "predict") else agent(seen)
        actions = world.stored_actions(world.read_actions(chosen, len(obs)))[alive]
        next_obs, rewards, terminals = stepper.step(obs[alive], actions, rng)
        model_pool.push_batch(obs[alive], actions, rewards, next_obs, terminals)
        obs[alive], added = next_obs, added + len(actions)
        alive[alive] = ~terminals
        if not alive.any():
            break
    return added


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
    actions = actions.repeat(len(model.elites), axis=1)
    state = tensor_for(model, world.read_obs(first)).expand(*shape[1:], -1)
    states, steps = [], []
    for t, codes in enumerate(tensor_for(model, world.encode(actions))):
        if world.has_masks:
            actions[t] = world.allowed(actions[t], to_numpy(state))
            codes = tensor_for(model, world.encode(actions[t]))
        states.append(state)
        steps.append(elites.outputs(state, codes))
        state = elites.advance(state, elites.targets(steps[-1]))
    outputs = torch.stack(steps)
    rewards = elites.targets(outputs)[..., -1].cpu().double().numpy()
    # In float64, where a small risk still tells one sequence from another.
    ends = outputs[..., -1].cpu().double().sigmoid().numpy()
    if stepper.reward:
        flat = to_numpy(torch.stack(states)), actions
        known = _known_rewards(stepper.reward, world, *(a.reshape(rewards.size, -1) for a in flat))
        rewards, ends = known[0].reshape(shape), np.maximum(ends, known[1].reshape(shape))
    if stepper.penalty:
        rewards = rewards - stepper.penalty * elites.disagreement(outputs.swapaxes(0, 1))[:, None]
    if beyond and model.outlook.reward:
        after = (1 - ends[-1]) * model.outlook.value(standardized(model, state))
        rewards = np.concatenate([rewards[:-1], rewards[-1:] + after])
    return rewards, ends


def _follow_function(
    model: KnownDynamics, first: np.ndarray, sequences: np.ndarray, reward: RewardFunction | None
) -> tuple[np.ndarray, np.ndarray]:
    states, steps = first.repeat(len(sequences), axis=0), []
    for actions in sequences.swapaxes(0, 1):
        known = _call_reward(reward, states, actions) if reward else None
        with user_code("the model"):
            states, rewards, ends = model(states, actions)
            if known:
                rewards, ends = known[0], np.maximum(np.ravel(ends), known[1])
            steps.append([np.reshape(values, (1, len(sequences))) for values in (rewards, ends)])
    rewards, ends = np.array(steps, float).swapaxes(0, 1)
    return rewards, ends


def reward_function(source: UserCode) -> RewardFunction | None:
    """From None, a function or its name, or an environment that has `get_reward`."""
    if isinstance(source, str):
        if source == FROM_ENV:
            raise InputError(
                "this reward is the environment's, so pass the environment itself as `reward`."
            )
        source = import_object(source)
    if isinstance(source, parallelEnv):
        if source.stepper.names_in_place_of(METHOD) is None:
            return lambda obs, actions: source.stepper.call(METHOD, (obs, actions), {})[0]
    elif hasattr(source, METHOD):
        return getattr(source, METHOD)
    elif hasattr(source, "has_wrapper_attr"):
        if source.has_wrapper_attr(METHOD):
            return source.get_wrapper_attr(METHOD)
    elif source is None or callable(source):
        return source
    raise InputError(
        f"the reward must be a function of (obs, actions), or an environment with {METHOD}(), "
        f"and this {type(source).__name__} has none."
    )


def _call_reward(
    function: RewardFunction, obs: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(rewards, terminals) of a batch. The function may return either the first or both."""
    with user_code("the reward function"):
        result = function(obs, actions)
    pair = result if isinstance(result, tuple) else (result, np.zeros(len(obs)))
    arrays = [to_numpy(values) for values in pair]
    if len(arrays) != 2 or any(a.shape not in ((len(obs),), (len(obs), 1)) for a in arrays):
        raise InputError(
            f"the reward function got a batch of {len(obs)} rows and gave shape "
            f"{arrays[0].shape}, where ({len(obs)},) is due."
        )
    return arrays[0].ravel(), arrays[1].ravel()


def _known_rewards(
    function: RewardFunction, world: WorldSpaces, obs: np.ndarray, flat: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same of a learned model's flat rows. Those are finite, so their rewards must be."""
    rewards, ends = _call_reward(function, world.observe(obs.copy()), world.layout.to_batch(flat))
    if not np.isfinite(rewards).all():
        raise InputError("the reward function gave NaN or infinity.")
    return rewards, ends != 0
