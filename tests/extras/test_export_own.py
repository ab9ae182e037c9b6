"""A module of the user's as ONNX, held to its `predict`."""

import numpy as np
import pytest
import toys
from conftest import SMALL
from gymnasium import spaces
from owncode import Normalizing, Remembering, named

import ppo
from ppo.cli import export

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.usefixtures("no_curve"), pytest.mark.slow]


def run_model(**inputs):
    return onnxruntime.InferenceSession("policy.onnx").run(None, inputs)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_module_that_samples_with_torchs_distributions(env):
    run = ppo.train(env, policy=Normalizing, steps=128, **SMALL)
    export.main("export", [str(run.dir), "--policy", named("Normalizing")])
    obs = np.random.default_rng(0).normal(0, 3, (50, *run.envs.observation_space.shape))
    (actions,) = run_model(observation=obs.astype(np.float32))
    assert np.allclose(actions, run.policy.predict(obs), atol=1e-5) and actions.std() > 0


def test_a_module_with_masks_and_memory():
    settings = SMALL | {"lr": 0.05, "gamma": 0}
    ppo.export(
        ppo.train(toys.MaskedRecall, policy=Remembering, steps=1000, **settings).policy,
        "policy.onnx",
    )
    signs, mask = np.array([[1], [-1], [1]], np.float32), np.array([[True, True, False]] * 3)
    _, memory = run_model(observation=signs, mask=mask, memory=0 * signs)
    assert run_model(observation=0 * signs, mask=mask, memory=memory)[0].tolist() == [1, 0, 1]


def test_a_mask_in_the_observation_needs_no_input_of_its_own():
    pair = spaces.Dict(action_mask=spaces.MultiBinary(3)), spaces.Discrete(3)
    run = ppo.train(lambda: toys.Spaced(*pair), steps=64, **SMALL)
    ppo.export(run.policy, "policy.onnx")
    assert run_model(**{"observation.action_mask": np.eye(3, dtype=np.int8)})[0].tolist() == [
        0,
        1,
        2,
    ]
