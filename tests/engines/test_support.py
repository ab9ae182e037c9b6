"""The compiled engine runs only a network that it knows, and follows later changes to it."""

import copy

import numpy as np
import pytest
import torch
import toys
from conftest import SMALL
from torch import nn

import ppo
from ppo import PPO, ActorCritic, InputError, collect_trajectories, parallelEnv
from ppo.nn.distributions import ActionDistribution
from ppo.nn.normalizers import RunningStatistics
from ppo.nn.trunk import Trunk

SPACES = toys.Slide.observation_space, toys.Slide.action_space


@pytest.fixture
def envs():
    with parallelEnv(toys.Slide, 4, 0, workers=0) as envs:
        yield envs


def recast(module, base):
    module.__class__ = type("Mine", (base,), {})


def norms(**options):
    return nn.ModuleList(nn.LayerNorm(64, **options) for _ in range(2))


CHANGES = {
    "policy.trunks.0 is a Mine": lambda p: recast(p.trunks[0], Trunk),
    "policy.head is a Mine": lambda p: recast(p.head, ActionDistribution),
    "policy.inputs.vector is a Mine": lambda p: recast(p.inputs.vector, RunningStatistics),
    "policy.critic is a Sequential": lambda p: setattr(p, "critic", nn.Sequential(p.critic)),
    "layers.2 is a ReLU": lambda p: p.trunks[0].layers.append(nn.ReLU()),
    "lstm is a LSTM": lambda p: setattr(p.trunks[0], "lstm", nn.LSTM(64, 64)),
    "trunks.0.forward is overridden": lambda p: setattr(p.trunks[0], "forward", print),
    "head._score is overridden": lambda p: setattr(p.head, "_score", print),
    "policy.actor has hooks": lambda p: p.actor.register_full_backward_hook(print),
    "frozen or hooked": lambda p: p.actor.weight.register_hook(print),
    "other weights": lambda p: setattr(p, "actor", nn.Linear(64, 1, bias=False)),
    "weights than usual": lambda p: setattr(p.critic, "weight", p.actor.weight),
    "actor.in_features was changed": lambda p: setattr(p, "actor", nn.Linear(32, 1)),
    "activation was changed": lambda p: setattr(p.trunks[0], "activation", "elu"),
    "norms.0.eps was changed": lambda p: setattr(p.trunks[0], "norms", norms(eps=0.1)),
    "its layers have": lambda p: setattr(p.trunks[0], "norms", norms(bias=False)),
    "head._add_scores is overridden": lambda p: setattr(p.head, "_add_scores", print),
    "layers.1 is gone": lambda p: p.trunks[0].layers.pop(1),
    "float32": lambda p: p.double(),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_network_gets_the_torch_engine(reason):
    policy = ActorCritic(*SPACES)
    CHANGES[reason](policy)
    assert PPO(policy).engine == "torch"
    with pytest.raises(InputError, match=reason):
        PPO(policy, engine="compiled")


@pytest.mark.parametrize("name", ["beta", "squashed"])
def test_a_bounded_distribution_gets_the_torch_engine(name):
    with pytest.raises(InputError, match=f"its distribution is {name}"):
        PPO(ActorCritic(*SPACES, distribution=name), engine="compiled")


def test_a_patched_class_gets_the_torch_engine(monkeypatch):
    assert PPO(ActorCritic(*SPACES)).engine == "compiled"
    monkeypatch.setattr(Trunk, "forward", lambda *_: None)
    assert PPO(ActorCritic(*SPACES)).engine == "torch"


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize("part", ["trunks", "critic"])
def test_layers_frozen_later_stand_still_until_they_are_thawed(envs, engine, part):
    policy = ActorCritic(*SPACES, seed=0)
    learner = PPO(policy, engine=engine, epochs=1, seed=0)

    def moved():
        before = copy.deepcopy(dict(policy.named_parameters()))
        learner.update(collect_trajectories(envs, policy, 16))
        return {k.split(".")[0] for k, p in policy.named_parameters() if not p.equal(before[k])}

    assert moved() == {"trunks", "actor", "critic", "head"}
    getattr(policy, part).requires_grad_(False)
    assert moved() == {"trunks", "actor", "critic", "head"} - {part}
    assert learner.state_dict()["adam"]["actor.bias"][0] == 2  # Adam went along
    policy.requires_grad_(True)
    assert part in moved()


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_a_layer_replaced_later_is_the_one_that_learns(envs, engine):
    policy = ActorCritic(*SPACES, seed=0)
    learner = PPO(policy, engine=engine)
    policy.actor = nn.Linear(64, 1)
    before = policy.actor.weight.clone()
    learner.update(collect_trajectories(envs, policy, 16))
    assert not policy.actor.weight.equal(before)


def test_a_run_says_why_it_is_not_compiled(capsys, no_curve):
    def freeze(run):
        run.policy.trunks.requires_grad_(False)

    ppo.train(toys.Match, recurrent=True, steps=64, **SMALL | {"quiet": False})
    assert "can't run this policy: it has memory" in capsys.readouterr().out
    assert ppo.train(toys.Match, steps=128, callback=freeze, **SMALL).engine == "torch"
    assert "torch engine, since some of its weights are frozen" in capsys.readouterr().err


class OwnCritic(ActorCritic):
    def __init__(self, *spaces, **options):
        super().__init__(*spaces, **options)
        self.level = nn.Parameter(torch.zeros(1))

    def forward(self, states, *rest):
        outputs, _, memory = super().forward(states, *rest)
        return outputs, self.level.expand(len(outputs)), memory


def test_a_critic_of_ones_own_is_fitted_to_the_returns_themselves(envs):
    policy = OwnCritic(*SPACES, seed=0)
    rollout = collect_trajectories(envs, policy, 32)
    PPO(policy, gamma=0, lr=0.02, epochs=200).update(rollout)
    assert policy.level.item() == pytest.approx(np.mean(rollout.rewards), abs=0.02)


def test_a_saved_subclass_does_not_load_as_the_base_class_without_a_word(capsys):
    ppo.save(type("Mine", (ActorCritic,), {})(*SPACES), "policy.safetensors")
    assert type(ppo.load("policy.safetensors")) is ActorCritic
    assert "Mine" in capsys.readouterr().err
