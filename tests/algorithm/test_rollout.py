"""collect_trajectories, compute_gae and random_sample."""

import itertools
import os
import signal
import threading
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from scipy import stats

from ppo import (
    ActorCritic,
    InputError,
    collect_trajectories,
    compute_gae,
    parallelEnv,
    random_sample,
)
from ppo.spaces.actions import ActionLayout


class Known:
    """Always acts 1, and values a state at ten times its first number."""

    def act(self, states, actions=None):
        zeros = torch.zeros(len(states), 1)
        return {"a": zeros.long() + 1, "log_pi_a": zeros - 1, "ent": zeros, "v": 10 * states[:, :1]}


def policy_for(envs, **keywords):
    policy = ActorCritic(envs.observation_space, envs.action_space, seed=0, **keywords)
    torch.nn.init.normal_(policy.critic.weight, generator=torch.Generator().manual_seed(0))
    return policy


@pytest.mark.parametrize(("ending", "final"), [("terminated", 0), ("truncated", 30), ("both", 0)])
def test_a_rollout_holds_the_known_values(ending, final):
    with parallelEnv(toys.Counter, 2, workers=0, env_kwargs={"ending": ending}) as envs:
        rollout = collect_trajectories(envs, Known(), rollout_length=4)
        following = collect_trajectories(envs, Known(), 2)
        afresh = (
            collect_trajectories(envs, Known(), 2),
            collect_trajectories(envs, Known(), 1, reset=True),
        )
    log_probs, states, actions, rewards, values, dones, vals_last = rollout
    assert log_probs.tolist() == [-1] * 8
    assert states[:, 0].tolist() == [0, 0, 1, 1, 2, 2, 0, 0]
    assert actions.dtype == torch.long and actions.tolist() == [1] * 8
    assert rewards.dtype == values.dtype == np.float32 and dones.dtype == bool
    assert rewards[:, 0].tolist() == [1, 2, 3, 1] and values[:, 1].tolist() == [0, 10, 20, 0]
    assert dones[:, 0].tolist() == [False, False, True, False] and vals_last.tolist() == [10, 10]
    assert rollout.final_values[:, 0].tolist() == [0, 0, final, 0]
    assert rollout.episode_returns == following.episode_returns == [6, 6]
    assert following.episode_lengths == [3, 3] and following.episode_infos == [{"t": 3}] * 2
    assert following.states[0, 0] == 1 and afresh[1].states[0, 0] == 0


def test_the_env_gets_the_bounded_action_and_the_rollout_keeps_the_sample():
    with parallelEnv("Pendulum-v1", 2, 0, workers=1) as envs:
        rollout = collect_trajectories(envs, policy_for(envs), 50)
    actions = rollout.actions.reshape(50, 2, 1).numpy()
    assert np.abs(actions).max() > 2
    env = gym.make("Pendulum-v1")
    env.reset(seed=1)
    rewards = [env.step(action.clip(-2, 2))[1] for action in actions[:, 1]]
    assert np.array_equal(rollout.rewards[:, 1], np.float32(rewards))


@pytest.mark.parametrize(
    "env", ["CartPole-v1", pytest.param(toys.UsesGlobals, marks=pytest.mark.slow)]
)
def test_the_number_of_workers_never_changes_a_rollout(env):
    before, results = np.random.get_state()[1].copy(), []
    for workers in (0, 1, 3):
        with parallelEnv(env, 5, 0, workers=workers, max_episode_steps=12) as envs:
            policy = policy_for(envs)
            rollout = [collect_trajectories(envs, policy, 50) for _ in range(2)][1]
        results.append([*rollout, rollout.final_values, rollout.episode_returns])
    for ours, theirs in itertools.chain(*(zip(results[0], r, strict=True) for r in results[1:])):
        assert np.array_equal(ours, theirs)
    assert np.array_equal(before, np.random.get_state()[1])


@pytest.mark.parametrize("workers", [0, 2])
def test_an_interrupt_leaves_the_environments_usable(workers):
    with parallelEnv(toys.Slow, 2, 0, workers=workers, env_kwargs={"seconds": 0}) as envs:
        policy = policy_for(envs)
        collect_trajectories(envs, policy, 2)
        envs.set_attr("seconds", 0.01)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            collect_trajectories(envs, policy, 100_000)
        assert collect_trajectories(envs, policy, 5).episode_lengths == [5, 5]


def test_wrong_policies_and_sizes_are_refused():
    class Unsummed(Known):
        def act(self, states, actions=None):
            return super().act(states) | {"log_pi_a": torch.zeros(len(states), 3)}

    with parallelEnv(toys.MaskedRecall, 2, workers=0) as envs:
        with pytest.raises(InputError, match="must take `mask`"):
            collect_trajectories(envs, Known())
        other = ActorCritic(toys.Counter.observation_space, envs.action_space)
        with pytest.raises(InputError, match="policy's observation space"):
            collect_trajectories(envs, other)
    with parallelEnv(toys.Counter, 2, workers=0) as envs:
        with pytest.raises(InputError, match=r"log_pi_a of shape \(2, 3\)"):
            collect_trajectories(envs, Unsummed())
        with pytest.raises(InputError, match=r"needs [\d,.]+ GB"):
            collect_trajectories(envs, Known(), 10**12)


def plain_gae(r, gamma, lam):
    """Each advantage as its defining sum."""
    steps, envs = r.rewards.shape
    advantages = np.zeros((steps, envs))
    for start, i in itertools.product(range(steps), range(envs)):
        for t in range(start, steps):
            if not r.valid[t, i]:
                break
            following = r.values[t + 1, i] if t + 1 < steps else r.vals_last[i]
            if r.dones[t, i]:
                following = 0 if r.terminations[t, i] else r.final_values[t, i]
            delta = r.rewards[t, i] + gamma * following - r.values[t, i]
            advantages[start, i] += (gamma * lam) ** (t - start) * delta
            if r.dones[t, i]:
                break
    return advantages


@pytest.mark.parametrize("seed", range(20))
def test_gae_equals_its_definition(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 40), 3
    terminated, truncated, invalid = rng.random((3, *shape)) < 0.06
    rewards, values, final_values = rng.normal(size=(3, *shape))
    rollout = SimpleNamespace(
        rewards=rewards, values=values, final_values=final_values, vals_last=rng.normal(size=3),
        terminations=terminated, dones=terminated | truncated, valid=~invalid,
    )  # fmt: skip
    gamma, lam = rng.choice([0, 0.5, 0.99, 1], 2)
    advantages, returns = compute_gae(rollout, gamma, lam)
    assert np.allclose(advantages, plain_gae(rollout, gamma, lam), atol=1e-5)
    assert np.allclose(returns, advantages + values, atol=1e-5)


@pytest.mark.parametrize("inds", [10, np.int64(10), np.arange(10), torch.arange(10), range(10)])
def test_minibatches_cover_every_row_once_with_the_remainder_last(inds):
    batches = list(random_sample(inds, 4, np.random.default_rng(0)))
    assert [len(batch) for batch in batches] == [4, 4, 2] and batches[0].dtype == torch.long
    order = torch.cat(batches).tolist()
    assert sorted(order) == list(range(10)) != order
    assert order == torch.cat(list(random_sample(inds, 4, 0))).tolist()


def test_minibatches_of_chosen_rows_and_of_sequences():
    chosen = np.array([7, 3, 9])
    assert sorted(next(random_sample(chosen, 99)).tolist()) == [3, 7, 9]
    assert chosen.tolist() == [7, 3, 9] and not list(random_sample(0, 4))
    with parallelEnv(toys.Counter, 2, workers=0) as envs:
        sequences = collect_trajectories(envs, Known(), 4).sequences()
    assert [s.tolist() for s in sequences] == [[0, 2, 4], [6], [1, 3, 5], [7]]
    for seed in range(10):
        texts = ["".join(map(str, b.tolist())) for b in random_sample(sequences, 2, seed)]
        assert sorted("".join(texts)) == list("01234567") and len(texts) > 1
        assert any("024" in text for text in texts) and any("135" in text for text in texts)
    for wrong in (-1, 2.5, [[[1]]]):
        with pytest.raises(InputError):
            random_sample(wrong, 2)


@pytest.mark.parametrize("correlation", [0, 0.3, 0.9])
def test_lasting_noise_has_its_correlation_and_the_usual_distribution(correlation):
    layout = ActionLayout(spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,))]))
    noise = layout.draw_noise(np.random.default_rng(0), (10, 5000), correlation)
    for column, distribution in enumerate(["uniform", "norm"]):
        before, after = noise[-2:, :, column]
        assert np.corrcoef(before, after)[0, 1] == pytest.approx(correlation, abs=0.04)
        assert stats.kstest(after, distribution).pvalue > 0.01
