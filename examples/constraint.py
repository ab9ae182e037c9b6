"""PPO-Lagrangian (Ray et al., 2019): earn the most reward with a mean cost per step under a limit.

The policy has a second value head, for the cost. A multiplier rises while the cost is over the
limit, and sets how much the cost's advantages count against the reward's.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

import ppo


class TwoCritics(ppo.ActorCritic):
    def __init__(self, observation_space: spaces.Box, action_space: spaces.Space, **shape: Any):
        super().__init__(observation_space, action_space, **shape)
        size = observation_space.shape[0]
        self.cost_critic = nn.Sequential(nn.Linear(size, 32), nn.Tanh(), nn.Linear(32, 1))

    def act(self, states: Tensor, actions: Tensor | None = None, **inputs: Any) -> dict[str, Any]:
        return super().act(states, actions, **inputs) | {"cost_v": self.cost_critic(states)[:, 0]}


class Lagrangian(ppo.PPO):
    def __init__(self, policy: TwoCritics, limit: float = 0.1, **settings: Any) -> None:
        super().__init__(policy, **settings)
        self.limit, self.multiplier = limit, 0.0  # plain attributes are saved with the run

    def update(self, rollout: ppo.Rollout, progress: float | None = None) -> dict[str, float]:
        excess = float(rollout.extras["cost"][rollout.valid.ravel()].mean()) / self.limit - 1
        self.multiplier = max(0.0, self.multiplier + 0.2 * excess)
        # The excess itself damps the swings of the multiplier (Stooke et al., 2020).
        self.weight = max(0.0, self.multiplier + excess)
        return super().update(rollout, progress)

    @torch.no_grad()
    def advantages(self, rollout: ppo.Rollout) -> tuple[np.ndarray, np.ndarray]:
        after = self.policy.cost_critic(rollout.next_states)
        costs, values, after = (
            column.numpy().reshape(rollout.rewards.shape)
            for column in (rollout.extras["cost"], rollout.extras["cost_v"], after)
        )
        spent = replace(rollout, rewards=costs, values=values, vals_last=after[-1])
        spent.final_values = after
        risks, cost_returns = ppo.compute_gae(spent)
        rollout.extras["cost_returns"] = torch.from_numpy(cost_returns.ravel())
        gains, returns = ppo.compute_gae(rollout)
        return gains - self.weight * risks, returns

    def loss(self, batch: ppo.Batch, out: Mapping[str, Tensor]) -> dict[str, Tensor]:
        error = (out["cost_v"] - batch.extras["cost_returns"]).square().mean()
        return super().loss(batch, out) | {"cost_value": self.value_coef * error}


TASK: dict[str, Any] = {
    "env": f"{Path(__file__).resolve().parents[1]}/envs/road.py:Road",
    "steps": 24_000,
    "rollout_length": 50,
    "minibatch_size": 200,
    "epochs": 4,
    "lr": 3e-3,
    "gamma": 0.8,
    "auto_defaults": False,  # so that the change is the only one
}
CHANGE: dict[str, Any] = {"policy": TwoCritics, "learner": Lagrangian, "info_keys": ["cost"]}

if __name__ == "__main__":
    ppo.train(**TASK, **CHANGE)
