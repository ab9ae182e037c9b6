"""A user's policy is played and trained as the stock one is, through its `act` alone."""

import copy
import shutil
import threading
from functools import partial

import numpy as np
import pytest
import torch
import toys
from conftest import ROOT, SMALL, box
from gymnasium import spaces
from torch import distributions as d
from torch import nn

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
P, X = torch.tensor([0.2, 0.45, 0.35]), torch.tensor([1.0, 3.0])


class Drawing(nn.Module):
    def __init__(self, draw, action_space):
        super().__init__()
        self.draw, self.level = draw, nn.Parameter(torch.zeros(1))
        self.observation_space, self.action_space = box(-1, 1, (1,)), action_space

    def act(self, states, actions=None):
        a = torch.stack([torch.as_tensor(self.draw()) for _ in states])
        return {"a": a} | dict.fromkeys(["log_pi_a", "ent", "v"], self.level.repeat(len(a)))


class Column(d.Categorical):
    """As many code bases have it."""

    def sample(self):
        return super().sample().unsqueeze(-1)

    def mode(self):
        return self.probs.argmax(-1, keepdim=True)


def loaded(policy):
    ppo.save(policy, "policy.safetensors")
    return ppo.load("policy.safetensors", policy=policy)


@pytest.mark.parametrize(
    ("draw", "center"),
    [
        (lambda: d.Categorical(P).sample((2,)), [1, 1]),
        (lambda: Column(P).sample(), [1]),
        (lambda: d.Uniform(-X, 3 * X).sample(), X),
        (lambda: d.OneHotCategorical(P).sample(), [0, 1, 0]),
        (lambda: d.Bernoulli(2 * P).sample(), [0, 1, 1]),
        (lambda: d.Independent(d.Normal(X, X), 1).sample(), X),
        (lambda: d.Normal(X, X).rsample(), X),
        (lambda: d.MultivariateNormal(X, torch.eye(2)).sample(), X),
        (lambda: d.Beta(X, X.flip(0)).sample(), [0.25, 0.75]),
        (lambda: d.TransformedDistribution(d.Normal(X, X), d.TanhTransform()).sample(), X.tanh()),
        (lambda: X + 0 * torch.randn(2), X),
    ],
)
def test_predict_gives_the_center_of_torchs_distributions(draw, center):
    policy = loaded(Drawing(draw, box(-9, 9, (len(center),))))
    assert np.allclose(policy.predict([0.0]), center)
    assert d.Normal(0.0, 1.0).sample() != 0


@pytest.mark.parametrize(
    "draw", [partial(torch.randn, 1), partial(np.random.default_rng(0).normal, size=1)]
)
def test_another_way_of_sampling_is_never_taken_for_deterministic(draw):
    policy = loaded(Drawing(draw, box(-1, 1, (1,))))
    for play in (partial(policy.predict, [0.0]), partial(ppo.evaluate, policy, toys.Slide)):
        with pytest.raises(ppo.RunError, match=r"(?s)Drawing.act\(\) gives other.*`deterministic"):
            play()
    assert policy.predict(np.zeros((9, 1)), deterministic=False).std() > 0


def test_a_run_scores_such_a_policy_by_its_samples_and_says_so(capsys):
    policy = Drawing(partial(torch.randn, 1), toys.Slide.action_space)
    run = ppo.train(toys.Slide, policy=policy, steps=64, **SMALL | {"eval_episodes": 2})
    assert 0 < run.eval_return < 10 and "of sampled actions" in capsys.readouterr().err


def test_an_act_that_takes_deterministic_may_sample_in_any_way():
    class Switched(Drawing):
        def act(self, states, actions=None, deterministic=False):
            out = super().act(states)
            return out | {"a": 0.5 + out["a"] * (not deterministic)}

    policy = loaded(Switched(partial(torch.randn, 1), box(-9, 9, (1,))))
    assert policy.predict([0.0]) == 0.5 != policy.predict([0.0], deterministic=False)


def test_other_threads_go_on_sampling():
    drawn = []

    def draw():
        other = threading.Thread(target=lambda: drawn.append(d.Normal(0.0, 1.0).sample()))
        other.start()
        other.join()
        return d.Normal(X, X).sample()

    assert np.allclose(loaded(Drawing(draw, box(-9, 9, (2,)))).predict([0.0]), X) and all(drawn)


class Twin(nn.Module):
    """The stock network with no hidden layer, from the public parts. It passes no noise on."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.normalizer = ppo.nn.ObservationNormalizer(observation_space)
        self.encoder = ppo.nn.Encoder(observation_space)
        size = self.encoder.size
        self.actor, self.critic = ppo.nn.ActionHead(size, action_space), ppo.nn.ValueHead(size)

    def act(self, states, actions=None):
        x = self.encoder(self.normalizer(states))
        return self.actor(x, actions) | {"v": self.critic(x)}

    def update_normalizers(self, states, returns):
        self.normalizer.update(states)
        self.critic.update(returns)


def test_a_policy_of_the_same_parts_learns_exactly_as_the_stock_one():
    with ppo.parallelEnv(partial(toys.Scaled, 1e4), 4, 0, workers=0) as envs:
        pair = envs.observation_space, envs.action_space
        stock, twin = ppo.ActorCritic(*pair, hidden=(), seed=0), Twin(*pair)
        next(twin.actor.parameters()).data.copy_(stock.actor.weight)
        options = {"seed": 0, "lr": 0.01, "epochs": 2, "engine": "torch"}
        learners = ppo.PPO(stock, **options), ppo.PPO(twin, **options)
        for _ in range(3):
            rollout = ppo.collect_trajectories(envs, stock, 16)
            first, second = (learner.update(copy.copy(rollout)) for learner in learners)
            assert second == pytest.approx(first, rel=1e-4, abs=1e-6)
    ours, theirs = (policy.act(rollout.states, rollout.actions) for policy in (twin, stock))
    assert torch.allclose(ours["v"], theirs["v"], rtol=1e-4) and ours["v"].mean() > 1e4
    assert torch.allclose(ours["log_pi_a"], theirs["log_pi_a"], atol=1e-5)


def test_a_value_head_needs_no_method_beside_act_and_a_second_one_is_left_alone():
    class Bare(nn.Module):
        def __init__(self, observation_space, action_space):
            super().__init__()
            self.actor = ppo.nn.ActionHead(1, action_space)
            self.critic, self.cost = ppo.nn.ValueHead(1), ppo.nn.ValueHead(1)

        def act(self, x, actions=None):
            return self.actor(x, actions) | {"v": self.critic(x), "cost": self.cost(x)}

    run = ppo.train(partial(toys.Scaled, 1e6), policy=Bare, steps=256, gamma=0, **SMALL)
    out = run.policy.act(torch.tensor([[-1.0], [1.0]]))
    assert out["v"].tolist() == pytest.approx([5e5] * 2, rel=0.3) and not out["cost"].any()
    assert run.policy.predict(np.ones((50, 1))).std() == 0


def test_an_act_without_mask_is_left_to_read_the_one_in_its_observation():
    pair = spaces.Dict(action_mask=spaces.MultiBinary(3)), spaces.Discrete(3)
    with ppo.parallelEnv(partial(toys.Spaced, *pair), 2, 0, workers=0) as envs:
        rollout = ppo.collect_trajectories(envs, policy := Twin(*pair), 8)
    assert ppo.PPO(policy, epochs=1).update(rollout)["kl"] < 1e-9
    with ppo.parallelEnv(toys.MaskedRecall, 2, 0, workers=0) as envs:
        policy = Twin(envs.observation_space, envs.action_space)
        with pytest.raises(ppo.InputError, match="must take `mask`"):
            ppo.collect_trajectories(envs, policy, 8)


@pytest.mark.parametrize("cast", [torch.Tensor.long, torch.Tensor.clone])
def test_standardized_ids_get_an_error_that_names_the_way_out(cast):
    class Embedding(Twin):
        def __init__(self, observation_space, action_space):
            super().__init__(observation_space, action_space)
            self.table = nn.Embedding(9, 1)

        def act(self, states, actions=None):
            x = self.table(cast(self.normalizer(states)))[..., 0]
            return self.actor(x, actions) | {"v": self.critic(x)}

    env = partial(toys.Spaced, box(0, 8, (4,), np.int64), spaces.Discrete(2))
    with pytest.raises(ppo.RunError, match=r"ObservationNormalizer\(space, raw="):
        ppo.train(env, policy=Embedding, steps=128, **SMALL)


def test_a_subclass_that_passes_no_noise_on_is_deterministic_in_predict():
    class Quiet(ppo.ActorCritic):
        def act(self, states, actions=None):
            return super().act(states, actions)

    policy = Quiet(box(-1, 1, (1,)), box(-1, 1, (1,)))
    assert not policy.predict(np.zeros((5, 1))).any()


def test_a_version_2_run_of_a_policy_of_the_parts_opens_and_resumes():
    shutil.copytree(ROOT / "tests/fixtures/parts-v2", "run")
    image = np.arange(64, dtype=np.uint8).reshape(8, 8)
    for_one = {"states": image[None], "actions": torch.zeros(1)}
    assert ppo.load("run", policy=Twin).act(**for_one)["log_pi_a"].item() == pytest.approx(
        -0.4897, abs=1e-4
    )
    env = partial(toys.Picture, (8, 8))
    learner = ppo.train(env, resume="run", policy=Twin, quiet=True).learner
    assert {entry[0] for entry in learner.state_dict()["adam"].values()} == {8}
