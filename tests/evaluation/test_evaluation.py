"""Evaluation, videos and the window."""

import os
from functools import partial
from pathlib import Path

import gymnasium as gym
import imageio.v3
import numpy as np
import pytest
import toys
from conftest import ROOT, SMALL, as_a_strangers, same_weights
from PIL import Image

import ppo
from envs import Reach
from ppo import ActorCritic, InputError, RunError, evaluate
from ppo.episodes import record

SAMPLE = ROOT / "checkpoints/cartpole.safetensors"
pytestmark = pytest.mark.usefixtures("no_curve")


def by_hand(policy, env, seed):
    obs, _ = env.reset(seed=seed)
    policy.reset()
    rewards, done = [], False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(policy.predict(obs))
        rewards.append(reward)
        done = terminated or truncated
    return sum(rewards)


@pytest.mark.parametrize("recurrent", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_scores_are_those_of_a_plain_loop_over_the_same_seeds(recurrent):
    policy = ppo.train("CartPole-v1", steps=256, recurrent=recurrent, **SMALL).policy
    before = ppo.load("checkpoints/CartPole-v1/0")
    result = evaluate(policy, "CartPole-v1", episodes=11, seed=40)
    assert result.returns == [by_hand(policy, gym.make("CartPole-v1"), 40 + k) for k in range(11)]
    assert len(set(result.returns)) > 2 and result.lengths == result.returns
    assert (result.mean, result.std) == pytest.approx(
        (np.mean(result.returns), np.std(result.returns))
    )
    assert same_weights(policy, before)
    sampled = [evaluate(policy, episodes=11, seed=40, deterministic=False) for _ in range(2)]
    assert sampled[0].returns == sampled[1].returns != result.returns


@pytest.mark.parametrize("deterministic", [True, False])
def test_the_compiled_engine_scores_as_torch_does(deterministic, monkeypatch):
    policy = ppo.train("Pendulum-v1", steps=128, **SMALL).policy
    score = partial(evaluate, policy, seed=0, deterministic=deterministic, max_episode_steps=10)
    expected = score().returns
    monkeypatch.delattr("ppo.nn.choosing.Chooser.choose")
    assert score(engine="auto").returns == pytest.approx(expected, rel=1e-5)


def test_a_policy_needs_only_predict_of_one_observation():
    class Rule:
        def predict(self, obs):
            return 1 if obs[0] > 0 else 0

    result = evaluate(Rule(), toys.Match, 3)
    assert result.returns == [5, 5, 5] and result.infos == {"is_success": 1}


def test_an_environment_already_made_is_played_and_left_open():
    class Paired:  # as Stable-Baselines3's models are
        def predict(self, obs, deterministic=False):
            return int(obs[2] > 0), None

    class Plain:
        def predict(self, obs):
            return int(obs[2] > 0)

        def reset(self):
            pass

    env, closed = gym.make("CartPole-v1"), []
    env.close = lambda: closed.append(True)
    expected = [by_hand(Plain(), gym.make("CartPole-v1"), seed) for seed in (7, 8, 9)]
    assert evaluate(Paired(), env, 3, seed=7).returns == expected and not closed
    with pytest.raises(InputError, match=r"object has none.\nAdd predict"):
        evaluate(object(), env)


def test_episodes_that_never_end_are_capped_and_reported(monkeypatch, capsys):
    monkeypatch.setattr("ppo.evaluation.playing.EPISODE_CAP", 6)
    policy = ActorCritic(toys.Counter.observation_space, toys.Counter.action_space)
    result = evaluate(policy, toys.Counter, 2, env_kwargs={"length": -1})
    assert (result.lengths, result.capped) == ([6, 6], 2)
    assert "2 of 2 episodes had not ended after 6 steps" in capsys.readouterr().err
    assert evaluate(
        policy, toys.Counter, 1, env_kwargs={"length": -1}, max_episode_steps=9
    ).lengths == [9]


def test_the_environment_is_rebuilt_as_it_was_trained():
    settings = SMALL | {"env_kwargs": {"length": 9}, "max_episode_steps": 4, "steps": 64}
    run = ppo.train(toys.named("Counter"), **settings)
    assert evaluate(as_a_strangers(run), toys.Counter, 1).lengths == [4]  # named again, so trusted
    assert evaluate(run.dir, None, 1, max_episode_steps=99, trust=True).lengths == [9]
    assert evaluate(run.policy, episodes=1, env_kwargs={"length": 2}).lengths == [2]
    with pytest.raises(InputError, match="policy's observation space"):
        evaluate(run.dir, "CartPole-v1")


def test_a_wrapper_that_is_named_again_needs_no_trust():
    run = ppo.train(toys.Counter, steps=64, wrapper=toys.Doubled, **SMALL)
    score = evaluate(received := as_a_strangers(run), toys.Counter, 1, wrapper=[toys.Doubled]).mean
    episode = record(received, toys.Counter, 1, wrapper=[toys.Doubled])[0]
    assert score == episode.rews.sum() == 2 * evaluate(run.dir, toys.Counter, 1, wrapper=[]).mean


def test_a_broken_environment_gives_no_score():
    policy = ActorCritic(toys.Match.observation_space, toys.Match.action_space)
    with pytest.raises(RunError, match="inf in the reward"):
        evaluate(policy, toys.Breaks, env_kwargs={"how": "inf", "at": 2})


def test_the_sample_policy_solves_cartpole():
    assert evaluate(SAMPLE, episodes=10, seed=0).mean == 500


def test_videos_hold_the_episode(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    for name in ("a.gif", "new/a.MP4"):
        evaluate(SAMPLE, episodes=2, seed=0, max_episode_steps=10, video=name)
    assert imageio.v3.imread("new/a.MP4", extension=".mp4").shape == (22, 400, 600, 3)
    with Image.open("a.gif") as gif:
        assert (
            gif.size == (600, 400) and gif.n_frames > 5 and np.asarray(gif.convert("L")).std() > 10
        )
    assert sorted(os.listdir()) == ["a.gif", "new"]


def test_a_video_that_cannot_be_made_says_why(monkeypatch):
    with pytest.raises(InputError, match=".gif or .mp4"):
        evaluate(SAMPLE, video="a.avi")
    policy = ActorCritic(toys.Match.observation_space, toys.Match.action_space)
    monkeypatch.setattr(toys.Match, "render", lambda self: None)
    with pytest.raises(InputError, match="draws nothing"):
        evaluate(policy, toys.Match, video="a.gif")
    monkeypatch.setattr("imageio_ffmpeg.get_ffmpeg_exe", lambda *_, **__: 1 / 0)
    with pytest.raises(RunError, match=r"mean return is 5 ± \?, but a.mp4 could not be written"):
        evaluate(SAMPLE, episodes=1, max_episode_steps=5, video="a.mp4")
    assert not list(Path().iterdir())


def test_the_window_shows_the_frames_and_closes_on_request(monkeypatch):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []

    def flip():
        shown.append(pygame.surfarray.array3d(pygame.display.get_surface()))
        if len(shown) == 5:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(pygame.display, "flip", flip)
    env = Reach(render_mode="rgb_array")
    policy = ActorCritic(env.observation_space, env.action_space)
    result = evaluate(policy, Reach, 9, seed=0, max_episode_steps=2, render=True)
    env.reset(seed=0)
    assert np.array_equal(shown[0].swapaxes(0, 1), env.render())
    assert result.lengths == [2]
