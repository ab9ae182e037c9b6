"""The gamma and lambda that a rollout suggests, on processes whose correlations are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import toys
from conftest import ACTION_SPACES, OBSERVATION_SPACES, same_weights

from ppo import PPO, ActorCritic, collect_trajectories, parallelEnv
from ppo.algorithm.horizon import measured_horizon
from ppo.config.settings import DEFAULTS
from ppo.utils.process_group import ProcessGroup

STEPS, COPIES = 512, 16


def made(env, length):
    with parallelEnv(env, COPIES, 0, workers=0) as envs:
        policy = ActorCritic(envs.observation_space, envs.action_space, seed=0)
        return policy, collect_trajectories(envs, policy, length)


@pytest.fixture(scope="module")
def endless():
    return made(lambda: toys.Counter(10**6), STEPS)[1]


def wandering(correlation):
    """Noise of variance 1, which has this correlation with itself a step later."""
    x = np.random.default_rng(0).normal(size=(STEPS, COPIES))
    for t in range(1, STEPS):
        x[t] = correlation * x[t - 1] + (1 - correlation**2) ** 0.5 * x[t]
    return x


def horizon(rollout, seen, **changes):
    states = torch.tensor(np.stack([1000 * seen + 5, 0 * seen + 3], axis=2)).flatten(0, 1)
    changed = replace(rollout, states=states, **changes)
    return measured_horizon(changed, ProcessGroup())


@pytest.mark.parametrize(
    ("correlation", "expected"), [(0.99, (0.99, 0.95)), (0.55, (0.98, 0.9)), (0, (0.97, 0.85))]
)
def test_the_view_is_shorter_where_more_changes_in_a_step(endless, correlation, expected):
    found = horizon(endless, wandering(correlation))
    assert found.gamma == pytest.approx(expected[0], abs=0.0015)
    assert found.gae_lambda == pytest.approx(expected[1], abs=0.006)


def test_the_jump_to_a_new_episode_is_no_change(endless):
    pairs = np.repeat(wandering(0)[::2], 2, axis=0)
    ends = np.arange(STEPS)[:, None].repeat(COPIES, 1) % 2 == 1
    assert horizon(endless, pairs, dones=ends) == (0.99, 0.95)


@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_observations_drawn_anew_have_the_quickest_pace_in_any_space(name):
    _, rollout = made(lambda: toys.Spaced(OBSERVATION_SPACES[name], ACTION_SPACES["box"]), 30)
    assert measured_horizon(rollout, ProcessGroup()) == (0.97, 0.85)


def test_the_first_update_already_uses_it_and_a_value_that_was_set_stays():
    (policy, rollout), (twin, _) = made(toys.Slide, 20), made(toys.Slide, 20)
    learner = PPO(policy, auto_horizon=True, gae_lambda=0.5, seed=0)
    learner.update(rollout)
    PPO(twin, gamma=0.99, gae_lambda=0.5, seed=0).update(rollout)
    assert (learner.gamma, learner.gae_lambda) == (0.99, 0.5) and same_weights(policy, twin)


def test_a_rollout_of_one_step_leaves_the_defaults():
    policy, rollout = made(toys.Slide, 1)
    learner = PPO(policy, auto_horizon=True)
    learner.update(rollout)
    assert learner.gamma == DEFAULTS.gamma
