"""The floor under the noise, higher while a task punishes nothing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import toys

from ppo import PPO, ActorCritic, collect_trajectories, parallelEnv


@pytest.fixture
def harmless():
    with parallelEnv(toys.Slide, 4, 0, workers=0) as envs:
        policy = ActorCritic(envs.observation_space, envs.action_space, initial_std=0.1, seed=0)
        rollout = collect_trajectories(envs, policy, 8)
    no_ends = np.zeros_like(rollout.terminations)
    return policy, replace(rollout, rewards=abs(rollout.rewards), terminations=no_ends)


def floor_after(learner, rollout, progress):
    with torch.no_grad():
        learner.policy.head.log_std.fill_(-5)
    learner.update(rollout, progress)
    return learner.policy.head.log_std.exp().item()


def with_one(rollout, name, value):
    changed = np.array(getattr(rollout, name))
    changed[3, 1] = value
    return replace(rollout, **{name: changed})


@pytest.mark.parametrize(("chosen", "floor"), [({}, 0.8), ({"initial_std": 0.6}, 0)])
def test_a_network_whose_noise_was_chosen_gets_no_higher_floor(harmless, chosen, floor):
    spaces = harmless[0].observation_space, harmless[0].action_space
    assert PPO(ActorCritic(*spaces, **chosen)).free_std == floor


def test_it_falls_from_free_std_to_min_std(harmless):
    policy, rollout = harmless
    learner = PPO(policy, lr=0, min_std=0.2, free_std=0.8)
    floors = [floor_after(learner, rollout, progress) for progress in (0, 0.5, 1)]
    assert floors == pytest.approx([0.8, 0.5, 0.2])
    learner.min_std = None
    assert floor_after(learner, rollout, 0.5) == pytest.approx(0.4)


@pytest.mark.parametrize("punishment", [("rewards", -0.01), ("terminations", True)])
def test_one_punishment_ends_it_for_good_and_also_after_resuming(harmless, punishment):
    policy, rollout = harmless
    learner, resumed = (PPO(policy, lr=0, min_std=0.2, free_std=0.8) for _ in range(2))
    assert floor_after(learner, with_one(rollout, *punishment), 0) == pytest.approx(0.2)
    resumed.load_state_dict(learner.state_dict())
    assert [floor_after(one, rollout, 0) for one in (learner, resumed)] == pytest.approx([0.2, 0.2])


def test_a_row_that_is_no_step_punishes_nothing(harmless):
    policy, rollout = harmless
    rollout = with_one(with_one(rollout, "rewards", -1), "valid", False)
    assert floor_after(PPO(policy, lr=0, free_std=0.8), rollout, 0) == pytest.approx(0.8)


def test_frozen_noise_is_not_raised(harmless):
    policy, rollout = harmless
    policy.head.log_std.requires_grad_(False)
    assert floor_after(PPO(policy, free_std=0.8), rollout, 0) == pytest.approx(np.exp(-5))
