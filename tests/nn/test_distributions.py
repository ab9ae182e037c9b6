"""The distributions of continuous actions, held to `torch.distributions` and to SciPy."""

import numpy as np
import pytest
import torch
import toys
from conftest import ACTION_SPACES, SMALL, box
from gymnasium import spaces
from scipy import integrate, stats
from torch import distributions as dist

import ppo
from ppo import ActorCritic, InputError
from ppo.nn.bounded import DISTRIBUTIONS
from ppo.spaces.actions import ActionLayout

BOUNDED = ["beta", "squashed"]
LOW, HIGH = np.array([-1.0, 10, -0.3]), np.array([1.0, 30, 0.1])
CENTER, SCALE = torch.tensor(HIGH + LOW) / 2, torch.tensor(HIGH - LOW) / 2
SPACE = box(LOW, HIGH)


def head_and_outputs(name, std, rows=40, space=SPACE):
    layout = ActionLayout(space)
    outputs = torch.randn(rows, layout.num_outputs, generator=torch.Generator().manual_seed(0))
    noise = layout.draw_noise(np.random.default_rng(0), (rows,))
    return DISTRIBUTIONS[name](space, std), 0.7 * outputs, noise


def reference(name, outputs, std):
    x = outputs.double()
    if name == "normal":
        return dist.Normal(CENTER + SCALE * x, SCALE * std)
    if name == "squashed":
        steps = [dist.TanhTransform(), dist.AffineTransform(CENTER, SCALE)]
        return dist.TransformedDistribution(dist.Normal(x, std), steps)
    mode = (1 + x.tanh()) / 2
    beta = dist.Beta(1 + mode / std**2, 1 + (1 - mode) / std**2)
    return dist.TransformedDistribution(beta, dist.AffineTransform(CENTER - SCALE, 2 * SCALE))


@pytest.mark.parametrize("std", [0.01, 0.6, 1.2])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_log_probs_and_their_gradients_equal_torchs(name, std):
    head, outputs, noise = head_and_outputs(name, std)
    out = head(outputs.requires_grad_(), noise=noise)
    spread = head.log_std.double().exp()
    expected = reference(name, outputs, spread).log_prob(out["a"].double()).sum(1)
    assert torch.allclose(out["log_pi_a"].double(), expected, atol=2e-3)
    gradients = (
        torch.autograd.grad(x.sum(), [outputs, head.log_std]) for x in (out["log_pi_a"], expected)
    )
    for ours, theirs in zip(*gradients, strict=True):
        assert torch.allclose(ours, theirs, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("std", [0.01, 0.6, 2])
def test_entropies_equal_torchs_or_an_integral(std):
    def entropy(name):
        head, outputs, noise = head_and_outputs(name, std, rows=4)
        return head(outputs, noise=noise)["ent"].detach().numpy(), outputs

    found, outputs = entropy("normal")
    assert np.allclose(found, reference("normal", outputs, std).entropy().sum(1), atol=1e-4)
    unit = reference("beta", outputs, std).base_dist.entropy()
    assert np.allclose(entropy("beta")[0], (unit + (2 * SCALE).log()).sum(1), atol=1e-4)

    def squashed(mean):
        def term(n):
            log_density = -(n**2) / 2 - np.log(2 * np.pi) / 2
            return -np.exp(log_density) * (log_density - np.log(std / np.cosh(mean + std * n) ** 2))

        return integrate.quad(term, -9, 9)[0]

    expected = (np.vectorize(squashed)(outputs.double().numpy()) + SCALE.log().numpy()).sum(1)
    assert np.allclose(entropy("squashed")[0], expected, atol=3e-3)


@pytest.mark.parametrize("name", BOUNDED)
def test_samples_follow_the_density(name):
    head, outputs, noise = head_and_outputs(name, 0.5, rows=5000)
    outputs = outputs[:1].expand(5000, 3)
    out = head(outputs, noise=noise)
    torch.manual_seed(0)
    theirs = reference(name, outputs, 0.5).sample()
    assert (stats.ks_2samp(out["a"], theirs).pvalue > 0.001).all()
    assert -out["log_pi_a"].mean().item() == pytest.approx(out["ent"][0].item(), abs=0.06)
    likeliest = head(outputs, noise=torch.zeros(5000, 3))["a"]
    assert torch.allclose(likeliest.double(), CENTER + SCALE * outputs.tanh(), atol=1e-5)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_initial_std_is_the_first_spread(name):
    policy = ActorCritic(SPACE, SPACE, distribution=name, initial_std=0.1, seed=0)
    spread = policy.act(np.zeros((4000, 3)))["a"].std(0) / SCALE
    assert spread.tolist() == pytest.approx([0.1] * 3, rel=0.05)


@pytest.mark.parametrize("std", [1e-4, 0.6, 100])
@pytest.mark.parametrize("name", BOUNDED)
def test_actions_at_the_bounds_keep_a_finite_log_prob(name, std):
    space = box([-1, 1000, 0.1, 3], [1, 1001, 0.3, 3])
    head, outputs, noise = head_and_outputs(name, std, space=space)
    outputs = (outputs * 30).requires_grad_()
    noise[:2] = [[-8], [8]]
    out = head(outputs, noise=noise)
    assert (out["a"][:, 0].abs() == 1).any() or std == 100
    assert head(outputs, out["a"].clone())["log_pi_a"].equal(out["log_pi_a"])
    for actions in (out["a"], np.tile(space.low, (40, 1)), np.tile(space.high + 1, (40, 1))):
        scored = head(outputs, actions)
        total = (scored["log_pi_a"] + scored["ent"]).sum()
        assert all(x.isfinite().all() for x in torch.autograd.grad(total, [outputs, head.log_std]))
        assert total.isfinite()


def test_a_saturated_squashed_action_has_the_ratio_of_the_tails():
    head = DISTRIBUTIONS["squashed"](box(-1, 1, (1,)), 1.0)
    log_probs = head(torch.tensor([[7.0], [12.0]]), torch.ones(2, 1))["log_pi_a"]
    tails = stats.norm.logsf(np.arctanh(1 - 1e-6), [7, 12])
    assert log_probs.diff().item() == pytest.approx(np.diff(tails)[0], abs=1e-4)


@pytest.mark.parametrize("actions", ["mixed", "integers", "scalar float64"])
@pytest.mark.parametrize("name", BOUNDED)
def test_any_bounded_space_works_and_predict_stays_in_it(name, actions):
    space = ACTION_SPACES[actions]
    policy = ActorCritic(SPACE, space, distribution=name, seed=0)
    with ppo.parallelEnv(lambda: toys.Spaced(SPACE, space), 3, 0, workers=0) as envs:
        rollout = ppo.collect_trajectories(envs, policy, 5)
    again = policy.act(rollout.states, rollout.actions)["log_pi_a"]
    assert torch.allclose(again, rollout.log_probs_old, atol=1e-5)
    policy.actor.weight.data *= 1e4
    for deterministic in [True, False] * 5:
        assert space.contains(policy.predict(SPACE.sample(), deterministic))


@pytest.mark.parametrize("name", BOUNDED)
def test_other_spaces_are_refused(name):
    with pytest.raises(InputError, match=f"{name} distribution .* has none"):
        ActorCritic(SPACE, spaces.Discrete(2), distribution=name)
    for high in (np.inf, np.finfo(np.float32).max):
        with pytest.raises(InputError, match="has an infinite bound"):
            ActorCritic(SPACE, box([0, 0], [1, high]), distribution=name)


class Aim(toys.Match):
    """The best action is the upper bound for one sign, and 3 for the other."""

    action_space = box(2, 6, (1,))

    def step(self, action):
        reward = -abs(action[0] - (6 if self.sign else 3))
        self.t += 1
        return self.show(), reward, self.t == 5, False, {}


class Expert:
    def predict(self, obs):
        return np.array([6 if obs[0] > 0 else 3], np.float32)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_each_learns_a_small_task(name, no_curve):
    options = SMALL | {"rollout_length": 32, "minibatch_size": 64, "epochs": 4, "hidden": 16}
    run = ppo.train(Aim, distribution=name, steps=2500, gamma=0, lr=0.01, **options)
    assert run.policy.predict(np.array([[1], [-1]]))[:, 0] == pytest.approx([6, 3], abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDED)
def test_cloning_an_expert_at_the_bound_does_not_saturate(name, no_curve):
    obs = np.resize(np.float32([1, -1]), (51, 1))
    actions = np.array([Expert().predict(row) for row in obs[:-1]])
    np.savez("expert.npz", observations=obs[None], actions=actions[None])
    run = ppo.train(Aim, distribution=name, pretrain="expert.npz", steps=0, hidden=16, **SMALL)
    assert run.policy.predict(obs[:2])[:, 0] == pytest.approx([5.96, 3], abs=0.02)
    assert run.policy(obs[:1])[0].item() < 3
