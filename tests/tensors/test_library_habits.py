"""Stand-ins with the habits of ManiSkill, mjlab, Isaac Lab and Playground, under the defaults."""

import random
import sys
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import box, same_weights
from devices import PretendGpu
from gymnasium.vector import VectorEnv
from sims import Robots, Walks

import ppo
from envs import from_mjlab

pytestmark = pytest.mark.usefixtures("no_curve")
QUICK = {"rollout_length": 8, "epochs": 1, "eval_episodes": 0, "quiet": True, "seed": 0}


def rollout_of(simulator, length=8):
    envs = ppo.parallelEnv(simulator, seed=0)
    policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
    policy.critic.bias.data[:] = 1
    return ppo.collect_trajectories(envs, policy, length)


class Reach(VectorEnv):
    """As a `ManiSkillVectorEnv`. The goal is three steps ahead, and nearer pays more."""

    single_observation_space, single_action_space = box(0, 3, (1,)), gym.spaces.Discrete(2)
    device, ignore_terminations = torch.device("cpu"), False

    def __init__(self, num_envs, cost=0.0, ending="success", last="final_observation"):
        self.num_envs, self.cost, self.ending, self.last = num_envs, cost, ending, last

    def reset(self, *, seed=None, options=None):
        self.place, self.age = torch.zeros(2, self.num_envs)
        return self.place[:, None], self.info()

    def step(self, actions):
        self.place, self.age = (self.place + torch.as_tensor(actions)).clamp(max=3), self.age + 1
        rewards, info = self.place / 3 - self.cost, self.info()
        terminated, truncated = info[self.ending] & (not self.ignore_terminations), self.age >= 12
        if (ended := terminated | truncated).any():
            last = {self.last: self.place[:, None], f"_{self.last}": ended, "final_info": info}
            self.place, self.age = self.place * ~ended, self.age * ~ended
            info = self.info() | last
        return self.place[:, None], rewards, terminated, truncated, info

    def info(self):
        never = torch.zeros(self.num_envs, dtype=torch.bool)
        return {"elapsed_steps": self.age, "success": never, self.ending: self.place == 3}


def test_maniskills_goal_is_sought_and_scores_rank_a_quick_success_first():
    settings = {"steps": 24_576, "rollout_length": 16, "epochs": 4, "lr": 5e-3, "gamma": 0.8}
    settings |= {"eval_every": 12_288, "eval_episodes": 2}
    run = ppo.train(simulator := Reach(64), **QUICK | settings)
    played = ppo.evaluate(run.policy, Reach(64), 64)
    assert played.infos["success"] == 1 and played.lengths == [3] * 64
    assert run.metrics[-1]["eval_return"] == pytest.approx(1 / 3 + 2 / 3 + 10)
    assert not simulator.ignore_terminations


@pytest.mark.parametrize(
    ("habits", "bootstraps"),
    [({}, True), ({"ending": "fail"}, False), ({"cost": 2}, False), ({"last": "final_obs"}, False)],
)
def test_only_a_success_that_would_go_on_paying_is_bootstrapped(habits, bootstraps):
    rollout = rollout_of(Reach(8, **habits))
    ended, (_, returns) = rollout.dones, ppo.compute_gae(rollout, 0.5, 1)
    assert ended.any() and ((returns != rollout.rewards)[ended] == bootstraps).all()
    assert torch.allclose(returns[ended], (rollout.rewards + 0.5 * rollout.final_values)[ended])


@pytest.mark.parametrize("is_finite", [False, True])
def test_nothing_follows_the_time_limit_of_a_finite_horizon(is_finite):
    simulator = Robots(4)
    simulator.cfg = SimpleNamespace(is_finite_horizon=is_finite)
    rollout = rollout_of(gym.wrappers.OrderEnforcing(simulator))
    returns = ppo.compute_gae(rollout)[1]
    assert torch.allclose(returns[3], rollout.rewards[3], atol=1e-6) == is_finite
    simulator.cfg.auto_reset = False
    with pytest.raises(ppo.InputError, match="must reset its finished copies"):
        rollout_of(simulator)


class BlowsUp(Walks):
    def step(self, actions):
        obs, rewards, terminated, truncated, info = super().step(actions)
        obs = obs.clone()
        info.get("final_obs", obs)[terminated] = torch.tensor([np.nan, np.inf, 0])
        return obs, rewards, terminated, truncated, info


@pytest.mark.parametrize("next_step", [False, True])
def test_a_terminated_copys_last_observation_may_be_nan(next_step):
    settings = QUICK | {"steps": 128, "eval_episodes": 8}
    run, plain = (ppo.train(kind(8, next_step=next_step), **settings) for kind in (BlowsUp, Walks))
    assert same_weights(run.policy, plain.policy) and run.eval_return == plain.eval_return
    rollout = rollout_of(BlowsUp(8, next_step=next_step))
    assert rollout.terminations.any() and rollout.next_states.isfinite().all()
    wanderer = ppo.ActorCritic(Walks.single_observation_space, Walks.single_action_space, seed=0)
    scores = [
        ppo.evaluate(wanderer, kind(8, next_step=next_step), 8, seed=0, deterministic=False)
        for kind in (BlowsUp, Walks)
    ]
    assert scores[0].returns == scores[1].returns


@pytest.fixture
def cuda_generator(monkeypatch):
    generator = torch.Generator()
    for name, function in {
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "get_rng_state": lambda gpu: generator.get_state(),
        "set_rng_state": lambda state, gpu: generator.set_state(state),
        "manual_seed_all": generator.manual_seed,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return generator


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Reseeding(Robots):
    """As mjlab, when it is made and when it is reset."""

    def __init__(self, num_envs, seed=None, is_held_out=False):
        super().__init__(num_envs)
        seed_everything(seed)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            seed_everything(seed)
        return super().reset(seed=seed)


class Drawing(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        random.random(), np.random.normal(), torch.rand(1)
        return super().step(action)


@pytest.mark.parametrize(
    ("env", "scored"),
    [
        (Reseeding, {}),
        (Reseeding, {"eval_env_kwargs": {"is_held_out": True}}),
        ("CartPole-v1", {"eval_env": gym.vector.SyncVectorEnv([Drawing])}),
    ],
)
def test_evaluations_leave_the_runs_generators_alone(env, scored, cuda_generator):
    def draws(**settings):
        def draw(run):
            on_gpu = torch.rand(1, generator=cuda_generator).item()
            drawn.append((random.random(), np.random.rand(), torch.rand(1).item(), on_gpu))

        drawn = []
        seed_everything(1)
        settings |= {"workers": 0} if isinstance(env, str) else {}
        ppo.train(env, num_envs=2, steps=48, callback=draw, **QUICK | settings)
        return drawn

    assert draws(eval_every=16, eval_episodes=2, **scored) == draws()


def test_a_users_own_evaluation_leaves_the_generators_alone(cuda_generator):
    def draws():
        on_gpu = torch.rand(1, generator=cuda_generator).item()
        return random.random(), np.random.rand(), torch.rand(1).item(), on_gpu

    envs = ppo.parallelEnv(Robots(2))
    policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
    seed_everything(1)
    expected = draws()
    seed_everything(1)
    ppo.evaluate(policy, Reseeding, 2, seed=0)
    assert draws() == expected


def test_mjlab_is_made_on_a_gpu_where_there_is_one(monkeypatch):
    mjlab = mock.MagicMock()
    mjlab.ManagerBasedRlEnv = lambda settings, device: Robots(settings.scene.num_envs, device)
    for name in "mjlab", "mjlab.envs", "mjlab.tasks", "mjlab.tasks.registry":
        monkeypatch.setitem(sys.modules, name, mjlab)
    settings = QUICK | {"num_envs": 2, "steps": 16, "compile": "off"}
    monkeypatch.setattr("ppo.runs.env_setup.fastest", {"auto": "cuda", "cpu": "cpu"}.get)
    with PretendGpu():
        chosen = ppo.train(from_mjlab.make, **settings)
        told = ppo.train(from_mjlab.make, device="cpu", **settings)
    assert chosen.config.device == chosen.envs.vector_env.device == "cuda"
    assert told.config.device == told.envs.vector_env.device == "cpu"
