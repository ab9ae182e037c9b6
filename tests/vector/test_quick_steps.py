"""The written-out case of a tidy step, for each layout of an observation in the buffer."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from conftest import box
from gymnasium import spaces

import ppo

SPACES = [
    box(0, 99, (3,)),
    box(0, 99, (3,), np.float16),
    box(0, 99, (1,), np.int8),
    box(0, 99, (2, 3), np.float64),
    box(0, 99, ()),
    spaces.Discrete(99),
]


class Counter(gym.Env):
    """It shows its count in a strided array, and pays the action that it got."""

    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.count = 10 * seed
        return self.look(), {}

    def step(self, action):
        assert type(action) is np.int64
        self.count += 1
        return self.look(), np.float32(action), False, False, {}

    def look(self):
        space = self.observation_space
        return np.full((*space.shape, 2), self.count, space.dtype)[..., 0][()]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_each_number_lands_in_its_own_row(space):
    with ppo.parallelEnv(lambda: Counter(space), 3, seed=0, workers=0) as envs:
        policy = ppo.ActorCritic(space, envs.action_space, seed=0)
        rollout = ppo.collect_trajectories(envs, policy, 5, engine="torch")
        obs, rewards, *_ = envs.step(np.array([1, -1, 0]))
    rollout = pickle.loads(pickle.dumps(copy.deepcopy(rollout)))
    counts = np.arange(1, 7)[:, None] + [0, 10, 20]
    assert (rollout.next_states.reshape(5, 3, -1).numpy() == counts[:5, :, None]).all()
    assert rollout.rewards.ravel().tolist() == rollout.actions.tolist()
    assert (obs.reshape(3, -1) == counts[5, :, None]).all() and rewards.tolist() == [1, -1, 0]
