"""Sampled steps in a learned model, and short rollouts of them (MBPO: Janner et al., 2019)."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from ppo.config.parsing import count
from ppo.config.settings import parse_argument, parse_value
from ppo.errors import InputError
from ppo.inference.players import predict
from ppo.interfaces import UserCode
from ppo.networks.batches import to_numpy
from ppo.world.buffer import ReplayBuffer
from ppo.world.ensemble import Elites, Ensemble, split_outputs, tensor_for
from ppo.world.rewards import known_rewards, reward_function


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
        states, outputs = elites.ask(obs, actions)
        picked = torch.from_numpy(rng.integers(len(outputs), size=rows))
        means, log_stds, logits = split_outputs(outputs[picked, torch.arange(rows)])
        noise = tensor_for(model, rng.standard_normal(means.shape))
        targets = elites.targets(means + log_stds.exp() * noise)
        rewards = targets[:, -1].cpu().numpy()
        terminals = rng.random(rows) < logits.sigmoid().cpu().numpy()
        if self.reward:
            flat = to_numpy(states), world.read_actions(actions, rows)
            rewards, known_ends = known_rewards(self.reward, world, *flat)
            terminals |= known_ends
        if self.penalty:
            rewards = rewards - self.penalty * elites.disagreement(outputs)
        return world.shape_obs(to_numpy(elites.advance(states, targets))), rewards, terminals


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
    if getattr(agent, "memory_size", 0) and hasattr(agent, "trunks"):
        raise InputError("a recurrent policy has no memory of the states that branches start from.")
    obs, added, world = env_pool.sample(batch_size, rng).obs, 0, model.spaces
    for _ in range(length):
        chosen = predict(agent, obs, False, None) if hasattr(agent, "predict") else agent(obs)
        actions = world.layout.to_batch(world.read_actions(chosen, len(obs)))
        next_obs, rewards, terminals = stepper.step(obs, actions, rng)
        model_pool.push_batch(obs, actions, rewards, next_obs, terminals)
        added, obs = added + len(obs), next_obs[~terminals]
        if not len(obs):
            break
    return added
