"""Masks over pairs, and the heads whose later choices depend on earlier ones."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import box
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
SMALL = {"rollout_length": 8, "minibatch_size": 16, "epochs": 1, "steps": 32, "num_envs": 2}
SMALL |= {"hidden": [8], "seed": 0, "eval_episodes": 0, "quiet": True}


class Table(gym.Env):
    """Allows a few pairs, which no mask for each choice alone could tell from the others."""

    def __init__(self, place="method", shape=(3, 4), form=np.asarray):
        self.place, self.shape, self.form = place, shape, form
        self.action_space = spaces.MultiDiscrete(shape, start=[1, -1])
        self.observation_space = spaces.Dict(time=box(0, 9, (1,)))
        if place == "observation":
            self.observation_space["action_mask"] = spaces.MultiBinary(shape)
        if place == "method":
            self.action_masks = lambda: form(self.allowed)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        assert self.allowed[action[0] - 1, action[1] + 1]
        self.time += 1
        obs, info = self.look()
        return obs, float(action[0]), self.time == 3, False, info

    def look(self):
        self.allowed = np.roll(np.eye(*self.shape, dtype=bool), self.np_random.integers(4), axis=1)
        given = {"action_mask": self.form(self.allowed)}
        obs = {"time": [self.time]} | (given if self.place == "observation" else {})
        return obs, given if self.place == "info" else {}


class Tables:
    """Two agents with tables of different sizes, and one of them with the mask in its info."""

    metadata, possible_agents = {}, ["a", "b"]

    def __init__(self):
        self.own = {"a": Table("info"), "b": Table("observation", (2, 3))}

    def observation_space(self, agent):
        return self.own[agent].observation_space

    def action_space(self, agent):
        return self.own[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.own)
        return self.joined({agent: env.reset(seed=seed) for agent, env in self.own.items()})

    def step(self, actions):
        steps = {agent: self.own[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not step[2]]
        return self.joined(steps)

    def joined(self, results):
        return tuple(
            dict(zip(results, part, strict=True)) for part in zip(*results.values(), strict=True)
        )


class OnTensors:
    single_observation_space = box(0, 1, (1,))
    single_action_space = spaces.MultiDiscrete([3, 3])

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None):
        return torch.zeros(self.num_envs, 1), {
            "action_mask": torch.eye(3).repeat(self.num_envs, 1, 1)
        }

    def step(self, actions):
        assert actions[:, 0].equal(actions[:, 1])
        (obs, info), ended = self.reset(), torch.ones(self.num_envs, dtype=torch.bool)
        return obs, actions[:, 0].float(), ended, ~ended, info


SOURCES = {
    "method": lambda: Table,
    "info": lambda: partial(Table, "info"),
    "observation": lambda: partial(Table, "observation"),
    "flat": lambda: partial(Table, form=np.ravel),
    "lists": lambda: partial(Table, form=np.ndarray.tolist),
    "two by two": lambda: partial(Table, shape=(2, 2)),
    "vector, method": lambda: SyncVectorEnv([Table] * 2),
    "vector, info": lambda: SyncVectorEnv([partial(Table, "info")] * 2),
    "game": lambda: Tables,
    "simulator": lambda: OnTensors,
}


@pytest.mark.parametrize("name", SOURCES)
def test_the_stock_network_takes_only_allowed_pairs(name):
    own = {} if name.startswith(("vector", "simulator")) else {"workers": 0}
    run = ppo.train(SOURCES[name](), **SMALL | own)
    assert max(np.abs(run.metrics["kl"])) < 1e-6
    for deterministic in (True, False):
        assert ppo.evaluate(run.dir, SOURCES[name](), 3, deterministic=deterministic).lengths


def test_predict_and_random_play_follow_the_table():
    trained, env = ppo.load(ppo.train(Table, **SMALL, workers=0).dir), Table()
    untrained = ppo.ActorCritic(env.observation_space, env.action_space)
    for seed, policy in enumerate([trained, untrained] * 10):
        obs, _ = env.reset(seed=seed)
        env.step(policy.predict(obs, deterministic=False, mask=env.allowed))
    assert ppo.evaluate(ppo.train(Tables, **SMALL, workers=0).policy, Tables, 4, opponent="random")


def test_masks_for_each_choice_alone_stay_as_they_were():
    class Apart(Table):
        def look(self):
            self.allowed = np.outer([1, 0], [0, 1])
            return {"time": [0]}, {"action_mask": ([1, 0], [0, 1])}

    with ppo.parallelEnv(partial(Apart, "info", (2, 2)), 1, workers=0) as envs:
        policy = ppo.ActorCritic(envs.observation_space, envs.action_space)
        actions = ppo.collect_trajectories(envs, policy, 9, engine="torch").actions
    assert actions.tolist() == [[1, 0]] * 9


def heads():
    space, elements = spaces.MultiDiscrete([3, 4]), (torch.randn(1, 3, 5), torch.ones(1, 3))
    yield "ActionHead", ppo.nn.ActionHead(6, space), ()
    yield "PairHead", ppo.nn.PairHead(6, space), ()
    yield "ElementHead", ppo.nn.ElementHead(6, 5, space), elements


@pytest.mark.parametrize("index", range(3))
def test_a_head_samples_pairs_as_often_as_it_says(index):
    torch.manual_seed(0)
    name, head, elements = list(heads())[index]
    for weight in head.parameters():
        weight.data.normal_(0, 0.4)
    features, table = torch.randn(1, 6), torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0]])

    def call(rows, actions=None):
        given = [tuple(x.expand(rows, *x.shape[1:]) for x in elements)] if elements else []
        return head(features.expand(rows, -1), *given, actions, mask=table.expand(rows, -1, -1))

    pairs = torch.tensor(list(itertools.product(range(3), range(4))))
    p = call(12, pairs)["log_pi_a"].detach().exp().view(3, 4) * table.any(1, keepdim=True)
    assert p.sum().item() == pytest.approx(1, abs=1e-5) and ((p > 0) == table).all()
    sampled = call(20_000)
    counts = torch.bincount(sampled["a"][:, 0] * 4 + sampled["a"][:, 1], minlength=12)
    assert (counts.view(3, 4) / 20_000 - p).abs().max() < 0.015
    assert sampled["ent"].mean().item() == pytest.approx(-p.xlogy(p).sum().item(), abs=0.02)
    odds = p[:, 0] / p[:, 1]
    assert bool(odds[0].isclose(odds[2], rtol=1e-3)) == (name == "ActionHead")


def test_a_mask_holds_even_where_it_allows_no_element_that_is_there():
    head = ppo.nn.ElementHead(2, 2, spaces.Discrete(4))
    present = torch.tensor([[1, 1, 0], [1, 1, 0], [0, 0, 0]])
    mask = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 1], [1, 0, 0, 0]])
    out = head(torch.zeros(3, 2), (torch.zeros(3, 3, 2), present), mask=mask)
    assert out["a"].tolist() == [1, 3, 0] and not out["log_pi_a"].any()
