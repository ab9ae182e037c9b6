"""Advantages computed again in each epoch, and the least noise."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import toys

from ppo import PPO, ActorCritic, collect_trajectories, compute_gae, parallelEnv


def collected(env, length=20, **shape):
    with parallelEnv(env, 4, 0, workers=0) as envs:
        policy = ActorCritic(envs.observation_space, envs.action_space, seed=0, **shape)
        PPO(policy, lr=0.01, seed=0).update(collect_trajectories(envs, policy, length))
        return policy, collect_trajectories(envs, policy, length)


def plain_gae(rewards, values, dones, gamma, lam):
    """For episodes that all terminate within the rollout."""
    gains = np.zeros_like(values)
    for t in reversed(range(len(values))):
        later = 0 if t == len(values) - 1 else gamma * (values[t + 1] + lam * gains[t + 1])
        gains[t] = rewards[t] + later * ~dones[t] - values[t]
    return gains


@pytest.mark.parametrize("recurrent", [False, True])
def test_each_epoch_has_the_advantages_of_the_critic_as_it_is_then(recurrent):
    policy, rollout = collected(toys.Counter, 12, recurrent=recurrent)
    seen = []

    class Watching(PPO):
        def loss(self, batch, out):
            if torch.is_grad_enabled():
                now = policy.act(rollout.states, memory=rollout.memory)["v"].detach().numpy()
                values = now.reshape(12, 4)
                seen.append((values, batch.rows, batch.advantages, batch.returns))
            return super().loss(batch, out)

    # With no offset, the values that were seen are the ones that the advantages came from.
    policy.critic.bias.requires_grad_(False)
    options = {"gamma": 0.9, "gae_lambda": 0.5, "lr": 0.01, "epochs": 3}
    Watching(policy, recompute_advantages=True, **options).update(rollout)
    assert len(seen) == 3 and not np.allclose(seen[0][0], seen[2][0], atol=0.01)
    for values, rows, advantages, returns in seen:
        gains = plain_gae(rollout.rewards, values, rollout.dones, 0.9, 0.5).ravel()
        assert np.allclose(advantages, ((gains - gains.mean()) / gains.std())[rows], atol=1e-3)
        assert np.allclose(returns, (gains + values.ravel())[rows], atol=1e-4)


@pytest.mark.parametrize("shape", [{}, {"critic_hidden": [16], "layer_norm": True}])
def test_both_engines_recompute_alike(shape):
    first, rollout = collected(toys.Slide, **shape)
    policies = [copy.deepcopy(first) for _ in range(3)]
    ways = [("compiled", True), ("torch", True), ("compiled", False)]
    for policy, (engine, again) in zip(policies, ways, strict=True):
        options = {"engine": engine, "recompute_advantages": again, "minibatch_size": 32}
        PPO(policy, seed=0, lr=3e-3, **options).update(rollout)
    ours, reference, without = (p.act(rollout.states, rollout.actions) for p in policies)
    for name in ("v", "log_pi_a"):
        assert torch.allclose(ours[name], reference[name], atol=1e-3)
        assert not torch.allclose(ours[name], without[name], atol=1e-2)


def test_values_reach_further_past_time_limits_as_in_value_iteration():
    """With a reward of 1 for ever, k sweeps of one step each give (1 - gamma^k) / (1 - gamma)."""
    with parallelEnv(partial(toys.Counter, 1, "truncated"), 4, 0, workers=0) as envs:
        policy = ActorCritic(envs.observation_space, envs.action_space, seed=0)
        rollout = collect_trajectories(envs, policy, 8)
    policy.update_normalizers = lambda *_: None
    PPO(policy, gamma=0.5, epochs=4, lr=1e-9, recompute_advantages=True).update(rollout)
    assert policy.act(rollout.states)["v"].detach() == pytest.approx(1.875, abs=1e-4)


def test_what_a_callback_made_of_the_values_stays():
    policy, rollout = collected(toys.Slide)
    changed, seen = replace(rollout, values=rollout.values + np.arange(4, dtype="f")), []

    class Watching(PPO):
        def advantages(self, rollout):
            seen.append(rollout.values)
            return compute_gae(rollout)

    Watching(policy, lr=0, epochs=2, recompute_advantages=True).update(changed)
    assert len(seen) == 2 and np.allclose(seen[1], changed.values)


def test_the_noise_stays_above_its_least(capsys):
    policy, rollout = collected(toys.Slide, initial_std=0.1)
    PPO(policy, min_std=0.01).update(rollout)
    assert 0.05 < policy.head.log_std.exp() < 0.2
    PPO(policy, min_std=0.3).update(rollout)
    assert policy.head.log_std.exp().item() == pytest.approx(0.3)
    policy, rollout = collected(toys.Counter)
    PPO(policy, min_std=0.3).update(rollout)
    assert "min_std has no effect" in capsys.readouterr().err
