"""Muon, held to a singular value decomposition and to torch's Adam; and its kernel to it."""

import copy

import pytest
import torch
import toys
from conftest import box, same_weights

from ppo import PPO, ActorCritic, collect_trajectories, parallelEnv, train
from ppo.engines.muon import Muon, in_strips

LR = 0.01


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def by_svd(matrix):
    """Keller Jordan's quintic, five times over each singular value."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return ((left * values) @ right).float()


def collected(**shape):
    pair = box(-1, 1, (5,)), box(-1, 1, (3,))
    policy = ActorCritic(*pair, seed=0, **shape)
    with parallelEnv(lambda: toys.Spaced(*copy.deepcopy(pair)), 4, 0, workers=0) as envs:
        return policy, collect_trajectories(envs, policy, 40)


@pytest.mark.parametrize("shape", [(8, 8), (3, 40), (40, 3), (64, 17)])
def test_it_brings_singular_values_near_one_at_any_scale(shape):
    matrix = noise(*shape)
    for scale in (1e-6, 1, 1e6):
        assert torch.allclose(in_strips(scale * matrix), by_svd(matrix), atol=1e-4)
    values = torch.linalg.svdvals(in_strips(matrix))
    assert values.min() > 0.6 and values.max() < 1.25
    assert not in_strips(0 * matrix).any()


def test_a_wide_layer_is_taken_in_strips():
    matrix = noise(150, 200)
    expected = torch.cat([by_svd(matrix[:128]), by_svd(matrix[128:])])
    assert torch.allclose(in_strips(matrix), expected, atol=1e-4)
    assert torch.allclose(in_strips(matrix.T), expected.T, atol=1e-4)


def test_matrices_follow_a_plain_reference_and_all_else_follows_adam():
    shapes = (6, 4), (5, 2, 2, 2), (6,), (1, 4), (4, 1), ()
    ours = [torch.nn.Parameter(noise(*shape)) for shape in shapes]
    theirs, unused = copy.deepcopy(ours), torch.nn.Parameter(torch.ones(3, 3))
    muon, adam = Muon([*ours, unused], LR), torch.optim.Adam(theirs[2:], LR, eps=1e-5)
    momenta = [0, 0]
    for step in range(1, 5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad, other.grad = (noise(*one.shape, seed=step) for _ in range(2))
        muon.step()
        adam.step()
        for k, matrix in enumerate(theirs[:2]):
            momenta[k] = 0.9 * momenta[k] + matrix.grad.flatten(1)
            direction = by_svd(matrix.grad.flatten(1) + 0.9 * momenta[k])
            change = 0.4 * max(direction.shape) ** 0.5 * direction.view_as(matrix)
            matrix.data -= LR * (change + 0.2 * matrix.data)
    assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip(ours, theirs, strict=True))
    assert (unused == 1).all()


@pytest.mark.parametrize(
    "shape",
    [{}, {"hidden": (70, 3, 1, 9)}, {"hidden": (140, 140, 170, 130)}, {"hidden": ()}],
)
def test_both_engines_take_the_same_steps(shape):
    first, rollout = collected(**shape)
    policies = {name: copy.deepcopy(first) for name in ("compiled", "torch", "adam")}
    for name, policy in policies.items():
        way = {"muon": False} if name == "adam" else {"muon": True, "engine": name}
        PPO(policy, epochs=3, minibatch_size=80, seed=0, **way).update(rollout)
    compiled, plain, adam = (
        torch.nn.utils.parameters_to_vector(policy.parameters()) for policy in policies.values()
    )
    assert compiled.dist(plain) < 0.01 * compiled.dist(adam)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_a_learner_can_change_its_optimizer_between_updates(engine):
    policy, rollout = collected()
    twin, settings = copy.deepcopy(policy), {"engine": engine, "epochs": 1, "seed": 0}
    learner = PPO(policy, muon=True, **settings)
    learner.update(rollout)
    twin.load_state_dict(policy.state_dict())
    other = PPO(twin, muon=False, **settings)
    other.load_state_dict(copy.deepcopy(learner.state_dict()))
    learner.muon = False
    for one in (learner, other):
        one.update(rollout)
    assert same_weights(policy, twin)


@pytest.mark.usefixtures("no_curve")
def test_an_optimizer_of_ones_own_is_said_to_take_its_place(capsys):
    class Descent(PPO):
        def make_optimizer(self, parameters):
            return torch.optim.SGD(parameters, self.lr)

    train(toys.Slide, learner=Descent, muon=True, steps=1, epochs=1, workers=0, quiet=True)
    assert "Descent.make_optimizer() takes the place of Muon" in capsys.readouterr().err
