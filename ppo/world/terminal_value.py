"""What lies beyond a planner's horizon: how soon an episode is likely to terminate.

A cart that drifts towards its rail's end is lost long before a short plan shows it.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ppo.networks.threads import seeded
from ppo.world.buffer import Transitions

GAMMA, LAMBDA = 0.99, 0.95
WIDTH, ROUNDS, STEPS_IN_ROUND, BATCH, LR = 32, 6, 60, 256, 3e-3
LEAST_ENDS = 5  # a fit to fewer is noise, and large enough to drown the rewards
DOUBLINGS = 8  # after 2**8 steps, the weight of a lambda-return is spent


class TerminalValue(nn.Module):
    """From a standardized state to the mean of GAMMA ** (steps until a termination)."""

    reward: Tensor  # of an ordinary step, or 0 until it is fitted

    def __init__(self, size: int, seed: int) -> None:
        super().__init__()
        with seeded(seed):
            hidden = nn.Linear(size, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()
            self.layers = nn.Sequential(*hidden, nn.Linear(WIDTH, 1))
        self.register_buffer("reward", torch.zeros(()))

    def forward(self, states: Tensor) -> Tensor:
        return self.layers(states)[..., 0]

    def worth(self, states: Tensor) -> np.ndarray:
        """The discounted return of ordinary steps until the termination."""
        lasting = 1 - self(states).cpu().double().sigmoid().numpy()
        return self.reward.item() * lasting / (1 - GAMMA)

    def fit(self, data: Transitions, states: Tensor, following: Tensor, seed: int) -> None:
        """By TD(lambda). `states` and `following` are the data's observations, standardized."""
        if data.terminals.all() or data.terminals.sum() < LEAST_ENDS:
            return
        rng, later = np.random.default_rng(seed), successors(data)
        optimizer = torch.optim.AdamW(self.parameters(), LR, fused=True)
        for _ in range(ROUNDS):
            guesses = self(following).detach().sigmoid().cpu().numpy()
            targets = states.new_tensor(lambda_targets(data.terminals, later, guesses))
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


def lambda_targets(terminals: np.ndarray, later: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """1 for a terminal row, else GAMMA times a mix of its guess and its successor's target."""
    carried = np.where((later >= 0) & ~terminals, GAMMA * LAMBDA, 0)
    targets = np.where(terminals, 1, (GAMMA - carried) * guesses)
    for _ in range(DOUBLINGS):
        targets, carried = targets + carried * targets[later], carried * carried[later]
        later = later[later]
    return targets
