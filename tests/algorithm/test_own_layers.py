"""A user's module is scored as it acted, and the notebook's loop is that of `train`."""

import numpy as np
import pytest
import torch
from conftest import SMALL
from owncode import Plain
from torch import nn

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
STATES = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)


def with_layer(make):
    def policy(observation_space, action_space):
        module = Plain(observation_space, action_space)
        module.body.append(make())
        nn.init.normal_(module.actor.weight)
        return module

    return policy


class Halving(nn.Module):
    def forward(self, x):
        x /= 2
        return x


class AlwaysDropping(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5)


def train(**settings):
    return ppo.train("CartPole-v1", **{"steps": 192, "compile": "off"} | SMALL | settings)


@pytest.mark.parametrize("layer", [nn.Dropout, nn.RReLU, lambda: nn.BatchNorm1d(16)])
def test_the_ratio_is_one_and_predict_is_steady_whatever_the_mode(layer):
    one_step = {"epochs": 1, "minibatch_size": 64, "max_episode_steps": 11}
    run = train(policy=with_layer(layer), callback=lambda run: run.policy.train(), **one_step)
    assert max(run.metrics["kl"]) < 1e-9 and not any(run.metrics["clip_fraction"])
    assert np.array_equal(run.policy.predict(STATES), run.policy.predict(STATES))


def test_batch_norm_learns_its_statistics():
    layer = train(policy=with_layer(lambda: nn.BatchNorm1d(16))).policy.body[-1]
    assert layer.num_batches_tracked == 6 and layer.running_var.max() < 0.9


def test_scores_that_no_mode_steadies_are_refused():
    with pytest.raises(ppo.InputError, match="F.dropout"):
        train(policy=with_layer(AlwaysDropping))


def test_an_act_that_edits_its_states_learns_as_one_that_does_not():
    class Editing(Plain):
        def act(self, states, actions=None):
            return super().act(Halving()(states), actions)

    class Copying(Plain):
        def act(self, states, actions=None):
            return super().act(states / 2, actions)

    editing, copying = (train(policy=kind).policy for kind in (Editing, Copying))
    assert torch.equal(editing.actor.weight, copying.actor.weight)
    editing.predict(given := STATES.copy())
    assert np.array_equal(given, STATES)


@pytest.mark.parametrize("flag", [np.bool_, torch.tensor, lambda x: np.array([x])])
def test_any_false_stops_the_run(flag):
    assert train(callback=lambda run: flag(run.steps < 128)).steps == 128


@pytest.mark.parametrize("rates", [lambda lr: (lr, lr / 10), lambda lr: (1e-3, 1e-4)])
def test_parameter_groups_follow_a_warm_up_from_zero(rates):
    class Grouped(ppo.PPO):
        def make_optimizer(self, parameters):
            parts = zip((parameters[:2], parameters[2:]), rates(self.lr), strict=True)
            self.adam = torch.optim.Adam([{"params": part, "lr": lr} for part, lr in parts])
            return self.adam

    seen = []

    def note(run):
        seen.append([float(group["lr"]) for group in run.learner.adam.param_groups])

    train(learner=Grouped, lr=lambda progress: 1e-3 * progress, callback=note)
    assert np.array(seen) == pytest.approx(np.outer([0, 1 / 3, 2 / 3], [1e-3, 1e-4]), rel=0.02)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_pieces_have_the_defaults_and_the_schedule_of_train(env):
    run = ppo.train(env, steps=192, num_envs=2, rollout_length=32, seed=0, workers=0, quiet=True)
    with ppo.parallelEnv(env, 2, seed=0, workers=0) as envs:
        policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
        learner, rates = ppo.PPO(policy, steps=192), []
        for _ in range(3):
            rollout = ppo.collect_trajectories(envs, policy, 32)
            rates.append(learner.update(rollout)["lr"])
    assert rates == pytest.approx(run.metrics["lr"])
    assert np.array_equal(ppo.compute_gae(rollout)[1], learner.advantages(rollout)[1])
    for name in ("gamma", "gae_lambda", "minibatch_size", "min_std", "recompute_advantages"):
        assert (
            getattr(learner, name) == getattr(ppo.PPO(ppo.load(run.dir)), name) == run.config[name]
        )
    policy.load_state_dict(run.policy.state_dict())
    states = STATES[:, : envs.observation_space.shape[0]]
    assert np.array_equal(policy.predict(states), run.policy.predict(states))


class WithOwnLoss(Plain):
    def value_loss(self, values, returns):
        return (values - returns).square().mean()


@pytest.mark.parametrize("kind", [Plain, WithOwnLoss])
def test_a_bare_critic_gets_the_mean_in_one_step_and_leaves_the_gradient_to_the_policy(kind):
    torch.manual_seed(0)
    with ppo.parallelEnv("Pendulum-v1", 2, seed=0, workers=0) as envs:
        policy = kind(envs.observation_space, envs.action_space)
        rollout = ppo.collect_trajectories(envs, policy, 64)
    learner = ppo.PPO(policy, lr=1e-9, epochs=1, gamma=0.99)
    metrics, returns = learner.update(rollout), ppo.compute_gae(rollout)[1]
    values = policy.act(rollout.states)["v"].detach().numpy()
    if kind is Plain:
        assert values.mean() == pytest.approx(returns.mean(), rel=1e-4)
        assert metrics["grad_norm"] < 2
    else:  # a loss of its own is left as it is
        assert values.mean() == pytest.approx(rollout.values.mean(), abs=1e-4)
        assert metrics["grad_norm"] > 50
