"""A policy that attends to a set of entities, whatever their order.

The stock network flattens the set, and so has to learn each slot apart. Here all slots share their
weights, and their statistics too: standardizing each slot on its own would tell them apart.
"""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

import ppo


class Attention(nn.Module):
    """For observations of shape (entities, features)."""

    def __init__(
        self, observation_space: spaces.Box, action_space: spaces.Space, width: int = 32
    ) -> None:
        super().__init__()
        features = observation_space.shape[1]
        self.normalizer = ppo.nn.Normalizer(features)
        self.embed = nn.Sequential(nn.Linear(features, width), nn.ReLU())
        self.score = nn.Linear(width, 1, bias=False)  # one learned query
        self.trunk = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.actor, self.critic = ppo.nn.ActionHead(width, action_space), ppo.nn.ValueHead(width)

    def act(self, states: Tensor, actions: Tensor | None = None) -> dict[str, Tensor]:
        entities = self.embed(self.normalizer(states))  # (rows, entities, width)
        weights = self.score(entities).softmax(dim=1)
        x = self.trunk((weights * entities).sum(dim=1))
        return self.actor(x, actions) | {"v": self.critic(x)}

    def value_loss(self, v: Tensor, returns: Tensor) -> Tensor:
        return self.critic.loss(v, returns)

    def update_normalizers(self, states: Tensor, returns: np.ndarray) -> None:
        self.normalizer.update(states)
        self.critic.update(returns)


TASK: dict[str, Any] = {
    "env": f"{Path(__file__).resolve().parents[1]}/envs/beacons.py:Beacons",
    "steps": 20_480,
    "rollout_length": 128,
    "minibatch_size": 256,
    "epochs": 5,
    "lr": 5e-3,
    "gamma": 0.8,
    "auto_defaults": False,  # so that the change is the only one
}
CHANGE: dict[str, Any] = {"policy": Attention}

if __name__ == "__main__":
    ppo.train(**TASK, **CHANGE)
