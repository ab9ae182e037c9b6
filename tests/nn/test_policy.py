"""ActorCritic: spaces, normalizers, masks, memory and images."""

import copy

import numpy as np
import pytest
import torch
import toys
from conftest import ACTION_SPACES, OBSERVATION_SPACES, SMALL, box, same_weights
from gymnasium import spaces
from sims import Samples

import ppo
from ppo import PPO, ActorCritic, InputError, collect_trajectories, parallelEnv
from ppo.spaces.actions import ActionLayout

VECTOR, DISCRETE = OBSERVATION_SPACES["vector"], spaces.Discrete(3)
pytestmark = pytest.mark.usefixtures("no_curve")


def lively(*pair, **keywords):
    policy = ActorCritic(*pair, seed=0, **keywords)
    for head in (policy.actor, policy.critic):
        torch.nn.init.normal_(head.weight, generator=torch.Generator().manual_seed(0))
    return policy


@pytest.mark.parametrize("actions", ACTION_SPACES)
@pytest.mark.parametrize("observations", OBSERVATION_SPACES)
def test_predictions_are_in_the_space_and_survive_saving(observations, actions):
    inputs, outputs = OBSERVATION_SPACES[observations], ACTION_SPACES[actions]
    policy = lively(inputs, outputs)
    ppo.save(policy, "policy.safetensors")
    loaded = ppo.load("policy.safetensors")
    assert (loaded.observation_space, loaded.action_space) == (inputs, outputs)
    assert repr(loaded.action_space) == repr(outputs) and same_weights(loaded, policy)
    inputs.seed(0)
    for obs in (inputs.sample() for _ in range(5)):
        assert outputs.contains(policy.predict(obs, deterministic=False))
        assert outputs.contains(policy.predict(obs))
        assert repr(loaded.predict(obs)) == repr(policy.predict(obs))


def test_log_probs_and_entropy_equal_torchs_distributions():
    policy = lively(VECTOR, spaces.Tuple([box([0, -1], [10, 1]), DISCRETE]))
    states = torch.full((4000, 3), 0.1)
    outputs = policy(states)[0].detach()
    half = torch.tensor([5.0, 1.0])
    normal = torch.distributions.Normal(
        torch.tensor([5.0, 0.0]) + half * outputs[:, :2], 0.6 * half
    )
    choice = torch.distributions.Categorical(logits=outputs[:, 2:])
    result = policy.act(states)
    force, index = result["a"]
    expected = normal.log_prob(force).sum(1) + choice.log_prob(index)
    assert torch.allclose(result["log_pi_a"], expected, atol=1e-4)
    assert torch.allclose(result["ent"], normal.entropy().sum(1) + choice.entropy(), atol=1e-5)
    assert torch.allclose(index.bincount(minlength=3) / 4000, choice.probs[0], atol=0.03)
    assert torch.allclose(force.std(0), 0.6 * half, rtol=0.05)


def test_predict_takes_batches_and_refuses_bad_input():
    policy = lively(VECTOR, DISCRETE)
    batch = np.random.default_rng(0).normal(size=(6, 3))
    assert policy.predict(batch).tolist() == [policy.predict(list(row)) for row in batch]
    assert policy.predict(torch.tensor(batch[:1])).shape == (1,)
    for wrong, message in [
        ([0, np.nan, 0], r"NaN in observation\[1\]"),
        ([0, 0], r"\(2,\).*\(3,\)"),
        (0.5, r"\(\).*\(3,\)"),
        ((batch[0], {}), "reset"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.predict(wrong)
    with pytest.raises(InputError, match="7 in observation, outside Discrete"):
        ActorCritic(DISCRETE, DISCRETE).predict(7)


def test_normalizers_equal_numpys_statistics_and_leave_values_as_they_were():
    policy, rng = lively(VECTOR, DISCRETE), np.random.default_rng(0)
    states = (rng.normal(size=(300, 3)) * [1e-5, 1e6, 0] + [0, 5e6, 0.1]).astype(np.float32)
    returns = rng.normal(500, 30, 300) + np.arange(300)
    for part in np.split(np.arange(300), [7, 200]):
        policy.update_normalizers(states[part], returns[part])
    vector = policy.inputs.vector
    assert np.allclose(vector.shift, states.mean(0, dtype=float), rtol=1e-6, atol=1e-12)
    assert np.allclose(vector.scale, [*states.std(0, dtype=float)[:2], 1], rtol=1e-6, atol=0)
    assert policy.value_normalizer.scale.item() == pytest.approx(returns.std())
    before = policy.act(states)["v"]
    policy.update_normalizers(states, 3 * returns)  # the same states, so only the value scale moves
    assert torch.allclose(policy.act(states)["v"], before, rtol=1e-3)
    unchanged = copy.deepcopy(policy)
    policy.predict(states)
    with pytest.raises(InputError, match="NaN"):
        policy.update_normalizers(states, returns * np.nan)
    assert same_weights(policy, unchanged)


def test_a_seed_fixes_the_weights_and_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    first, again, other = (ActorCritic(VECTOR, DISCRETE, seed=seed) for seed in (0, 0, 1))
    assert same_weights(first, again) and not same_weights(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_masks_come_flat_or_in_parts():
    grid = ActionLayout(spaces.MultiDiscrete([2, 3]))
    expected = [True, False, False, True, True]
    for mask in ([1, 0, 0, 1, 1], (np.array([1, 0]), np.array([0, 1, 1])), [[1, 0], [0, 1, 1]]):
        assert grid.convert_mask(mask).tolist() == expected
    mixed = ActionLayout(ACTION_SPACES["mixed"])
    assert mixed.convert_mask({"a": ([0, 1, 0], None, None)}).tolist() == [0, 1, 0, 1, 1]
    with pytest.raises(InputError, match=r"mask of shape \(2,\), where \(5,\)"):
        grid.convert_mask([1, 1])


def test_memory_in_the_update_is_that_of_collection_and_ends_with_the_episode():
    with parallelEnv(toys.MaskedRecall, 3, 0, workers=0) as envs:
        pair = envs.observation_space, envs.action_space
        policy = lively(*pair, recurrent=True, separate_critic=True)
        first, rollout = (collect_trajectories(envs, policy, 7) for _ in range(2))
    remembers = rollout.memory.reshape(7, 3, -1).any(2)[:, 0]
    assert remembers.tolist() == [True, True, True, False, True, True, True]
    assert np.allclose(first.vals_last, rollout.values[0], atol=1e-6)
    figures = PPO(copy.deepcopy(policy), lr=0, minibatch_size=6).update(rollout)
    assert figures["kl"] < 1e-9  # whole sequences gave the log-probs of single steps

    def episode():
        policy.reset()
        for obs in ([1.0], [0.0]):
            policy.predict(obs)
        return policy.predictor.memory.table

    assert torch.equal(episode(), episode())
    with pytest.raises(InputError, match="call reset"):
        policy.predict([[0.0], [0.0]])


QUICK = SMALL | {"num_envs": 16, "eval_episodes": 20, "epochs": 4, "lr": 0.003, "gamma": 0.5}
QUICK |= {"minibatch_size": 64}


def test_masks_and_memory_learn_together():
    run = ppo.train(toys.MaskedRecall, steps=5000, recurrent=True, **QUICK)
    assert run.eval_return == 5
    policy = ppo.load(run.dir)
    with pytest.raises(InputError, match="trained with action masks"):
        policy.predict([1.0])
    with pytest.raises(InputError, match="allows no action"):
        policy.predict([1.0], mask=[0, 0, 0])
    assert policy.predict([1.0], mask=[0, 0, 1]) == 2


@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_the_scale_of_rewards_does_not_matter(scale):
    run = ppo.train(toys.Scaled, env_kwargs={"scale": scale}, steps=4000, **QUICK)
    assert run.eval_return == pytest.approx(5 * scale)
    # With gamma 0.5 and one to five steps left, a perfect policy's mean value is 1.61.
    assert run.policy.act(torch.ones(1, 1))["v"].item() == pytest.approx(1.61 * scale, rel=0.2)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
@pytest.mark.parametrize(("first", "scale"), [(1e-28, 1), (1e-20, 1e6), (1e-40, 1e-3)])
def test_rewards_may_grow_from_next_to_nothing(first, scale, engine):
    def grow(run):
        run.envs.set_attr("scale", scale)

    given = {"env_kwargs": {"scale": first}, "callback": grow, "engine": engine}
    run = ppo.train(toys.Scaled, steps=4000, **QUICK | given)
    assert run.metrics["episode_return"][-1] == pytest.approx(5 * scale, rel=0.2)
    assert run.policy.act(torch.ones(1, 1))["v"].item() == pytest.approx(1.61 * scale, rel=0.2)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((10, 12, 3), "uint8"), ((2, 9, 14), "float32"), ((8, 12), "uint8"), ((2, 8, 12, 3), "uint8")],
)
def test_images_are_learned_from(shape, dtype):
    arguments = {"shape": shape, "dtype": dtype}
    run = ppo.train(toys.Picture, env_kwargs=arguments, steps=1500, **QUICK)
    assert run.engine == "torch" and run.eval_return == ppo.evaluate(run.dir, trust=True).mean == 5
    with parallelEnv(toys.Picture, 2, workers=0, env_kwargs=arguments) as envs:
        states = collect_trajectories(envs, run.policy, 3).states
    assert states.shape == (6, *shape) and states.dtype == getattr(torch, dtype)


@pytest.mark.parametrize("shape", [(4, 84, 84), (210, 160, 3), (8, 300, 1), (64, 64)])
def test_an_image_beside_a_vector_gets_a_network_that_fits(shape):
    pair = spaces.Dict(image=box(0, 255, shape, np.uint8), rest=VECTOR), ACTION_SPACES["mixed"]
    policy = ActorCritic(*pair, recurrent=True)
    assert sum(p.numel() for p in policy.parameters()) < 5e6
    with parallelEnv(lambda: toys.Spaced(*pair), 2, workers=0) as envs:
        rollout = collect_trajectories(envs, policy, 4)
    assert rollout.states[torch.tensor([1, 2])]["image"].shape == (2, *shape)
    assert PPO(policy, epochs=1).update(rollout)["kl"] < 1e-6


def test_a_users_encoder_gets_normalized_observations_in_their_own_shape():
    seen = []

    class Spy(torch.nn.Module):
        def forward(self, obs):
            seen.append(obs)
            return obs["rest"]

    image = box(0, 255, (2, 9, 10, 3), np.uint8)
    space = spaces.Dict(image=image, rest=VECTOR, n=spaces.Discrete(3, start=5))
    obs = space.sample()
    ActorCritic(space, DISCRETE, encoder=Spy).predict(obs)
    assert np.allclose(seen[-1]["image"][0], obs["image"] / 255)
    assert np.allclose(seen[-1]["rest"][0], obs["rest"]) and seen[-1]["n"] == obs["n"] - 5
    with pytest.raises(InputError, match=r"gave \(2, 2, 9, 10, 3\)"):
        ActorCritic(image, DISCRETE, encoder=torch.nn.Identity())


def test_the_lstm_stays_fit_for_cudnns_backward_pass_in_eval_mode():
    spaces = OBSERVATION_SPACES["vector"], ACTION_SPACES["box"]
    (trunk,) = ActorCritic(*spaces, recurrent=True, separate_critic=False).eval().trunks
    assert trunk.lstm.training and not trunk.training


@pytest.mark.parametrize("keys", ["ab", "ba", "a"])
def test_an_update_measures_the_valid_rows_alone_whichever_leaf_is_the_image(keys):
    kinds = spaces.Box(0, 255, (3, 100, 100), np.uint8), spaces.Box(-1, 1, (2,))
    space = spaces.Dict(dict(zip(keys, kinds, strict=False)))
    with ppo.parallelEnv(Samples(space, spaces.Discrete(2)), seed=0) as envs:
        policy = ppo.ActorCritic(space, envs.action_space, seed=0)
        rollout = ppo.collect_trajectories(envs, policy, 12)
    rollout.valid[::3, 0] = False
    twin, rows = copy.deepcopy(policy), rollout.valid.flatten()
    twin.update_normalizers(rollout.states[rows], rollout.rewards.flatten())
    ppo.PPO(policy, epochs=1).update(rollout)
    assert same_weights(policy.inputs, twin.inputs) and policy.inputs.images[0].count == 80_000
