"""Planted faults are named, healthy runs get no word, and looking changes nothing."""

import random
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ROOT, same_weights
from devices import PretendGpu
from toys import Counter, MaskedRecall, Match, Picture, Recall

import ppo
from benchmarks import faults
from benchmarks.diagnosis import (
    FROZEN,
    LOTTERY,
    NO_ACTIONS,
    POSITIONS,
    RANDOM_ACTIONS,
    ZEROS,
    kinds_in,
)
from benchmarks.faults import Bandit, Delayed, spikes, stale, tampered
from envs.cartpoles import CartPoles
from ppo.runs.callbacks import StockCallback

pytestmark = pytest.mark.usefixtures("no_curve")
QUIET = {"num_envs": 4, "workers": 0, "eval_episodes": 0, "quiet": True, "seed": 0}
QUIET |= {"epochs": 1, "compile": "off"}
ONE_ROLLOUT = {"rollout_length": 250, "steps": 1000}
THREE_UPDATES = {"rollout_length": 8, "steps": 96, "minibatch_size": 16}
WHOLE = {"rollout_length": 128, "steps": 5120}
NOISY = tampered(obs=lambda env, obs: obs + env.np_random.normal(0, 0.1, 2).astype(np.float32))
SAMPLE = ROOT / "checkpoints/cartpole.safetensors"
CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"


def train(env, settings):
    return ppo.train(env, **QUIET | ONE_ROLLOUT | settings)


def paying(reward):
    return tampered(reward=lambda _, given: reward(given))


class OneWindfall(gym.RewardWrapper):
    """Five steps in a row. That is one reward, which tells of no delay."""

    steps = 0

    def reward(self, reward):
        self.steps += 1
        return float(100 <= self.steps < 105)


class FrozenCritic(ppo.ActorCritic):
    def __init__(self, *spaces, **shape):
        super().__init__(*spaces, **shape)
        self.critic.requires_grad_(False)


class Spot(Picture):
    """One pixel of many, and none of those that are sampled."""

    def __init__(self):
        super().__init__((24, 24))

    def show(self):
        image = super().show() * 0
        image[0, 1] = self.sign
        return image


class Glance(faults.Net):
    """Quicker than the stock convolutions."""

    def __init__(self, observation_space, action_space):
        super().__init__(Match.observation_space, action_space)

    def features(self, states):
        return super().features(states[:, 0, 1:2].float())

    def update_normalizers(self, states, returns):
        super().update_normalizers(states[:, 0, 1:2].float(), returns)


@pytest.mark.parametrize(
    ("kind", "env", "settings", "words"),
    [
        ("frozen", CARTPOLE, FROZEN, "within an episode in the first 1,000 steps"),
        ("zero", CARTPOLE, ZEROS, "all zero"),
        ("stale", CARTPOLE, stale(1), "one step stale"),
        ("stale", PENDULUM, {"wrapper": ["DelayObservation(2)"]}, "2 steps stale"),
        ("stale", Match, stale(1), "first came twice"),
        ("no effect", CARTPOLE, RANDOM_ACTIONS, "ignores its action"),
        ("no effect", PENDULUM, NO_ACTIONS, "ignores its action"),
        ("one step", CARTPOLE, tampered(terminated=lambda *_: True), "`terminated`"),
        ("one step", PENDULUM, {"max_episode_steps": 1}, "`truncated`"),
        ("huge", CARTPOLE, spikes(-1e6, 0.005, 2), "observation[2] reached a size of 1e+06"),
        ("rounding", Match, paying(lambda reward: 1e9 + reward), "1,000,000,000"),
        ("gamma", CARTPOLE, {"gamma": 0.3}, "a fall takes"),
        ("gamma", PENDULUM, {"gamma": 0.5}, "hardly responds"),
        ("gamma", Delayed, {"gamma": 0.8}, "--gamma 0.99"),
        ("ignores", CARTPOLE, THREE_UPDATES | {"policy": faults.Resamples}, "Resamples.act()"),
        ("ignores", PENDULUM, THREE_UPDATES | {"policy": faults.Resamples}, "actions is None"),
        ("rescored", PENDULUM, THREE_UPDATES | {"policy": faults.Clips}, "clipped"),
        ("no gradient", CARTPOLE, THREE_UPDATES | {"policy": faults.Detached}, "trunk.0.weight"),
        ("no gradient", CARTPOLE, THREE_UPDATES | {"policy": faults.Rounds}, "trunk.0.bias"),
        ("normalizers", CARTPOLE, THREE_UPDATES | {"policy": faults.Forgets}, ": normalizer."),
        ("low lr", CARTPOLE, THREE_UPDATES | {"lr": 1e-7}, "rate of 1e-07"),
        ("high lr", CARTPOLE, THREE_UPDATES | {"lr": 1, "epochs": 4}, "--lr 0.001"),
        ("flat", Match, WHOLE | paying(lambda _: 0.1), "it was 0.1 at each of 5,120"),
        ("no gain", Match, WHOLE | LOTTERY, "±"),
        ("no episode", partial(Counter, 10**6), WHOLE | {"num_envs": 8}, "--max-episode-steps"),
    ],
)
def test_a_planted_fault_is_named_and_nothing_else(kind, env, settings, words):
    advice = train(env, settings).advice
    assert kinds_in(advice) == [kind] and words in advice[0]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (CARTPOLE, {}),
        (PENDULUM, {"gamma": 0.9}),
        (CARTPOLE, {"wrapper": [POSITIONS]}),  # a push shows late in a position
        (CARTPOLE, {"wrapper": [POSITIONS, "FrameStackObservation(2)"]}),
        (f"{ROOT}/envs/maze.py:Maze", THREE_UPDATES | {"policy": faults.Net}),  # no reward yet
        (f"{ROOT}/envs/reach.py:Reach", {"gamma": 0}),
        (PENDULUM, {"wrapper": [faults.without_last_number]}),
        (PENDULUM, {"wrapper": [faults.without_last_number, *NOISY["wrapper"]]}),
        (Bandit, {}),
        (partial(Bandit, pulls=20), {}),
        (partial(Bandit, pulls=20, context=3), {"gamma": 0}),
        (Delayed, {}),
        (PENDULUM, {"gamma": 0.9, "wrapper": [OneWindfall], "num_envs": 1}),
        (Recall, {}),
        (MaskedRecall, {}),
        (Spot, {"rollout_length": 128, "steps": 512, "policy": Glance}),
        (CARTPOLE, THREE_UPDATES | {"policy": faults.Net, "value_coef": 0}),
        (CARTPOLE, THREE_UPDATES | {"policy": faults.Frozen}),
        (CARTPOLE, THREE_UPDATES | {"policy": FrozenCritic}),
        (CARTPOLE, THREE_UPDATES | {"raw_observations": True, "engine": "torch"}),
        (CARTPOLE, THREE_UPDATES | {"lr": lambda progress: 1e-7 + 1e-6 * progress}),
        (CARTPOLE, THREE_UPDATES | {"lr": 1e-5, "minibatch_size": 32}),  # one step has no KL
        (CARTPOLE, THREE_UPDATES | {"teacher": SAMPLE, "lr": 0.1, "epochs": 4}),
        ("MountainCar-v0", {}),
        (Match, WHOLE),
    ],
)
def test_a_healthy_run_gets_no_advice(env, settings, capsys):
    assert train(env, settings).advice == [] and not capsys.readouterr().err


def test_a_policy_that_came_perfect_need_not_improve():
    sample = {"init_from": SAMPLE, "max_episode_steps": 20}
    run = train(CARTPOLE, WHOLE | sample | {"lr": 0})
    assert set(run.metrics["episode_return"]) == {20} and not run.advice


def test_a_fault_is_said_at_once_and_again_in_the_summary(capsys):
    said = []
    settings = {"rollout_length": 512, "steps": 4096, "quiet": False}
    run = train(
        CARTPOLE, ZEROS | settings | {"callback": lambda _: said.append(capsys.readouterr())}
    )
    assert [part.err for part in said] == [f"warning: {run.advice[0]}\n", ""]
    assert f"Advice:  {run.advice[0]}" in capsys.readouterr().out


def test_findings_outlast_a_resume_until_their_cause_changes():
    settings = {"lr": 1e-7, "gamma": 0.3, "rollout_length": 170, "steps": 6800, "out": "run"}
    found = train(CARTPOLE, settings | {"pause_at": 2040}).advice
    resume = partial(ppo.train, resume="run", quiet=True)
    assert kinds_in(found) == ["gamma", "low lr"] and resume(pause_at=2720).advice == found
    assert resume(pause_at=3000, lr=1e-3).advice == found[:1]
    assert "gamma" not in kinds_in(resume(pause_at=3500, gamma=0.99).advice)


@pytest.mark.slow
def test_an_edit_of_the_environments_file_has_it_judged_anew(monkeypatch):
    Path("task.py").write_text("from toys import Match\nclass Task(Match): ...")
    with monkeypatch.context() as patch:
        patch.setattr(Match, "draw", lambda env: 1e6 * (env.np_random.random() < 0.01))
        assert kinds_in(train("task.py:Task", {"out": "run"}).advice) == ["huge"]
    assert ppo.train(resume="run", steps=2000, quiet=True).advice
    Path("task.py").write_text("from toys import Match\nclass Task(Match): pass")
    assert not ppo.train(resume="run", steps=3000, quiet=True).advice


class Restless(faults.Net):
    """Each call leaves its mark on the policy, and on the global generators."""

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.register_buffer("marks", torch.zeros(()))

    def act(self, states, actions=None, mask=None):
        self.marks += torch.rand(()) + np.random.random() + random.random()
        return super().act(states, actions, mask)


def test_the_checks_change_no_result(monkeypatch):
    settings = {"policy": Restless, "num_envs": 32, "rollout_length": 6, "steps": 576}
    checked = train(CARTPOLE, settings)
    monkeypatch.setattr("ppo.features.Diagnosis", lambda *_: StockCallback())
    assert same_weights(checked.policy, train(CARTPOLE, settings).policy)


class Unsteered(CartPoles):
    def __init__(self, num_envs, device):
        super().__init__(num_envs)
        self.device = device

    def _starts(self):
        return 0.1 * torch.rand(self.num_envs, 4, device=self.device) - 0.05

    def step(self, actions):
        return super().step(actions * 0)


def test_a_simulator_is_judged_from_a_few_reads():
    with PretendGpu() as gpu:
        sizes = {"num_envs": 512, "rollout_length": 16, "steps": 8192, "minibatch_size": 8192}
        run = train(Unsteered, sizes | {"device": "cuda"})
    assert kinds_in(run.advice) == ["no effect"]
    assert sum("_sample" in callers for _, callers in gpu.reads) <= 4


def test_a_nested_observation_names_its_key():
    def nested(env):
        space = gym.spaces.Dict(turn=gym.spaces.Discrete(2), pole=env.observation_space)
        return gym.wrappers.TransformObservation(env, lambda x: {"turn": 1, "pole": x}, space)

    (advice,) = train(CARTPOLE, {"wrapper": [*spikes(1e4, 0.01, 3)["wrapper"], nested]}).advice
    assert "observation['pole'][3]" in advice
