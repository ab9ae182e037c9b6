"""The bonus for rare observations: when it acts, what it favors, and that it finds a far reward."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ROOT, SMALL, box, same_weights
from owncode import Plain

import ppo
from ppo.algorithm.novelty import ENOUGH_EPISODES, episodes_with_signal, novelty_advantages

pytestmark = pytest.mark.usefixtures("no_curve")
STEPS, COPIES = 64, 8
ROWS = np.arange(STEPS * COPIES)


class Corridor(gym.Env):
    """Its only reward is at the far end, and one action of three leads there."""

    observation_space, action_space = box(0, 1, (1,)), gym.spaces.Discrete(3)

    def __init__(self, length=30):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.place, self.time = max(0, self.place + (1 if action == 0 else -1)), self.time + 1
        seen, is_there = np.float32([self.place / self.length]), self.place == self.length
        return seen, float(is_there), is_there, self.time == 3 * self.length, {}


def collected(env, length=STEPS):
    with ppo.parallelEnv(env, COPIES, 0, workers=0) as envs:
        policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
        return ppo.collect_trajectories(envs, policy, length)


@pytest.fixture(scope="module")
def driving():
    """No episode ends in it, and its rewards are the cost of the clipped actions."""
    return collected("MountainCarContinuous-v0")


def train(env=Corridor, **settings):
    sizes = {"num_envs": COPIES, "rollout_length": STEPS, "minibatch_size": 128, "epochs": 4}
    return ppo.train(env, **SMALL | sizes | {"steps": 2048, "lr": 0.003} | settings)


@pytest.mark.parametrize("env", ["MountainCar-v0", "MountainCarContinuous-v0", Corridor])
def test_costs_alone_are_no_signal(env):
    assert episodes_with_signal(collected(env), ROWS) == 0


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "CliffWalking-v1"])
def test_common_signals_end_the_search_at_once(env):
    assert episodes_with_signal(collected(env), ROWS) == ENOUGH_EPISODES


@pytest.mark.parametrize("change", [100, 0.2, -5])
def test_a_rare_reward_counts_once_for_each_episode(driving, change):
    rewards = driving.rewards.copy()
    rewards[10:14, 2] += change
    rewards[50, 5] += change
    assert episodes_with_signal(replace(driving, rewards=rewards), ROWS) == 2


def test_a_lucky_episode_does_not_end_the_search(driving):
    rewards = np.zeros_like(driving.rewards)
    rewards[:, 3] = 1
    assert episodes_with_signal(replace(driving, rewards=rewards), ROWS) == 1


@pytest.mark.parametrize(("reward", "count"), [(-1, 1), (0, 0)])
def test_an_ending_is_a_signal_if_it_spares_costs(driving, reward, count):
    ends, rewards = np.zeros_like(driving.dones), np.full_like(driving.rewards, reward)
    ends[20, 1] = True
    ended = replace(driving, rewards=rewards, dones=ends, terminations=ends)
    assert episodes_with_signal(ended, ROWS) == count


@pytest.mark.parametrize("is_cut", [False, True])
def test_the_steps_that_lead_to_a_rare_observation_gain_within_their_episode(driving, is_cut):
    states, dones = torch.zeros(STEPS, COPIES, 2), np.zeros_like(driving.dones)
    states[30, 4, 0], dones[29, 4] = 1, is_cut
    gains = novelty_advantages(replace(driving, states=states.flatten(0, 1), dones=dones), ROWS)
    if is_cut:
        assert gains[29, 4] < 1.01 * np.delete(gains, 4, axis=1).max()
    else:
        assert np.unravel_index(gains.argmax(), gains.shape) == (29, 4)
        lead = gains[20:30, 4] - gains[20:30, 0]
        assert lead[:-1] / lead[1:] == pytest.approx(0.95, abs=1e-3)
        assert abs(gains[30, 4]) < 0.1  # being there already earns nothing


def test_the_units_of_an_observation_do_not_matter(driving):
    scaled = replace(driving, states=driving.states * torch.tensor([1e-3, 1e4]))
    assert novelty_advantages(scaled, ROWS) == pytest.approx(
        novelty_advantages(driving, ROWS), abs=0.01
    )


def test_there_is_no_bonus_where_no_action_leads_anywhere(driving):
    assert novelty_advantages(replace(driving, states=0 * driving.states + 3), ROWS) is None
    assert novelty_advantages(replace(driving, dones=~driving.dones), ROWS) is None


def test_a_far_reward_is_found_with_it_and_not_without():
    found, blind = (
        train(steps=12_288, eval_episodes=1, **off) for off in ({}, {"novelty_until_reward": 0})
    )
    assert found.eval_return == np.nanmax(found.metrics["episode_return"]) == 1
    assert np.nanmax(blind.metrics["episode_return"]) == 0


@pytest.mark.parametrize("policy", [None, Plain])
@pytest.mark.parametrize(("env", "is_same"), [("CartPole-v1", True), (Corridor, False)])
def test_it_changes_what_any_policy_learns_only_where_rewards_are_rare(env, is_same, policy):
    runs = [train(env, policy=policy, steps=1024, novelty_until_reward=on) for on in (0, 1)]
    assert same_weights(*(run.policy for run in runs)) == is_same


def test_a_run_resumes_in_the_middle_of_its_search():
    near = {"env_kwargs": {"length": 12}, "steps": 4096}
    paused = train(**near, pause_at=1536)
    assert 0 < paused.learner.state_dict()["signals_found"] < ENOUGH_EPISODES
    assert same_weights(ppo.train(resume=paused.dir, quiet=True).policy, train(**near).policy)


def test_a_policy_that_has_been_taught_does_not_search_unless_told_to():
    first = train(steps=512)
    others = {"init_from": first.dir}, {"teacher": first}, {"config": ROOT / "examples/plain.toml"}
    for settings in others:
        assert train(pause_at=0, **settings).config.novelty_until_reward == 0
    assert ppo.PPO(ppo.load(first.dir)).novelty_until_reward == 0
    told = train(pause_at=0, init_from=first.dir, novelty_until_reward=1)
    assert told.learner.novelty_until_reward == first.config.novelty_until_reward == 1
