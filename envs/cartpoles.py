"""A simulator on tensors to copy from: python train.py --env envs/cartpoles.py:CartPoles"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

GRAVITY, CART_MASS, POLE_MASS, HALF_POLE, FORCE, SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
TRACK, TILT = 2.4, math.radians(12)  # how far the cart may go, and the pole lean


class CartPoles:
    """Many of CartPole-v1's carts (Barto et al., 1983). No step reads a tensor back to the host."""

    single_observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
    single_action_space = spaces.Discrete(2)
    capturable = True  # as a CUDA graph, since `step` changes nothing but its tensors, in place

    # The trainer passes `num_envs`, and also `device` and `max_episode_steps` if they are here.
    # With no default of its own, `device` is a GPU where there is one.
    def __init__(
        self, num_envs: int = 4096, device: str | None = None, max_episode_steps: int = 500
    ):
        device = device or "cpu"
        self.num_envs, self.device, self.max_episode_steps = num_envs, device, max_episode_steps
        self.generator = torch.Generator(device)

    def reset(self, *, seed: int | None = None) -> tuple[Tensor, dict[str, Any]]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self._starts()
        self.steps = torch.zeros(self.num_envs, dtype=torch.int32, device=self.device)
        return self.state, {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        reached = self.state + SECONDS * rates(self.state, FORCE * (2 * actions - 1))
        self.steps += 1
        terminated = (reached[:, 0].abs() > TRACK) | (reached[:, 2].abs() > TILT)
        truncated = self.steps >= self.max_episode_steps
        # Finished copies restart in this same step. `where` does it without asking which they are.
        ended = terminated | truncated
        self.state.copy_(torch.where(ended[:, None], self._starts(), reached))
        self.steps.masked_fill_(ended, 0)
        rewards = torch.ones(self.num_envs, device=self.device)
        return self.state, rewards, terminated, truncated, {"final_obs": reached}

    def _starts(self) -> Tensor:
        return (
            0.1 * torch.rand(self.num_envs, 4, generator=self.generator, device=self.device) - 0.05
        )


def rates(state: Tensor, force: Tensor) -> Tensor:
    """How quickly the position, the speed, the angle and the spin change."""
    _, speed, angle, spin = state.unbind(1)
    sin, cos, mass = angle.sin(), angle.cos(), CART_MASS + POLE_MASS
    push = (force + POLE_MASS * HALF_POLE * spin.square() * sin) / mass
    turn = (GRAVITY * sin - cos * push) / (HALF_POLE * (4 / 3 - POLE_MASS / mass * cos.square()))
    return torch.stack([speed, push - POLE_MASS * HALF_POLE / mass * turn * cos, spin, turn], dim=1)
