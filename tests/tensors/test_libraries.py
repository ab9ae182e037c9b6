"""Real simulators, where they are installed."""

from importlib.metadata import version

import pytest
import torch

import ppo

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_curve")]
QUIET = {"seed": 0, "quiet": True}


def test_gymnaxs_cart_pole_is_learned_through_dlpack():
    pytest.importorskip("gymnax")
    if version("gymnax").startswith("0."):
        pytest.skip("its step gives no last observation")
    from envs.from_gymnax import Gymnax

    run = ppo.train(Gymnax, num_envs=512, steps="500k", **QUIET)
    assert run.eval_return > 450 and ppo.evaluate(run.policy, "CartPole-v1").mean > 450


def test_mjlab_trains_as_it_is_and_its_log_becomes_columns():
    pytest.importorskip("mjlab")
    from envs.from_mjlab import make

    simulator = make(4)
    simulator.cfg.episode_length_s = 0.25
    settings = {"rollout_length": 5, "steps": 40, "critic_only": ["critic"], "eval_episodes": 2}
    run = ppo.train(simulator, **settings, **QUIET)
    row = run.metrics[-1]
    # It logs each term of the reward by the second.
    earned = 0.25 * row["info_log/Episode_Reward/smooth_reward"]
    assert row["episode_length"] == 5 and row["episode_return"] == pytest.approx(earned, 1e-4)
    assert 0.2 < run.eval_return <= 0.25


def test_playgrounds_copies_restart_at_their_time_limit():
    pytest.importorskip("mujoco_playground")
    from envs.from_playground import Playground

    simulator = Playground(2)
    simulator.max_episode_steps = 20
    envs = ppo.parallelEnv(simulator, seed=0)
    policy = ppo.ActorCritic(envs.observation_space, envs.action_space, initial_std=2, seed=0)
    rollout = ppo.collect_trajectories(envs, policy, 41)
    assert rollout.episode_lengths == [20] * 4
    speeds = torch.stack([rollout.final_states, rollout.states[rollout.final_rows + 2]])[..., 3:]
    last, first = speeds.abs().mean((1, 2))
    assert first < 0.03 < last
