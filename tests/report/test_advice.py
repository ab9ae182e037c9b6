"""Advice says only what is true of the run, and names only what its user can change."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import SMALL
from toys import Match

import ppo
from ppo.config.settings import DEFAULTS
from ppo.report.advice import Facts, advise
from ppo.report.metrics import Metrics

pytestmark = pytest.mark.usefixtures("no_curve")
HEALTHY = {"kl": 0.01, "entropy": 1, "explained_variance": 0.9, "episode_length": 10}
NOISY = np.resize([5, 4, 6], 12)


def advice(rewards=(0, 1), env="CartPole-v1", settings=None, rows=slice(12), **columns):
    columns = HEALTHY | {"steps": 64 * np.arange(1, 13), "episode_return": NOISY} | columns
    metrics = Metrics()
    for k in range(12)[rows]:
        metrics.append({name: np.broadcast_to(values, 12)[k] for name, values in columns.items()})
    config = dataclasses.replace(DEFAULTS, **settings or {})
    with ppo.parallelEnv(env, 1, workers=0) as envs:
        return " ".join(advise(Facts(metrics, config, envs.stepper.env_info, *rewards, False)))


@pytest.mark.parametrize("size", [1e9, 1e12])
def test_rewards_that_differ_below_float32_are_named_as_such(size):
    run = ppo.train(
        lambda: gym.wrappers.TransformReward(Match(), lambda r: size + r), steps=320, **SMALL
    )
    assert "differ too little" in run.advice[0] and "never varied" not in str(run.advice)


def test_self_play_is_judged_by_its_return_against_random_play():
    sure = {"entropy": 1e-3, "settings": {"self_play": True}}
    assert "collapsed" in advice(eval_return=NOISY, **sure)
    assert not advice(eval_return=np.arange(12), **sure)


def test_a_reward_is_called_constant_only_if_all_agrees():
    assert "it was -1 at every step" in advice((-1, -1), episode_return=-10)
    assert "it was 0.1 at" in advice((float(np.float32(0.1)),) * 2, episode_return=sum([0.1] * 10))
    assert "it was 0 at" in advice((0, 0), episode_return=0, episode_length=NOISY)
    assert not advice((0, 0), episode_return=1e-50)  # which is 0 in float32
    assert not advice((0, 0), episode_return=1)  # earned in steps that the range left out
    assert not advice((np.inf, -np.inf), episode_return=10)  # no step was valid
    assert not advice((1, 1), episode_return=10, rows=slice(1))
    assert not advice((1, 1), episode_return=10.5, episode_length=10.5)
    assert not advice((1, 1), episode_return=10, rows=slice(8, 12))  # resumed without its rows


def test_a_solved_task_leaves_nothing_to_explain():
    assert "explains nothing" in advice(explained_variance=0)
    assert not advice(explained_variance=0, episode_return=[2, 7, *np.resize([9.9, 10], 10)])
    assert not advice(explained_variance=0, episode_return=10)
    assert not advice(explained_variance=0, settings={"init_from": "run"})
    assert not advice(explained_variance=0, settings={"policy": torch.nn.Linear(1, 1)})


def test_advice_names_what_this_run_can_change():
    functions = {"lr": lambda _: 1, "entropy_coef": lambda _: 0}
    text = advice(kl=3, entropy=1e-3, settings=functions)
    assert "lr function" in text and "entropy_coef function" in text and "--lr" not in text
    for settings in ({"policy": "mine.py:Net"}, {"separate_critic": True, "recurrent": True}):
        text = advice(explained_variance=0, settings=settings)
        assert "explains nothing" in text and "--separate" not in text and "--recur" not in text


def test_only_a_stock_gaussian_is_judged_by_its_entropy():
    assert "collapsed" in advice(env="Pendulum-v1", entropy=-9)
    for settings in ({"distribution": "beta"}, {"distribution": "squashed"}, {"policy": "a.py:B"}):
        assert not advice(env="Pendulum-v1", entropy=-9, settings=settings)
    assert not advice(entropy=0, settings={"policy": "a.py:B"})  # it reports none
