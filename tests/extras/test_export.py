"""An exported model does what `predict` does."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from conftest import ACTION_SPACES, OBSERVATION_SPACES, ROOT, box, finish, start
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import nn

import ppo
from ppo import InputError
from ppo.utils.nested import pick, walk

PLAY = """
import sys
sys.modules["torch"] = sys.modules["ppo"] = None  # so that importing them would fail
import gymnasium, onnxruntime
model, env = onnxruntime.InferenceSession("out/policy.onnx"), gymnasium.make("CartPole-v1")
for seed in range(3):
    (obs, _), steps, done = env.reset(seed=seed), 0, False
    while not done:
        obs, _, *ends, _ = env.step(model.run(["action"], {"observation": obs[None]})[0][0])
        steps, done = steps + 1, any(ends)
    print(steps)
"""


def named_leaves(root, space, batch):
    paths = [path for path, _ in walk(space)]
    return {".".join([root, *map(str, path)]): pick(batch, root, path) for path in paths}


@pytest.mark.slow
def test_it_solves_cartpole_in_a_process_without_torch():
    from ppo.cli import export

    export.main("ppo", [str(ROOT / "checkpoints/cartpole.safetensors"), "--out", "out/policy.onnx"])
    status, output, errors = finish(start("-c", PLAY))
    assert (status, output.split()) == (0, ["500"] * 3), errors
    assert str(ROOT).encode() not in open("out/policy.onnx", "rb").read()  # noqa: SIM115


@pytest.mark.slow
def test_every_space_with_masks_and_memory_matches_predict_over_steps():
    observations = spaces.Dict(OBSERVATION_SPACES | {"image": box(0, 255, (9, 10, 3), np.uint8)})
    actions = spaces.Dict(ACTION_SPACES)
    policy = ppo.ActorCritic(observations, actions, hidden=(8,), recurrent=True, seed=0)
    torch.manual_seed(0)
    policy.actor.weight.data.normal_()  # so that actions vary, and some pass their bounds
    policy.provenance.needs_mask, rng = True, np.random.default_rng(0)
    batches = batch_space(observations, 7)
    batches.seed(0)
    policy.update_normalizers(batches.sample(), np.zeros(7))
    model = onnxruntime.InferenceSession(ppo.export(policy, "policy.onnx"))
    memory, names = (
        np.zeros((7, policy.memory_size), np.float32),
        [o.name for o in model.get_outputs()],
    )
    for _ in range(4):
        obs, mask = batches.sample(), rng.random((7, policy.action_layout.mask_size)) < 0.9
        mask |= ~policy.action_layout.has_choice(mask)[:, None]
        given = named_leaves("observation", observations, obs) | {"mask": mask, "memory": memory}
        found = dict(zip(names, model.run(None, given), strict=True))
        memory = found.pop("next_memory")
        expected = named_leaves("action", actions, policy.predict(obs, mask=mask))
        assert found.keys() == expected.keys()
        for (name, values), (_, leaf) in zip(expected.items(), walk(actions), strict=True):
            assert found[name].dtype == values.dtype
            assert np.allclose(found[name], values, rtol=1e-4, atol=1e-4), name
            assert all(leaf.contains(found[name][i, ...]) for i in range(7)), name


@pytest.mark.slow
def test_a_custom_encoder_is_exported_with_the_policy():
    env = gym.make("Pendulum-v1")
    pair = env.observation_space, env.action_space
    policy = ppo.ActorCritic(*pair, encoder=nn.Sequential(nn.Linear(3, 5), nn.ReLU()), seed=0)
    model = onnxruntime.InferenceSession(ppo.export(policy, "policy.onnx"))
    obs = env.reset(seed=0)[0][None]
    assert model.run(None, {"observation": obs})[0] == pytest.approx(policy.predict(obs), abs=1e-6)


class Logarithm(nn.Module):
    def forward(self, x):
        return x.log()


class Counting(nn.Module):
    """A model keeps the count at which it was traced."""

    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return x + Counting.calls


@pytest.mark.slow
def test_a_model_is_checked_inside_the_observation_space():
    space = box([0, 20, 3, 1e-3], [np.inf, 90, 3, 2e-3])
    policy = ppo.ActorCritic(space, box(-1, 1, (2,)), encoder=Logarithm, raw_observations=True)
    model = onnxruntime.InferenceSession(ppo.export(policy, "policy.onnx"))
    obs = space.sample()[None]
    assert model.run(None, {"observation": obs})[0] == pytest.approx(policy.predict(obs), abs=1e-6)


@pytest.mark.slow
def test_a_wrong_model_is_refused_with_what_differed():
    policy = ppo.ActorCritic(box(-1, 1, (3,)), box(-1, 1, (20,)), encoder=Counting, hidden=())
    policy.actor.weight.data[:] = 0
    policy.actor.weight.data[7] = 0.01  # so one number of twenty is wrong
    message = r"action differs .* 33 of 33 inputs, by up to .*\nFor observation \[.*\] it gives"
    with pytest.raises(ppo.RunError, match=message):
        ppo.export(policy, "policy.onnx")
    assert not Path("policy.onnx").exists()


def test_a_wrong_name_or_a_planner_is_refused():
    with pytest.raises(InputError, match="ends in .onnx"):
        ppo.export(ROOT / "checkpoints/cartpole.safetensors", "last.safetensors")
    with pytest.raises(InputError, match="not MPCPolicy"):
        ppo.export(ROOT / "tests/fixtures/planner-v1.safetensors", "policy.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"distribution": "beta"}, {"distribution": "squashed", "recurrent": True}]
)
def test_the_model_has_the_networks_settings_and_needs_no_key_of_the_critics(settings):
    image = box(0, 255, (9, 10, 3), np.uint8)
    seen = {"far": box(20, 90, (2,)), "near": box(-1, 1, (3,)), "camera": image}
    secret = {"level": spaces.Discrete(3, start=2), "map": image, "force": box(0, 9, (2,))}
    space = spaces.Dict(**secret, **seen)
    settings = settings | {"activation": "elu", "layer_norm": True, "critic_hidden": 5}
    settings |= {"critic_only": list(secret), "raw_observations": ["far", "camera"]}
    policy = ppo.ActorCritic(space, ACTION_SPACES["box"], hidden=8, seed=0, **settings)
    policy.actor.weight.data *= 100
    obs = batch_space(space, 7).sample()
    policy.update_normalizers(obs, np.zeros(7))
    model = onnxruntime.InferenceSession(ppo.export(policy, "policy.onnx"))
    given = {f"observation.{key}": obs[key] for key in seen}
    given |= {"memory": np.zeros((7, policy.memory_size), np.float32)} if policy.memory_size else {}
    assert [port.name for port in model.get_inputs()] == list(given)
    assert np.allclose(model.run(["action"], given)[0], policy.predict(obs), atol=1e-4)
