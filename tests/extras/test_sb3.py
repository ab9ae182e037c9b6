"""Real models of Stable-Baselines3, against what its own `predict` gives."""

import base64
import json
import os
import pickle
import zipfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import SMALL, box, same_weights
from gymnasium import spaces
from torch import nn

import ppo
from ppo.spaces.serial import encode_space
from ppo.storage.checkpoint import describe_policy, write_checkpoint

sb3 = pytest.importorskip("stable_baselines3")
vec = pytest.importorskip("stable_baselines3.common.vec_env")
pytestmark = pytest.mark.usefixtures("no_curve")


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.age += 1
        return self.observation_space.sample(), 3.0 * self.age, self.age == 5, False, {}


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


VECTOR, CHOICE, TORQUES = box([-50, 2, 0], [90, 3, 0.1]), spaces.Discrete(3), box([-2, 0], [2, 5])
MIXED = spaces.Dict(z=VECTOR, k=spaces.Discrete(4), b=box(20, 40, (2,)))
APART = {"net_arch": {"pi": [8], "vf": [6, 5]}, "activation_fn": nn.ReLU}
SLIM = {"features_extractor_kwargs": {"features_dim": 16}}
# The policy, the spaces, its keywords, and those of a VecNormalize.
CASES = {
    "discrete": ("MlpPolicy", VECTOR, CHOICE, {}, None),
    "continuous": ("MlpPolicy", VECTOR, TORQUES, APART, None),
    "normalized discrete": ("MlpPolicy", VECTOR, CHOICE, {"activation_fn": nn.ELU}, {}),
    "normalized continuous": ("MlpPolicy", VECTOR, TORQUES, {"activation_fn": nn.SiLU}, {}),
    "tight clip": ("MlpPolicy", VECTOR, TORQUES, {}, {"clip_obs": 0.5}),
    "no clip": (
        "MultiInputPolicy",
        MIXED,
        CHOICE,
        {},
        {"clip_obs": np.inf, "norm_obs_keys": ["z"]},
    ),
    "linear": ("MlpPolicy", spaces.Discrete(5), spaces.MultiBinary(3), {"net_arch": []}, None),
    "choices": ("MlpPolicy", *map(spaces.MultiDiscrete, ([2, 3], [4, 2])), {}, None),
    "keys": ("MultiInputPolicy", MIXED, TORQUES, {}, {"norm_obs_keys": ["z"]}),
    "color": ("CnnPolicy", picture(40, 44, 3), CHOICE, {}, None),
    "stack": ("CnnPolicy", picture(4, 84, 84), TORQUES, SLIM | APART, {"norm_obs": False}),
    "two nets": (
        *("CnnPolicy", picture(36, 36, 1), TORQUES),
        *(SLIM | {"share_features_extractor": False}, None),
    ),
    "flat image": ("MlpPolicy", picture(9, 10, 3), CHOICE, {}, None),
    "image and keys": (
        *("MultiInputPolicy", spaces.Dict([*MIXED.items(), ("a", picture(36, 38, 3))]), TORQUES),
        *({}, {"norm_obs_keys": ["b", "z"]}),
    ),
}


def saved(kind, observations, actions, options, normalize, **settings):
    """Writes model.zip, with weights far enough from their start that each of them matters."""
    env = vec.DummyVecEnv([lambda: Noise(observations, actions)])
    normalizer = None if normalize is None else vec.VecNormalize(env, **normalize)
    settings |= {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "seed": 0, "device": "cpu"}
    model = sb3.PPO(kind, normalizer or env, policy_kwargs=dict(options), **settings).learn(16)
    with torch.no_grad():
        for name, weight in model.policy.named_parameters():
            is_head = name.startswith(("action_net", "log_std")) or "bias" in name
            weight += torch.randn_like(weight) * 0.05 * is_head
    model.save("model")
    if normalizer:
        normalizer.save("vecnormalize.pkl")
    return model, normalizer


def batch_of(space):
    rows = [space.sample() for _ in range(32)]
    if isinstance(space, spaces.Dict):
        return {key: np.stack([row[key] for row in rows]) for key in space}
    return np.stack(rows)


@pytest.mark.parametrize("case", CASES)
def test_actions_values_and_noise_are_the_models(case):
    model, normalizer = saved(*CASES[case])
    env = Noise(*CASES[case][1:3])
    obs = batch_of(env.observation_space)
    seen = normalizer.normalize_obs(obs) if normalizer else obs
    due = model.predict(seen, deterministic=True)[0]
    converted = ppo.from_sb3("model", env, normalizer and "vecnormalize.pkl")
    assert type(converted) is ppo.ActorCritic and converted.trained_steps == 16
    ppo.save(converted, "policy.safetensors")
    for policy in (converted, ppo.load("policy.safetensors"), ppo.load("model.zip")):
        np.testing.assert_allclose(policy.predict(obs), due, atol=1e-5, rtol=0)
    with torch.no_grad():
        actions = torch.as_tensor(due)
        theirs = model.policy.evaluate_actions(model.policy.obs_to_tensor(seen)[0], actions)
        ours = converted.act(obs, actions)
    values = normalizer.unnormalize_reward(theirs[0].numpy()) if normalizer else theirs[0]
    np.testing.assert_allclose(ours["v"], values[:, 0], atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(ours["log_pi_a"], theirs[1], atol=1e-4, rtol=1e-5)
    np.testing.assert_allclose(ours["ent"], theirs[2], atol=1e-5)


@pytest.mark.parametrize("case", ["normalized continuous", "continuous", "color"])
def test_a_zip_is_evaluated_trained_on_and_resumed(case):
    saved(*CASES[case])

    def make():
        return Noise(*CASES[case][1:3])

    assert ppo.evaluate("model.zip", make, 2).returns == [45, 45]
    start, obs = ppo.load("model.zip"), batch_of(CASES[case][1])
    run = ppo.train(make, init_from="model.zip", steps=128, pause_at=64, lr=0, out="run", **SMALL)
    # Only the statistics have moved, and by little.
    np.testing.assert_allclose(run.policy.predict(obs), start.predict(obs), atol=0.2)
    ppo.train(make, resume="run", lr=1e-3, quiet=True)
    trained = ppo.load("run")
    assert trained.trained_steps == 16 + 128 and not same_weights(trained, run.policy)


@pytest.mark.parametrize("clip", [2, 50])
def test_another_clip_holds_through_training(clip):
    model, normalizer = saved("MlpPolicy", VECTOR, TORQUES, {}, {"clip_obs": clip})
    far = normalizer.unnormalize_obs(np.random.default_rng(0).normal(0, 30, (32, 3)))
    due = model.predict(normalizer.normalize_obs(far), deterministic=True)[0]
    make = partial(Noise, VECTOR, TORQUES)
    ppo.train(make, init_from="model.zip", steps=128, pause_at=64, lr=0, out="run", **SMALL)
    ppo.train(make, resume="run", quiet=True)
    np.testing.assert_allclose(ppo.load("run").predict(far), due, atol=1e-4)


class Masked(Noise):
    """Allows the last value of each choice, and pays 1 a step for taking it."""

    def action_masks(self):
        sizes = [3] if self.action_space == CHOICE else [2, 2]
        return np.concatenate([np.arange(size) == size - 1 for size in sizes])

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(np.sum(action) == 2), *rest


@pytest.mark.parametrize("actions", [CHOICE, spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2)])
def test_a_maskable_model_and_its_zip_get_their_masks(actions):
    contrib = pytest.importorskip("sb3_contrib")
    make, obs = partial(Masked, box(-1, 1, (3,)), actions), batch_of(box(-1, 1, (3,)))
    model = contrib.MaskablePPO("MlpPolicy", make(), seed=0, device="cpu")
    model.save("model")
    for policy in (model, "model.zip"):
        assert ppo.evaluate(policy, make, 2).returns == [5, 5]
    masks = make().action_masks() | (np.random.default_rng(0).random((32, 1)) < 0.7)
    due = model.predict(obs, action_masks=masks, deterministic=True)[0]
    assert np.array_equal(ppo.load("model.zip").predict(obs, mask=masks), due)


def test_a_live_model_is_scored_through_its_normalizer():
    envs = vec.VecNormalize(vec.DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    model = sb3.PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, seed=0, device="cpu").learn(64)
    model.policy.action_net.weight.data *= 100
    model.save("model")
    envs.save("vecnormalize.pkl")
    settings = {"episodes": 1, "seed": 0, "max_episode_steps": 20}
    live, zipped = (ppo.evaluate(p, "Pendulum-v1", **settings).mean for p in (model, "model.zip"))
    assert live == pytest.approx(zipped, abs=1e-3)


def test_the_order_of_keys_is_the_environments():
    model, normalizer = saved(*CASES["keys"])
    turned = spaces.Dict(list(MIXED.items())[::-1])
    obs = batch_of(MIXED)
    due = model.predict(normalizer.normalize_obs(obs), deterministic=True)[0]
    found = ppo.from_sb3("model.zip", Noise(turned, TORQUES)).predict(obs)
    np.testing.assert_allclose(found, due, atol=1e-5)


def test_a_policy_converted_for_an_id_knows_its_environment():
    sb3.PPO("MlpPolicy", "CartPole-v1", device="cpu").save("model")
    ppo.save(ppo.from_sb3("model.zip", "CartPole-v1"), "ours.zip")  # any name does, as ever
    assert ppo.evaluate("ours.zip", episodes=1).env == "CartPole-v1"
    assert ppo.train(init_from="ours.zip", steps=64, **SMALL).config.env == "CartPole-v1"
    with pytest.raises(ppo.InputError, match="observation space is Box"):
        ppo.from_sb3("model.zip", "Pendulum-v1")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["two nets", "tight clip"])
def test_a_zip_is_exported(case):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, normalizer = saved(*CASES[case])
    obs = batch_of(CASES[case][1])
    session = onnxruntime.InferenceSession(ppo.export("model.zip", "model.onnx"))
    (found,) = session.run(None, {session.get_inputs()[0].name: obs})
    seen = normalizer.normalize_obs(obs) if normalizer else obs
    np.testing.assert_allclose(found, model.predict(seen, deterministic=True)[0], atol=1e-5)


class OwnExtractor(sb3.common.torch_layers.FlattenExtractor):
    pass


class OwnPolicy(sb3.common.policies.ActorCriticPolicy):
    pass


@pytest.mark.parametrize(
    ("named", "kind", "options", "normalize", "settings"),
    [
        ("use_sde", "MlpPolicy", {}, None, {"use_sde": True}),
        ("GELU", "MlpPolicy", {"activation_fn": nn.GELU}, None, {}),
        ("OwnExtractor", "MlpPolicy", {"features_extractor_class": OwnExtractor}, None, {}),
        ("test_sb3", OwnPolicy, {}, None, {}),
    ],
)
def test_what_has_no_exact_equal_is_refused_by_name(named, kind, options, normalize, settings):
    saved(kind, VECTOR, TORQUES, options, normalize, **settings)
    with pytest.raises(ppo.InputError, match=f"can't be converted: .*{named}"):
        ppo.load("model.zip")


def test_other_algorithms_pixel_statistics_and_other_zips_are_refused():
    sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1, device="cpu").save("dqn")
    saved("MlpPolicy", picture(9, 10, 3), CHOICE, {}, {})
    zipfile.ZipFile("empty.zip", "w").close()
    Path("text.zip").write_text("no")
    refusals = {
        "dqn": "dqn.policies",
        "model": "each pixel",
        "empty": "'data'",
        "text": "not a zip",
    }
    for name, reason in refusals.items():
        with pytest.raises(ppo.InputError, match=reason):
            ppo.load(f"{name}.zip")


def test_statistics_are_found_or_asked_for_and_never_left_out_unasked():
    saved(*CASES["normalized continuous"])
    env, due = Noise(VECTOR, TORQUES), ppo.load("model.zip")
    Path("Env-v0").mkdir()
    Path("vecnormalize.pkl").rename("Env-v0/vecnormalize.pkl")
    assert same_weights(ppo.load("model.zip"), due)
    Path("Env-v0/vecnormalize.pkl").rename("rl_vecnormalize_16_steps.pkl")
    with pytest.raises(ppo.InputError, match="trained inside a VecNormalize"):
        ppo.from_sb3("model.zip", env)
    assert not ppo.from_sb3("model.zip", env, normalizer=False).inputs.vector.count
    assert same_weights(ppo.load(Path("model.zip").rename("rl_16_steps.zip")), due)
    saved(*CASES["keys"])
    with pytest.raises(ppo.InputError, match="made for other observations"):
        ppo.from_sb3("rl_16_steps.zip", env, "vecnormalize.pkl")


@pytest.mark.parametrize("place", ["data", "policy.pth", "vecnormalize.pkl"])
def test_no_pickled_code_is_run(place):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    saved(*CASES["normalized discrete"])
    code = pickle.dumps(MakesAFolder(), 2)
    with zipfile.ZipFile("model.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(files["data"])
    data["action_space"][":serialized:"] = base64.b64encode(code).decode()
    if place in files:
        with zipfile.ZipFile("model.zip", "w") as archive:
            for name, content in (
                files | {place: json.dumps(data) if place == "data" else code}
            ).items():
                archive.writestr(name, content)
    else:
        Path(place).write_bytes(code)
    with pytest.raises(ppo.InputError, match="can't be read as"):
        ppo.load("model.zip")
    assert not Path("ran").exists()


def test_a_converted_file_cannot_ask_for_more_memory_than_its_weights_have():
    saved(*CASES["color"])
    content = describe_policy(ppo.load("model.zip"))
    content["architecture"]["encoder_kwargs"]["parts"][0]["features"] = 65_536
    content["observation_space"] = encode_space(picture(1000, 1000, 3))  # 246 GB of weights
    write_checkpoint(Path("forged.safetensors"), content)
    with pytest.raises(ppo.InputError, match="don't fit the network"):
        ppo.load("forged.safetensors")
