"""`--device auto`, with a GPU in name only."""

import pytest
import toys
from conftest import SMALL
from devices import PretendGpu
from sims import Walks

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")


@pytest.mark.parametrize("has_gpu", [False, True])
@pytest.mark.parametrize(
    ("env", "settings", "pays"),
    [(toys.Match, {}, False), (toys.Picture, {}, True), (toys.Match, {"hidden": [1024] * 2}, True)],
)
def test_a_gpu_is_taken_only_where_it_pays(monkeypatch, has_gpu, env, settings, pays):
    moves = []
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
    monkeypatch.setattr("ppo.runs.learner_setup.move", lambda _, device: moves.append(device))
    run = ppo.train(env, device="auto", pause_at=0, **SMALL, **settings)
    assert moves == [run.config.device] == ["cuda" if has_gpu and pays else "cpu"]


def test_a_resumed_run_keeps_its_device(monkeypatch, capsys):
    run = ppo.train(toys.Picture, device="auto", steps=128, pause_at=64, **SMALL)
    monkeypatch.setattr("ppo.runs.devices.fastest", lambda _: "cuda:99")
    assert ppo.train(resume=run.dir, device="auto", quiet=True).config.device == run.config.device
    assert "changed" not in capsys.readouterr().err


def test_a_simulator_is_made_on_the_gpu_and_the_policy_follows_it(monkeypatch):
    def make(num_envs, device="cpu"):
        return Walks(num_envs, device)

    quick = {name: value for name, value in SMALL.items() if name != "workers"} | {"steps": 64}
    monkeypatch.setattr("ppo.runs.env_setup.fastest", lambda _: "cuda")
    with PretendGpu():
        run = ppo.train(make, device="auto", **quick)
        assert run.config.device == "cuda" and run.policy.actor.weight.is_cuda
    assert ppo.train(Walks(4), device="auto", **quick).config.device == "cpu"
