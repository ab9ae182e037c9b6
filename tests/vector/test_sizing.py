"""Environments that mostly wait get more workers, which must not show in any result."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import SMALL, same_weights
from toys import Waiting

import ppo

COPIES = 3


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr("ppo.vector.process_env.available_cores", lambda: 1)


def two_rollouts(workers=None, engine="auto", **kwargs):
    """And the number of workers after them."""
    with ppo.parallelEnv(Waiting, COPIES, seed=0, workers=workers, env_kwargs=kwargs) as envs:
        envs.set_attr("pay", [1.0, 2.0, 3.0])
        policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
        rollouts = [ppo.collect_trajectories(envs, policy, 7, engine=engine) for _ in range(2)]
        return rollouts, envs.stepper.workers


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(tuple(ours), tuple(theirs), atol=0, rtol=0)
        assert ours.episode_returns == theirs.episode_returns


@pytest.mark.parametrize("engine", [pytest.param("compiled", marks=pytest.mark.slow), "torch"])
def test_the_rollouts_are_those_of_a_fixed_number(engine, capsys):
    found, workers = two_rollouts(engine=engine)
    assert workers == COPIES and "start again on 3 workers" in capsys.readouterr().err
    assert_same(found, two_rollouts(0, engine)[0])


@pytest.mark.parametrize(("workers", "is_busy"), [(1, False), (None, True)])
def test_a_number_that_was_given_stays_as_does_that_of_busy_copies(workers, is_busy):
    assert two_rollouts(workers, "torch", is_busy=is_busy)[1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_copies_that_ignore_seeds_leave_no_false_transition(engine):
    rollouts, workers = two_rollouts(engine=engine, ignores_seeds=True)
    assert workers == COPIES
    physics = gym.make("CartPole-v1").unwrapped
    for rollout in rollouts:
        steps = rollout.states, rollout.actions, rollout.next_states
        for row in np.flatnonzero(rollout.valid):
            state, action, led_to = (x[row].numpy() for x in steps)
            physics.state = state
            assert physics.step(int(action))[0] == pytest.approx(led_to, abs=1e-5)


@pytest.mark.slow
def test_copies_that_fail_in_more_workers_go_back_to_fewer(capsys):
    found, workers = two_rollouts(engine="torch", has_one_seat=True)
    assert workers == 1 and "the licence has one seat" in capsys.readouterr().err
    assert_same(found, two_rollouts(0, "torch")[0])


@pytest.mark.slow
def test_a_run_that_grows_again_on_resuming_ends_the_same(no_curve):
    keywords = SMALL | {"steps": 96, "num_envs": COPIES, "rollout_length": 8}
    whole = ppo.train(Waiting, **keywords)
    paused = ppo.train(Waiting, pause_at=48, **keywords | {"workers": None})
    resumed = ppo.train(Waiting, resume=paused.dir, quiet=True)
    assert paused.workers == resumed.workers == COPIES
    assert same_weights(whole.policy, resumed.policy)
