"""The bonus for rare observations in a task whose rewards are common, and which never punishes."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from conftest import ROOT, SMALL, box, same_weights
from owncode import Plain

import ppo
from ppo.algorithm.novelty import free_weight

pytestmark = pytest.mark.usefixtures("no_curve")


class Hollow(gym.Env):
    """A point starts at 0. It earns `rim` outside the hollow around that, and more within it."""

    observation_space, action_space = box(-50, 50, (1,)), box(-1, 1, (1,))

    def __init__(self, rim=0.5):
        self.rim = rim

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.place = 0, np.zeros(1, np.float32)
        return self.place, {}

    def step(self, action):
        self.time, self.place = self.time + 1, self.place + action
        reward = 1.0 if abs(self.place[0]) < 1 else self.rim
        return self.place, reward, False, self.time == 16, {}


def train(**settings):
    return ppo.train(Hollow, **SMALL | {"steps": 256} | settings)


@pytest.mark.parametrize(
    ("rewards", "shortfall"),
    [([0, 0, 0, 0], 0), ([0, 1, 0, 1], 0), ([4, 1, 1, 2], 0.5), ([0, 0, 1, 0.5], 0.125)],
)
def test_its_weight_follows_the_shortfall_and_fades(rewards, shortfall):
    with ppo.parallelEnv(Hollow, 1, 0, workers=0) as envs:
        policy = ppo.ActorCritic(envs.observation_space, envs.action_space)
        rollout = ppo.collect_trajectories(envs, policy, 5)
    rollout = replace(rollout, rewards=np.float32([*rewards, 99])[:, None])  # the last is no step
    weights = [free_weight(rollout, np.arange(4), 2, progress) for progress in (0, 0.4, 0.8, 1)]
    assert weights == pytest.approx([2 * shortfall, shortfall, 0, 0])


def test_it_draws_a_policy_out_of_the_states_that_it_knows():
    def distance(weight):
        seen = []

        class Watch(ppo.Callback):
            def on_rollout(self, run, rollout):
                seen.append(rollout.states.abs().mean().item())

        sizes = {"num_envs": 16, "steps": 100_000, "pause_at": 4096}
        train(free_novelty=weight, callback=Watch, **sizes)
        return seen[-1]

    assert distance(20) > 2 * distance(0)


@pytest.mark.parametrize("network", [{}, {"policy": Plain}, {"recurrent": True}])
@pytest.mark.parametrize(("rim", "is_same"), [(0.5, False), (0, True), (-0.1, True)])
def test_it_acts_on_any_policy_where_rewards_are_graded_and_none_punishes(network, rim, is_same):
    settings = network | {"env_kwargs": {"rim": rim}, "free_std": 0}
    runs = [train(free_novelty=weight, **settings) for weight in (0, 1)]
    assert same_weights(*(run.policy for run in runs)) == is_same


def test_a_run_resumes_in_the_middle_of_it():
    paused, whole = train(free_novelty=1, pause_at=128), train(free_novelty=1)
    assert same_weights(ppo.train(resume=paused.dir, quiet=True).policy, whole.policy)


def test_a_long_run_has_it_unless_its_policy_was_taught():
    def default(**settings):
        return train(**{"steps": "1M", "pause_at": 0} | settings).learner.free_novelty

    first = train()
    assert default() == default(policy=Plain) == 0.7
    others = {"steps": 399_999}, {"config": ROOT / "examples/plain.toml"}
    for settings in (*others, {"init_from": first.dir}, {"teacher": first}):
        assert default(**settings) == 0
