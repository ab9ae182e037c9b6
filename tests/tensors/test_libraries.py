"""Real simulators, where they are installed."""

from collections import namedtuple
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch

import ppo

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_curve")]
QUIET = {"seed": 0, "quiet": True}
State = namedtuple("State", "obs reward done")


def test_gymnaxs_cart_pole_is_learned_through_dlpack():
    pytest.importorskip("gymnax")
    if version("gymnax").startswith("0."):
        pytest.skip("its step gives no last observation")
    from ppo.envs.gymnax import Gymnax

    run = ppo.train(Gymnax, num_envs=512, steps="500k", **QUIET)
    assert run.eval_return > 450 and ppo.evaluate(run.policy, "CartPole-v1").mean > 450


def test_mjlab_trains_as_it_is_and_its_log_becomes_columns():
    pytest.importorskip("mjlab")
    from ppo.envs.mjlab import make

    simulator = make(4)
    simulator.cfg.episode_length_s = 0.25
    settings = {"rollout_length": 5, "steps": 40, "eval_episodes": 2}
    run = ppo.train(simulator, **settings, **QUIET)
    row = run.metrics[-1]
    # It logs each term of the reward by the second.
    earned = 0.25 * row["info_log/Episode_Reward/smooth_reward"]
    assert row["episode_length"] == 5 and row["episode_return"] == pytest.approx(earned, 1e-4)
    assert 0.2 < run.eval_return <= 0.25


def test_playgrounds_copies_restart_at_their_time_limit():
    pytest.importorskip("mujoco_playground")
    from ppo.envs.playground import Playground

    simulator = Playground(2)
    simulator.max_episode_steps = 20
    envs = ppo.parallelEnv(simulator, seed=0)
    policy = ppo.ActorCritic(envs.observation_space, envs.action_space, initial_std=2, seed=0)
    rollout = ppo.collect_trajectories(envs, policy, 41)
    assert rollout.episode_lengths == [20] * 4
    speeds = torch.stack([rollout.final_states, rollout.states[rollout.final_rows + 2]])[..., 3:]
    last, first = speeds.abs().mean((1, 2))
    assert first < 0.03 < last


class Counting:
    """A task of Playground's shape whose step k pays k, and blows up at the action 1."""

    action_size = 1

    def reset(self, key):
        return State({"state": 0.0, "privileged_state": 0.0}, 0.0, 0.0)

    def step(self, state, action):
        import jax.numpy as jnp

        count = jnp.where(action[0] == 1, jnp.nan, state.obs["state"] + 1)
        return State(dict.fromkeys(state.obs, count), count, 1.0 * jnp.isnan(count))


def test_playgrounds_actions_repeat_and_a_blown_up_copy_restarts(monkeypatch):
    registry = pytest.importorskip("mujoco_playground").registry
    from ppo.envs.playground import Playground

    settings = SimpleNamespace(episode_length=6, action_repeat=3)
    monkeypatch.setattr(registry, "get_default_config", lambda task: settings)
    monkeypatch.setattr(registry, "load", lambda task, config_overrides: Counting())
    envs = ppo.parallelEnv(Playground(2), seed=0)
    envs.reset()
    steps = [envs.step([[0.0], [action]]) for action in (1.0, 0.0)]
    assert [step[1].tolist() for step in steps] == [[1 + 2 + 3, 0], [4 + 5 + 6, 1 + 2 + 3]]
    assert [step[2].tolist() for step in steps] == [[False, True], [True, False]]
    run = ppo.train(Playground, num_envs=4, rollout_length=8, steps=64, **QUIET)
    assert run.config.critic_only == ("privileged_state",)
