"""Curiosity by random network distillation (Burda et al., 2018), as a callback.

A predictor learns to imitate a fixed random network on the states that the agent visits. Its error
is large where the agent has seldom been, and is paid as a bonus.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn

import ppo


def network(run: ppo.Run) -> nn.Module:
    encoder = ppo.nn.Encoder(run.envs.observation_space)
    return nn.Sequential(encoder, nn.Linear(encoder.size, 64), nn.ReLU(), nn.Linear(64, 32))


class Curiosity(ppo.Callback):
    def __init__(self, weight: float = 0.01) -> None:
        self.weight = weight

    def on_start(self, run: ppo.Run) -> None:
        self.target, self.predictor = network(run).requires_grad_(False), network(run)
        self.optimizer = torch.optim.Adam(self.predictor.parameters(), lr=3e-3)

    def on_rollout(self, run: ppo.Run, rollout: ppo.Rollout) -> None:
        states = rollout.next_states
        targets = self.target(states)

        def errors() -> torch.Tensor:
            return (self.predictor(states) - targets).square().mean(1)

        surprise = errors().detach().numpy().reshape(rollout.rewards.shape)
        # Centered, or the agent would be paid for never ending an episode.
        rollout.rewards += self.weight * (surprise - surprise.mean()) / (surprise.std() + 1e-12)
        run.log("surprise", surprise.mean())
        for _ in range(8):
            self.optimizer.zero_grad()
            errors().mean().backward()
            self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {
            "target": self.target.state_dict(),
            "predictor": self.predictor.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.target.load_state_dict(state["target"])
        self.predictor.load_state_dict(state["predictor"])
        self.optimizer.load_state_dict(state["optimizer"])


TASK: dict[str, Any] = {
    "env": f"{Path(__file__).resolve().parents[1]}/envs/maze.py:Maze",
    "steps": 51_200,
    "rollout_length": 128,
    "gamma": 0.97,
    "entropy_coef": 0.02,
    "auto_defaults": False,  # so that the change is the only one
}
CHANGE: dict[str, Any] = {"callback": Curiosity}

if __name__ == "__main__":
    ppo.train(**TASK, **CHANGE)
