"""After a resume on another task, `best` and `patience` go by that task's scores."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import SMALL, box, same_weights

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
PLAIN = SMALL | {"steps": 384, "recompute_advantages": False, "lr": 0.003}
SCORED = PLAIN | {"eval_every": 64, "eval_episodes": 2, "patience": 2}


class Lever(gym.Env):
    """One step, which pays more the harder the push. So each update scores above the last."""

    observation_space = action_space = box(-1, 1, (1,))

    def __init__(self, scale=100):
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.scale * (2 + float(action[0])), True, False, {}


def shrunk(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward / 100)


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        (SCORED, {"env_kwargs": {"scale": 1}}),
        (SCORED, {"eval_env_kwargs": {"scale": 1}}),
        (SCORED, {"env": lambda scale=1: Lever(scale)}),
        (PLAIN, {"env": lambda scale=1: Lever(scale)}),
        (PLAIN, {"wrapper": shrunk}),
    ],
)
def test_the_best_is_of_the_new_task_and_the_old_one_is_kept(settings, change):
    def make(scale=100):
        return Lever(scale)

    ppo.train(make, pause_at=128, out="run", **settings)
    old = ppo.load("run", best=True)
    run = ppo.train(**{"env": make} | change, resume="run", quiet=True)
    assert run.status == "finished" and ppo.load("run", best=True).trained_steps > 128
    assert same_weights(ppo.load("run/best-until-128.safetensors"), old)


def test_an_edit_to_the_environments_file_starts_the_best_over():
    source = "import toys\nclass Task(toys.Counter):\n    pass\n"
    Path("task.py").write_text(source)
    ppo.train("task.py:Task", pause_at=128, out="run", **PLAIN)
    Path("task.py").write_text(source + "    bonus = 1\n")
    ppo.train(resume="run", quiet=True)
    assert Path("run/best-until-128.safetensors").exists()


def test_a_second_resume_still_knows_which_episodes_are_of_the_old_task():
    source = "import toys\nclass Task(toys.Counter):\n    def step(self, action):\n"
    source += "        obs, _, *rest = super().step(action)\n        return obs, {}, *rest\n"
    Path("task.py").write_text(source.format(100))
    slow = PLAIN | {"env_kwargs": {"length": 16}, "steps": 1024, "workers": 1, "engine": "torch"}
    ppo.train("task.py:Task", pause_at=384, out="run", **slow)  # four episodes an update
    Path("task.py").write_text(source.format("action + 0.0"))
    ppo.train(resume="run", pause_at=448, quiet=True)
    ppo.train(resume="run", quiet=True)
    assert ppo.load("run", best=True).trained_steps >= 384 + 5 * 64


@pytest.mark.parametrize("settings", [SCORED, PLAIN])
def test_the_same_task_keeps_its_best(settings):
    ppo.train(Lever, pause_at=128, out="run", **settings)
    ppo.train(resume="run", quiet=True)
    assert not list(Path("run").glob("best-*"))


class Improving:
    """A simulator whose copies come to succeed one by one, and earn the less for it."""

    single_observation_space = single_action_space = Lever.action_space

    def __init__(self, num_envs):
        self.num_envs, self.time = num_envs, 0

    def reset(self, *, seed=None):
        return torch.zeros(self.num_envs, 1), {}

    def step(self, actions):
        success, self.time = torch.arange(self.num_envs) < self.time // 16, self.time + 1
        ended = torch.ones_like(success)
        return torch.zeros(self.num_envs, 1), 9 - 8.0 * success, ended, ~ended, {"success": success}


def test_a_simulators_best_goes_by_its_successes():
    run = ppo.train(Improving, **SMALL | {"steps": 256, "workers": None})
    assert run.metrics["episode_return"] == [9, 7, 5, 3]
    assert ppo.load(run.dir, best=True).trained_steps == 256
