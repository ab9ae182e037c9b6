"""What `set_attr` gives the environments lasts through a resume, and reaches no score."""

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import box
from devices import PretendGpu

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
QUICK = {"rollout_length": 8, "epochs": 1, "eval_episodes": 0, "quiet": True, "seed": 0}
QUICK |= {"num_envs": 2, "steps": 48}


class Ground(enum.Enum):
    ICE = 1


class Span(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Task:
    ground: Ground
    span: Span
    weights: torch.Tensor
    extras: dict = field(default_factory=dict)


TASK = Task(Ground.ICE, Span(0, np.inf), torch.ones(2, dtype=torch.bfloat16), {3: {Path("map")}})


class Level(gym.Env):
    observation_space, action_space, level = box(-1, 1, (1,)), gym.spaces.Discrete(2), 1.0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, True, False, {}


class Levels:
    """Episodes of four steps. Each step pays the level that its episode began with, and a bonus."""

    single_observation_space, single_action_space = Level.observation_space, Level.action_space

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self._level = torch.ones(num_envs, device=device)

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, value):
        self._level[:] = value

    def reset(self, *, seed=None):
        self.age, self.pay = 0, self.level.clone()
        return self.pay[:, None] * 0, {}

    def step(self, actions):
        self.age, rewards = self.age + 1, self.pay + getattr(self, "bonus", 0)
        ended = torch.full((self.num_envs,), self.age == 4, device=self.device)
        if self.age == 4:
            self.reset()
        return rewards[:, None] * 0, rewards, ended, ended & False, {}


def resumed(env, value, **settings):
    def harden(run):
        run.envs.set_attr("task", value)

    ppo.train(env, callback=harden, pause_at=16, out="run", **QUICK | settings)
    found = []

    def look(run):
        found[:] = run.envs.get_attr("task")

    ppo.train(env, resume="run", callback=look, quiet=True)
    return found


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Levels, {}),
        (Level, {"workers": 0}),
        pytest.param(Level, {"workers": 1}, marks=pytest.mark.slow),
    ],
)
def test_a_dataclass_comes_back_whole(env, settings):
    assert {repr(task) for task in resumed(env, TASK, **settings)} == {repr(TASK)}


def test_a_foreign_vector_environment_gets_it_back_too():
    def harden(run):
        run.envs.set_attr("level", TASK)

    first, second = (gym.vector.SyncVectorEnv([Level] * 2) for _ in range(2))
    ppo.train(first, callback=harden, pause_at=16, out="run", **QUICK)
    ppo.train(second, resume="run", quiet=True)
    assert repr(second.get_attr("level")) == repr((TASK, TASK))


def test_each_copy_gets_its_own_value_back():
    first, second = resumed(Level, [torch.tensor([2]), np.str_("hard")], workers=0)
    assert torch.equal(first, torch.tensor([2])) and second == "hard"


def test_a_tensor_comes_back_on_the_simulators_device():
    with PretendGpu():
        value = {"near": torch.ones(2, device="cuda"), "far": torch.ones(2)}
        (task,) = resumed(Levels, value, device="cuda", compile="off")
        assert task["near"].is_cuda and not task["far"].is_cuda


def local_dataclass():
    @dataclass
    class Local:
        size: int = 0

    return Local()


@pytest.mark.parametrize("value", [len, {"model": torch.nn.ReLU()}, local_dataclass()])
def test_what_cannot_be_kept_is_refused_by_name(value):
    with pytest.raises(ppo.InputError, match=r"set_attr\('task'\) would be lost"):
        resumed(Levels, value)


def test_an_object_that_was_set_before_the_run_must_be_set_again():
    def made(**attributes):
        envs = ppo.parallelEnv(Level, 2, workers=0)
        for name, value in attributes.items():
            envs.set_attr(name, value)
        return envs

    ppo.train(made(level=len), pause_at=16, out="run", **QUICK)
    with pytest.raises(ppo.InputError, match=r"set_attr\('level'\).* not saved"):
        ppo.train(made(), resume="run", quiet=True)
    assert ppo.train(made(level=len), resume="run", quiet=True).steps == 48


@pytest.mark.parametrize(("name", "key"), [("api_key", None), ("service", "password")])
def test_a_secret_reaches_no_file_and_is_asked_for_again(name, key):
    def renew(run):
        run.envs.set_attr(name, {key: "made-up-2"} if key else "made-up-2")

    setattr(simulator := Levels(2), name, {key: "made-up-1"} if key else "made-up-1")
    ppo.train(simulator, callback=renew, pause_at=16, out="run", **QUICK)
    # In two parts, since the folder has a copy of this file.
    assert not any(b"made-" + b"up" in file.read_bytes() for file in Path("run").iterdir())
    with pytest.raises(ppo.InputError, match=f"{name}.* not saved"):
        ppo.train(Levels(2), resume="run", quiet=True)


def test_a_class_that_is_gone_is_named(monkeypatch):
    ppo.train(Levels, callback=lambda run: run.envs.set_attr("task", TASK), out="run", **QUICK)
    monkeypatch.delitem(globals(), "Span")
    with pytest.raises(ppo.InputError, match=r"set_attr\('task'\) holds a .*Span"):
        ppo.train(Levels, resume="run", steps=64, quiet=True)


class Curriculum(ppo.Callback):
    def on_start(self, run):
        run.envs.set_attr("bonus", 10.0)

    def on_rollout(self, run, rollout):
        run.envs.set_attr("level", torch.full((2,), 3.0 + run.steps / 16))


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_a_simulator_is_scored_as_the_run_found_it_and_trained_as_it_was_set(is_made_anew):
    envs = ppo.parallelEnv(Levels(2))
    envs.set_attr("level", 2.0)
    scored = QUICK | {"eval_every": 16, "eval_episodes": 2, "steps": 64}
    ppo.train(envs, callback=Curriculum, pause_at=32, out="run", **scored)
    envs = ppo.parallelEnv(Levels(2)) if is_made_anew else envs
    run = ppo.train(envs, callback=Curriculum, resume="run", quiet=True)
    assert list(run.metrics["eval_return"]) == [4 * 2.0] * 4 and run.eval_return == 4 * 2.0
    # The means so far, of updates at the levels 2, 3, 4 and 5.
    assert list(run.metrics["episode_return"]) == [4 * (10 + x) for x in (2, 2.5, 3, 3.5)]
