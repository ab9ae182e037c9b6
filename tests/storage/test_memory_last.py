"""Stored policies have their LSTM after the last layer. New ones' weights have the same shapes."""

import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT, box
from gymnasium import spaces

import ppo
from ppo.storage.archive import read_archive, write_archive

pytestmark = pytest.mark.usefixtures("no_curve")
SPACES = box(-1, 1, (4,)), spaces.Discrete(2)


class Remembering(ppo.ActorCritic):
    def __init__(self, observation_space, action_space, **shape):
        super().__init__(observation_space, action_space, hidden=[4, 4], recurrent=True, **shape)


def scores(policy):
    out = policy.act(torch.ones(1, 4), torch.zeros(1, dtype=torch.long))
    return out["log_pi_a"].item(), out["v"].item()


def test_a_released_run_keeps_its_shape():
    shutil.copytree(ROOT / "tests/fixtures/memory-v2", "run")
    assert scores(ppo.load("run")) == pytest.approx((-0.697687, 5.313787), abs=1e-5)
    assert ppo.train(resume="run", quiet=True).config.memory_last
    further = ppo.train(init_from="run", steps=8, rollout_length=1, workers=0, quiet=True)
    assert further.config.memory_last and further.policy.trunks[0].before_lstm == 2


def test_a_class_that_was_saved_without_the_setting_keeps_its_shape():
    made = {"policy": Remembering, "policy_kwargs": {"memory_last": True}}
    run = ppo.train("CartPole-v1", **made, steps=16, rollout_length=2, workers=0, quiet=True)
    content = read_archive(run.dir / "last.safetensors", "checkpoint")
    del content["policy"]["kwargs"]["memory_last"], content["architecture"]["memory_last"]
    write_archive(Path("old.safetensors"), "checkpoint", content)
    assert scores(ppo.load("old.safetensors", trust=True)) == scores(run.policy)


def test_neither_shape_loads_the_others_weights():
    shapes = [Remembering(*SPACES, memory_last=is_last) for is_last in (False, True)]
    for ours, other in (shapes, shapes[::-1]):
        with pytest.raises(RuntimeError, match="unless_memory_last"):
            ours.load_state_dict(other.state_dict())


def test_the_lstm_is_as_wide_as_the_layer_before_it():
    sizes = [
        ppo.ActorCritic(*SPACES, recurrent=True, **shape).memory_size
        for shape in ({"hidden": [3, 5]}, {"hidden": [3, 5], "memory_last": True}, {"hidden": [7]})
    ]
    assert sizes == [6, 10, 14]
    with pytest.raises(ppo.InputError, match="set recurrent"):
        ppo.ActorCritic(*SPACES, memory_last=True)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_layer_that_is_added_later_is_used(recurrent):
    policy = ppo.ActorCritic(*SPACES, hidden=[4, 4], recurrent=recurrent, seed=0)
    policy.trunks[0].layers.append(added := torch.nn.Linear(4, 4))
    policy.act(torch.ones(1, 4))["log_pi_a"].sum().backward()
    assert added.weight.grad is not None
