"""Learned models, checked on dynamics whose answers are known."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import OBSERVATION_SPACES, ROOT, box
from gymnasium import spaces
from toys import Counter, Slide

import ppo
from ppo import InputError
from ppo.world import (
    Ensemble,
    MBAgent,
    ModelEnv,
    MPCPolicy,
    ReplayBuffer,
    calculate_sum_of_rewards,
    rollout_model,
    train_predict_model,
)
from ppo.world.ensemble import GAMMA, LAMBDA, lambda_targets, successors

SPACES = Slide.observation_space, Slide.action_space


def slide_data(rows=1000, reach=1.2, most=1.0, seed=0):
    rng, pool = np.random.default_rng(seed), ReplayBuffer()
    obs, actions = rng.uniform(-reach, reach, (rows, 1)), rng.uniform(-most, most, (rows, 1))
    after, rewards, ends = Slide.dynamics(obs, actions)
    pool.push_batch(obs, actions, rewards, after, ends)
    return pool


def fitted(pool, steps=500):
    model = Ensemble(*SPACES, hidden=(24, 24), seed=0)
    train_predict_model(pool, model, max_steps=steps, lr=0.01, seed=0)
    return model


@pytest.fixture(scope="module")
def pool():
    return slide_data()


@pytest.fixture(scope="module")
def model(pool):
    return fitted(pool)


@pytest.mark.parametrize("capacity", [1, 7, 100])
def test_the_buffer_holds_the_latest_rows_whole(capacity):
    buffer, rng, pushed = ReplayBuffer(capacity, seed=0), np.random.default_rng(capacity), 0
    for size in rng.integers(1, 12, 12):
        k = np.arange(pushed, pushed := pushed + size)
        buffer.push_batch(np.c_[k, -k], k, k / 2, np.c_[k + 1, k], k % 2)
        assert sorted(buffer.all().actions) == list(range(pushed))[-capacity:]
    obs, actions, rewards, after, ends = buffer.sample(50)
    assert (obs == np.c_[actions, -actions]).all() and (after[:, 0] == actions + 1).all()
    assert (rewards == actions / 2).all() and (ends == actions % 2).all()


def test_the_buffer_refuses_a_bad_batch_whole_and_rounds_no_action():
    buffer = ReplayBuffer()
    with pytest.raises(InputError, match="empty"):
        buffer.sample(1)
    buffer.push([0, 0], [1], 0, [0, 0], False)
    buffer.push([0, 0], [0.5], 0, [0, 0], False)
    with pytest.raises(InputError, match="rewards of shape"):
        buffer.push([0, 0], [1], [0, 0], 0, False)
    with pytest.raises(InputError, match="next_obs must hold finite"):
        buffer.push([0, 0], [1], 0, [0, np.nan], False)
    assert buffer.all().actions.tolist() == [[1], [0.5]]


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_a_rollout_gives_the_true_last_observation_and_no_end_for_a_time_limit(ending):
    buffer = ReplayBuffer()
    with ppo.parallelEnv(lambda: Counter(3, ending), n=1, seed=0, workers=0) as envs:
        policy = ppo.ActorCritic(envs.observation_space, envs.action_space)
        buffer.push_rollout(ppo.collect_trajectories(envs, policy, 4))
    data = buffer.all()
    assert data.obs[:, 0].tolist() == [0, 1, 2, 0] and data.next_obs[:, 0].tolist() == [1, 2, 3, 1]
    assert data.terminals.tolist() == [False, False, ending == "terminated", False]
    assert (data.next_obs[:, 1] == data.actions).all()


def test_the_batched_product_equals_each_network_alone(model):
    features = torch.randn(model.members, 6, 2, generator=torch.Generator().manual_seed(0))
    for k in range(model.members):
        x = features[k]
        for layer, (weight, bias) in enumerate(zip(model.weights, model.biases, strict=True)):
            x = (x * x.sigmoid() if layer else x) @ weight[k] + bias[k]
        assert torch.allclose(model(features)[k], x, atol=1e-5)


def test_the_ensemble_predicts_state_reward_and_end_on_fresh_data(model):
    obs, actions, rewards, after, ends = slide_data(seed=1).all()
    prediction = model.predict(obs, actions)
    assert prediction.next_obs.shape == (3, 1000, 1)
    assert np.abs(prediction.next_obs - after).mean() < 0.01
    assert np.abs(prediction.rewards - rewards).mean() < 0.03
    assert ends.mean() > 0.05 and ((prediction.terminals > 0.5) == ends).mean() > 0.98


def test_a_fit_stops_early_on_noise_and_learns_its_size():
    rng, pool = np.random.default_rng(0), ReplayBuffer()
    obs = rng.uniform(-1, 1, (2000, 1))
    pool.push_batch(obs, obs[::-1], rng.normal(5, 2, 2000), obs, np.zeros(2000))
    model = Ensemble(*SPACES, hidden=(8,), seed=0)
    assert train_predict_model(pool, model, lr=0.02, max_steps=5000, seed=0)["model_steps"] < 2000
    envs = ModelEnv(model, pool, 2000, seed=0)
    before, _ = envs.reset()
    after, rewards, *_ = envs.step(np.zeros((2000, 1)))
    assert rewards.mean() == pytest.approx(5, abs=0.3) and rewards.std() == pytest.approx(
        2, rel=0.2
    )
    assert (after == before).mean() > 0.95  # what never changed still doesn't, unless it ends


def test_a_ruined_member_is_no_elite(pool):
    model = Ensemble(*SPACES, hidden=(8,), seed=0)
    model.biases[-1].data[[0, 2]] = 100
    train_predict_model(pool, model, max_steps=5, seed=0)
    assert sorted(model.elites.tolist()) == [1, 3, 4]


def test_a_model_and_a_planner_come_back_from_their_files(model):
    model.save("model.safetensors")
    ppo.save(MPCPolicy(model, horizon=3, planner="random"), "planner.safetensors")
    planner, given = ppo.load("planner.safetensors"), ([[0.3]], [[-0.5]])
    assert (planner.horizon, planner.planner) == (3, "random")
    for copy in (Ensemble.load("model.safetensors"), planner.model):
        assert all(map(np.array_equal, copy.predict(*given), model.predict(*given)))


def test_the_stored_planner_of_format_1_still_plans():
    planner = ppo.load(ROOT / "tests/fixtures/planner-v1.safetensors")
    assert planner.model.predict([[0.5]], [[-1]]).next_obs == pytest.approx(0.3, abs=0.05)
    assert planner.predict([0.8])[0] < -0.8


@pytest.mark.parametrize("space", [*OBSERVATION_SPACES.values(), box(0, 255, (8, 8, 3), np.uint8)])
def test_any_observation_comes_back_from_a_slightly_wrong_state(space):
    world, rng = Ensemble(space, spaces.Discrete(3), masked=True).spaces, np.random.default_rng(0)
    space.seed(0)
    samples = [world.seen.convert(space.sample()) for _ in range(6)]
    leaves, masks = list(map(np.stack, zip(*samples, strict=True))), np.eye(3)[[0, 1, 2] * 2]
    states = world.states_of(leaves, masks)
    states += rng.uniform(-0.01, 0.01, states.shape)
    for found, leaf in zip(world.seen.split(world.observe(states)), leaves, strict=True):
        assert found.dtype == leaf.dtype and np.allclose(found, leaf, atol=0.011)
    assert (world.masks_in(states) == masks).all()
    assert world.allowed(np.zeros((6, 1)), states).ravel().tolist() == [0, 1, 2] * 2


def test_the_model_is_a_vector_environment_for_collect_trajectories(model, pool):
    policy = ppo.ActorCritic(*SPACES, seed=0)
    rollout = ppo.collect_trajectories(ModelEnv(model, pool, 32, horizon=4, seed=0), policy, 6)
    obs, actions = rollout.states.numpy(), rollout.actions.numpy().clip(-1, 1)
    assert np.isin(obs[:32], pool.all().obs).all()
    assert np.abs(rollout.rewards.ravel() - Slide.dynamics(obs, actions)[1]).mean() < 0.06
    assert max(rollout.episode_lengths) == 4 and rollout.terminations.any()
    assert (rollout.truncations[3] == ~rollout.terminations[:4].any(axis=0)).all()


def test_branches_start_from_real_states_and_are_dropped_when_they_end(model, pool):
    imagined = ReplayBuffer()
    added = rollout_model(model, np.ones_like, imagined, pool, 4, batch_size=100, seed=0)
    data, start, size = imagined.all(), 0, 100
    assert np.isin(data.obs[:100], pool.all().obs).all()
    for _ in range(3):
        going = data.next_obs[start : start + size][~data.terminals[start : start + size]]
        start, size = start + size, len(going)
        assert np.array_equal(data.obs[start : start + size], going)
    assert added == len(imagined) == start + size and 0 < size < 90


def test_the_penalty_grows_away_from_the_data_and_changes_what_is_learned():
    # Only gentle actions are on record, and pushing harder would pay more.
    pool = slide_data(reach=0.5, most=0.2)
    model, obs = fitted(pool, 200), np.zeros((3, 1))
    doubts = model.uncertainty(obs, [[0], [0.6], [1]])
    assert doubts[0] < doubts[1] < doubts[2] and doubts[2] > 5 * doubts[0]

    def learned_push(penalty):
        options = {"horizon": 1, "penalty": penalty, "reward": lambda obs, a: a[:, 0], "seed": 0}
        envs, policy = ModelEnv(model, pool, 256, **options), ppo.ActorCritic(*SPACES, seed=0)
        learner = ppo.PPO(policy, lr=3e-3, seed=0)
        for _ in range(15):
            learner.update(ppo.collect_trajectories(envs, policy, 1))
        return policy.predict([0.0])[0]

    assert learned_push(0) > 0.9 and learned_push(1 / doubts[1]) < 0.6


def test_sums_of_rewards_equal_a_plain_loop(model):
    sequences = np.random.default_rng(0).uniform(-0.3, 1, (20, 6, 1))
    exact, learned = np.zeros(20), np.zeros(20)
    for k, sequence in enumerate(sequences):
        obs = np.array([[0.6]])
        for action in sequence:
            obs, reward, end = Slide.dynamics(obs, action[None])
            exact[k] += reward[0]
            if end[0]:
                break
        for elite in range(3):
            obs, alive = [[0.6]], 1.0
            for action in sequence:
                obs, reward, end = (part[elite] for part in model.predict(obs, action[None]))
                learned[k], alive = learned[k] + alive * reward[0] / 3, alive * (1 - end[0])
    assert calculate_sum_of_rewards([0.6], sequences, Slide.dynamics) == pytest.approx(exact)
    assert calculate_sum_of_rewards([0.6], sequences, model) == pytest.approx(learned, abs=1e-3)
    assert np.median(np.abs(learned - exact)) < 0.3


def test_nothing_counts_after_a_termination():
    def ends_at_once(obs, actions):
        return obs + 1, np.where(obs[:, 0], np.nan, 3), np.ones(len(obs))

    assert calculate_sum_of_rewards([0], np.zeros((2, 4, 1)), ends_at_once).tolist() == [3, 3]


def test_a_known_reward_takes_the_place_of_the_learned_one(model):
    sequences = np.full((1, 2, 1), 0.5)
    for reward in (Slide.get_reward, Slide(), gym.wrappers.TimeLimit(Slide(), 5), "toys:push"):
        expected = 1.0 if isinstance(reward, str) else (1 - 0.1**2) + (1 - 0.2**2)
        found = calculate_sum_of_rewards([0.0], sequences, model, reward=reward)
        assert found == pytest.approx([expected], abs=0.01)
        exact = calculate_sum_of_rewards([0.0], sequences, Slide.dynamics, reward=reward)
        assert exact == pytest.approx([expected])
    with pytest.raises(InputError, match="gave shape"):
        calculate_sum_of_rewards([0.0], sequences, model, reward=lambda obs, actions: 1.0)
    with pytest.raises(InputError, match="get_reward"):
        MPCPolicy(model, reward=Counter())


@pytest.mark.parametrize("planner, candidates, slack", [("cem", 100, 0.06), ("random", 3000, 0.15)])
def test_the_planner_finds_the_best_continuous_action(planner, candidates, slack):
    options = {"planner": planner, "candidates": candidates, "iterations": 6, "horizon": 2}
    policy = MPCPolicy(Slide.dynamics, *SPACES, **options, seed=0)
    # The best push cancels the position, as far as its bounds let it.
    best = policy.predict([[0.1], [-0.05], [0.9]])
    assert best[:, 0] == pytest.approx([-0.5, 0.25, -1], abs=slack)


def test_the_planner_gives_up_a_reward_now_for_a_larger_one_later():
    def corridor(obs, actions):  # -1 pays 1 and ends it; three steps of +1 pay 10
        after = obs + actions[:, None]
        return after, (after[:, 0] < 0) + 10 * (after[:, 0] == 3), (after[:, 0] % 4 == 3)

    pair = box(-9, 9, (1,)), spaces.Discrete(3, start=-1)
    for planner, seed in itertools.product(["cem", "random"], range(3)):
        options = {"planner": planner, "candidates": 200, "seed": seed}
        assert MPCPolicy(corridor, *pair, horizon=3, **options).predict([0]) == 1
        assert MPCPolicy(corridor, *pair, horizon=1, **options).predict([0]) == -1


def test_a_warm_start_begins_from_the_rest_of_the_last_plan():
    for warm in (True, False):
        policy = MPCPolicy(Slide.dynamics, *SPACES, horizon=3, warm_start=warm, seed=0)
        rest = policy.act(np.array([[0.9]]))["memory"][0]
        assert rest == pytest.approx([-1, -1, 0] if warm else [0, 0, 0], abs=0.1)


def test_the_terminal_values_targets_equal_a_plain_recursion_whatever_the_order_of_rows():
    rng, pool = np.random.default_rng(0), ReplayBuffer()
    guesses, terminals, order = rng.random(60), rng.random(60) < 0.1, rng.permutation(60)
    expected = np.where(terminals, 1, GAMMA * guesses)
    for t in reversed(np.flatnonzero(~terminals[:-1])):
        expected[t] = GAMMA * ((1 - LAMBDA) * guesses[t] + LAMBDA * expected[t + 1])
    pool.push_batch(order[:, None], order[:, None], order, order[:, None] + 1, terminals[order])
    found = lambda_targets(terminals[order], successors(pool.all()), guesses[order])
    assert found == pytest.approx(expected[order])


def test_a_planner_backs_away_from_an_end_that_lies_beyond_its_horizon():
    rng, pool, x = np.random.default_rng(0), ReplayBuffer(), 0.0
    for action in rng.uniform(-1, 1, 1500):
        after = x + 0.02 + 0.05 * action  # a drift towards the end at 1
        pool.push([x], [action], 1, [after], after > 1)
        x = 0.0 if after > 1 else after
    model = fitted(pool, 300)
    sums = calculate_sum_of_rewards([0.3], [[[-1]], [[1]]], model, beyond=True)
    steps_left = (1 - np.array([0.27, 0.37])) / 0.02
    assert sums == pytest.approx(1 + (1 - GAMMA**steps_left) / (1 - GAMMA), rel=0.2)
    assert MPCPolicy(model, horizon=1, seed=0).predict([0.3])[0] < -0.9


def test_an_agent_learns_to_plan_from_one_rollout():
    with ppo.parallelEnv(Slide, n=4, seed=0, workers=0) as envs:
        agent = MBAgent(*SPACES, model_hidden=(24, 24), horizon=3, candidates=30, seed=0)
        before = ppo.evaluate(agent, Slide, 5, seed=0).mean
        agent.update(ppo.collect_trajectories(envs, agent.policy, 50))
    exact = MPCPolicy(Slide.dynamics, *SPACES, horizon=3, seed=0)
    best = ppo.evaluate(exact, Slide, 5, seed=0).mean
    assert len(agent.buffer) == 200
    assert before + 1 < ppo.evaluate(agent, Slide, 5, seed=0).mean == pytest.approx(best, abs=0.2)
