"""`ppo.nn`: the parts of `ActorCritic`, in a module of one's own."""

import copy

import numpy as np
import pytest
import torch
import toys
from conftest import ACTION_SPACES, OBSERVATION_SPACES, box, finish, same_weights, start
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import ppo
from ppo import InputError
from ppo.nn.batches import flat_actions
from ppo.spaces.actions import ActionLayout

EVERYTHING = spaces.Dict(OBSERVATION_SPACES | {"image": box(0, 255, (2, 9, 10, 3), np.uint8)})


class Mine(torch.nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.normalizer = ppo.nn.ObservationNormalizer(observation_space)
        self.encoder = ppo.nn.Encoder(observation_space)
        self.trunk = torch.nn.Sequential(torch.nn.Linear(self.encoder.size, 64), torch.nn.SiLU())
        self.actor, self.critic = ppo.nn.ActionHead(64, action_space), ppo.nn.ValueHead(64)

    def act(self, states, actions=None, mask=None, noise=None):
        x = self.trunk(self.encoder(self.normalizer(states)))
        return self.actor(x, actions, mask=mask, noise=noise) | {"v": self.critic(x)}

    def value_loss(self, v, returns):
        return self.critic.loss(v, returns)

    def update_normalizers(self, states, returns):
        self.normalizer.update(states)
        self.critic.update(returns)


def sample(space, rows):
    batches = batch_space(space, rows)
    batches.seed(0)
    return batches.sample()


def test_a_module_of_the_parts_learns_a_task_with_large_returns():
    torch.manual_seed(0)
    with ppo.parallelEnv(lambda: toys.Scaled(1e5), 8, 0, workers=0) as envs:
        policy = Mine(envs.observation_space, envs.action_space)
        learner = ppo.PPO(policy, lr=0.003, gamma=0, epochs=4, seed=0)
        for _ in range(15):
            learner.update(rollout := ppo.collect_trajectories(envs, policy, 20))
    assert rollout.rewards.mean() > 0.95e5
    assert rollout.values.mean() == pytest.approx(1e5, rel=0.1)


def test_the_normalizer_and_encoder_give_the_features_of_an_actor_critic():
    policy = ppo.ActorCritic(EVERYTHING, spaces.Discrete(2), seed=0)
    normalizer, encoder = ppo.nn.ObservationNormalizer(EVERYTHING), ppo.nn.Encoder(EVERYTHING)
    stock, states = policy.trunks[0].encoder, sample(EVERYTHING, 20)
    for ours, theirs in zip(encoder.parameters(), stock.parameters(), strict=True):
        ours.data.copy_(theirs)
    assert torch.allclose(encoder(states), stock(policy.inputs(states)), atol=1e-5)
    policy.update_normalizers(states, np.zeros(20))
    normalizer.update(states)
    normalized = normalizer(states)
    assert encoder(normalized).shape == (20, encoder.size)
    assert torch.allclose(encoder(normalized), stock(policy.inputs(states)), atol=1e-5)
    vector = states["vector"]
    assert np.allclose(normalized["vector"], (vector - vector.mean(0)) / vector.std(0), atol=1e-5)
    assert np.array_equal(normalized["discrete"], states["discrete"])


def test_raw_keys_keep_their_values():
    normalizer = ppo.nn.ObservationNormalizer(EVERYTHING, raw=["image", "nested.z"])
    states = sample(EVERYTHING, 20)
    states["nested"]["z"][1]["deep"] *= 1000
    normalizer.update(states)
    assert np.array_equal(normalizer(states)["image"], states["image"])
    assert np.array_equal(
        normalizer(states)["nested"]["z"][1]["deep"], states["nested"]["z"][1]["deep"]
    )


@pytest.mark.parametrize("name", ACTION_SPACES)
def test_the_action_head_follows_its_noise_or_else_torchs_seed(name):
    space, features = ACTION_SPACES[name], torch.randn(50, 4)
    head, layout = ppo.nn.ActionHead(4, space), ActionLayout(space)

    def actions(seed, **given):
        torch.manual_seed(seed)
        out = head(features, **given)
        assert head(features, out["a"])["log_pi_a"].equal(out["log_pi_a"])
        assert out["log_pi_a"].shape == out["ent"].shape == (50,)
        return flat_actions(layout, out["a"], 50)

    noise = layout.draw_noise(np.random.default_rng(0), (50,))
    assert actions(0).equal(actions(0)) and not actions(0).equal(actions(1))
    assert actions(0, noise=noise).equal(actions(1, noise=noise))


def test_the_action_head_samples_its_distribution_within_a_mask():
    torch.manual_seed(0)
    head = ppo.nn.ActionHead(1, spaces.Tuple([spaces.Discrete(3), box(0, 4, ())]), initial_std=0.5)
    choices, numbers = head(torch.zeros(9000, 1), mask=np.tile([1, 0, 1], (9000, 1)))["a"]
    assert np.bincount(choices) / 9000 == pytest.approx([0.5, 0, 0.5], abs=0.02)
    assert [numbers.mean(), numbers.std()] == pytest.approx([2, 1], abs=0.03)


def test_the_value_head_keeps_its_values_as_its_scale_moves():
    head, features = ppo.nn.ValueHead(3), torch.randn(8, 3)
    assert head.loss(head(features), torch.full((8,), 1e6)).item() == pytest.approx(1)
    head.update(np.array([100.0, 300.0]))
    assert head(features).tolist() == [200] * 8
    assert head.loss(head(features), torch.full((8,), 500)).item() == pytest.approx(9)
    next(head.parameters()).data.normal_()
    before = head(features)
    head.update(torch.tensor([5000.0, -900.0]))
    assert torch.allclose(head(features), before, atol=1e-2)


def test_the_plain_normalizer_pools_all_axes_but_the_last():
    normalizer, x = ppo.nn.Normalizer(2), np.random.default_rng(0).normal(5, 3, (30, 4, 2))
    normalizer.update(x[:10])
    normalizer.update(torch.tensor(x[10:]))
    mean, std = x.mean((0, 1)), x.std((0, 1))
    assert np.allclose(normalizer.mean, mean) and np.allclose(normalizer.std, std)
    assert np.allclose(normalizer(x), (x - mean) / std, atol=1e-5)


def test_statistics_move_only_when_asked_and_are_in_the_state_dict():
    policy, states = Mine(EVERYTHING, ACTION_SPACES["mixed"]), sample(EVERYTHING, 6)
    twin = copy.deepcopy(policy)
    policy.value_loss(policy.act(states)["v"], torch.ones(6))
    assert same_weights(policy, twin)
    policy.update_normalizers(states, np.arange(6))
    twin.load_state_dict(policy.state_dict())
    assert twin.act(states)["v"].tolist() == [2.5] * 6
    assert twin.normalizer(states)["image"].equal(policy.normalizer(states)["image"])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ppo.nn.Normalizer(2).update(np.zeros((2, 3))), r"\(\.\.\., 2\) is due"),
        (lambda: ppo.nn.Normalizer(1).update(np.array([np.nan])), "nothing was updated"),
        (lambda: ppo.nn.ValueHead(2)(torch.zeros(4, 3, 2)), r"ValueHead got .*\(rows, 2\)"),
        (lambda: ppo.nn.ActionHead(spaces.Discrete(2), 4), "holds no fixed-size array"),
        (lambda: ppo.nn.Encoder(box(0, 1, (3,)))(np.zeros(3)), "a batch of"),
        (
            lambda: ppo.nn.ObservationNormalizer(box(0, 1, (1,))).update(np.array([[np.inf]])),
            "inf in observation",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


@pytest.mark.slow
def test_a_module_of_the_parts_exports_to_onnx_for_any_number_of_rows():
    import onnxruntime

    class Deployed(Mine):
        def forward(self, states):
            return self.act(states, noise=states.new_zeros(states.shape[0], 2))["a"]

    actions, states = ACTION_SPACES["box"], torch.randn(5, 3)
    policy = Deployed(OBSERVATION_SPACES["vector"], actions).eval()
    policy.actor = ppo.nn.ActionHead(64, actions, distribution="beta")
    rows = {0: torch.export.Dim("rows")}
    program = torch.onnx.export(policy, (states[:2],), dynamic_shapes=(rows,), dynamo=True)
    model = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    assert np.allclose(model.run(None, {"states": states.numpy()})[0], policy(states), atol=1e-6)


@pytest.mark.slow
def test_a_bare_import_reaches_the_parts_and_loads_torch_only_then():
    code = "import ppo, sys; print('torch' in sys.modules, *ppo.nn.__all__)"
    assert finish(start("-c", code))[1].split() == ["False", *ppo.nn.__all__]
