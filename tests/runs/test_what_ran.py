"""config.toml and the checkpoint describe the run that there was."""

import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, SMALL, same_weights
from owncode import Around, Plain

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
OBSERVATIONS = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


@dataclass(frozen=True)
class Options:
    gain: float = 1.0


class Scaled(torch.nn.Module):
    def __init__(self, observation_space, action_space, scale=1.0):
        super().__init__()
        self.head, self.value = ppo.nn.ActionHead(3, action_space), torch.nn.Linear(3, 1)
        self.scale, self.shift, self.options = scale, torch.zeros(3), Options()
        self.bend, self.squash = torch.nn.LeakyReLU(), torch.tanh

    def act(self, states, actions=None):
        x = self.bend(self.squash(states) * self.scale * self.options.gain + self.shift)
        return self.head(x, actions) | {"v": self.value(x)}


def train(env="Pendulum-v1", **settings):
    return ppo.train(env, **{"steps": 128, "compile": "off"} | SMALL | settings)


def written(run):
    return tomllib.loads((run.dir / "config.toml").read_text())


def test_the_defaults_of_the_task_are_shown_and_repeat_the_run():
    run = train()
    assert written(run)["gamma"] == run.config.gamma == run.learner.gamma != 0.995
    assert same_weights(ppo.train(config=run.dir / "config.toml", quiet=True).policy, run.policy)


def test_a_released_runs_settings_still_train_with_adam():
    run = train(config=ROOT / "tests/fixtures/horizon-v2/config.toml")
    assert (run.config.muon, run.config.free_std, run.config.gamma) == (False, 0, 0.99)


def test_a_file_that_asks_for_a_measured_horizon_opens_and_is_told(capsys):
    Path("mine.toml").write_text("auto-horizon = true\ngae_lambda = 0.5\n")
    config = train(config="mine.toml").config
    assert (config.gamma, config.gae_lambda, config.muon) == (0.99, 0.5, True)
    assert "auto_horizon is no longer a setting" in capsys.readouterr().err


def test_a_run_that_was_fading_its_noise_resumes_and_is_told(capsys):
    shutil.copytree(ROOT / "tests/fixtures/fade-v3", "run")
    run = ppo.train(resume="run", quiet=True)
    assert run.steps == 1024 and "final_noise" not in written(run)
    assert "final_noise is no longer a setting" in capsys.readouterr().err


def test_settings_that_did_not_run_are_not_shown():
    run = train(policy=Plain)
    assert not written(run).keys() & {"hidden", "activation", "initial_std", "members", "pool_size"}
    assert same_weights(ppo.train(config=run.dir / "config.toml", quiet=True).policy, run.policy)
    assert not written(train("CartPole-v1")).keys() & {"initial_std", "min_std", "distribution"}


def test_init_from_keeps_the_horizon_and_the_floor_unless_given():
    first, names = train(), ("gamma", "gae_lambda", "min_std")
    second = train(init_from=first.dir)
    assert [second.config[name] for name in names] == [first.config[name] for name in names]
    third = train(init_from=first.dir, gamma=0.5, min_std=None)
    assert (third.learner.gamma, third.learner.min_std) == (0.5, None)


def test_a_released_run_shows_the_horizon_that_it_had_measured():
    shutil.copytree(ROOT / "tests/fixtures/horizon-v2", "run")
    assert tomllib.loads(Path("run/config.toml").read_text())["gamma"] == 0.995
    assert train(init_from="run").learner.gamma == 0.99
    run = ppo.train(resume="run", quiet=True)
    assert written(run)["gamma"] == run.learner.gamma == 0.99
    assert not run.learner.muon and not hasattr(run.learner, "auto_horizon")


CHANGES = {
    "number": lambda policy: setattr(policy, "scale", 30.0),
    "tensor, in place": lambda policy: policy.shift.add_(2),
    "of a layer": lambda policy: setattr(policy.bend, "negative_slope", 9.0),
    "record": lambda policy: setattr(policy, "options", Options(20.0)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_what_a_callback_changes_in_the_policy_is_kept(change):
    def once(run):
        if run.steps == 64:
            change(run.policy)

    whole = train(policy=Scaled, callback=once)
    loaded = ppo.load(whole.dir)
    assert np.array_equal(loaded.predict(OBSERVATIONS), whole.policy.predict(OBSERVATIONS))
    paused = train(policy=Scaled, callback=once, pause_at=64)
    assert same_weights(ppo.train(resume=paused.dir, callback=once).policy, whole.policy)
    assert ppo.load(whole.dir, policy_kwargs={"scale": 5}).scale == 5


def test_what_cannot_be_kept_is_refused_by_name():
    with pytest.raises(ppo.InputError, match=r"run\.policy\.squash"):
        train(policy=Scaled, callback=lambda run: setattr(run.policy, "squash", torch.sin))


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"cut")])
def test_a_damaged_last_offers_an_intact_policy(damage):
    train(out="run", keep_every=64)
    damage(Path("run/last.safetensors"))
    for call in (ppo.load, ppo.evaluate, lambda run: ppo.train(resume=run)):
        with pytest.raises(ppo.InputError, match="run/best.safetensors"):
            call("run")
    Path("run/best.safetensors").write_bytes(b"cut")
    with pytest.raises(ppo.InputError, match="--init-from .*run/step-128.safetensors"):
        ppo.train(resume="run")


def test_a_class_that_builds_on_the_stock_network_keeps_the_defaults_of_its_release():
    shutil.copytree(ROOT / "tests/fixtures/around-v2", "run")
    assert ppo.load("run", policy=Around).predict([1.0, 0, 0.5]) == pytest.approx(0.00551751)
    for run in (ppo.train(resume="run", quiet=True), train(policy=Around)):
        loaded = ppo.load(run.dir)
        assert np.array_equal(loaded.predict(OBSERVATIONS), run.policy.predict(OBSERVATIONS))


def test_resuming_names_what_a_callback_had_not_saved(capsys):
    class Counting(ppo.Callback):
        count = 0

        def on_update(self, run):
            self.count += 1

    train(callback=Counting, pause_at=64, out="run")
    ppo.train(resume="run", callback=Counting, quiet=True)
    assert "Counting.count had changed" in capsys.readouterr().err


def test_a_function_that_a_callback_gave_the_learner_is_asked_for_again():
    def clip(progress):
        return 0.1

    train(callback=lambda run: setattr(run.learner, "clip", clip), pause_at=64, out="run")
    with pytest.raises(ppo.InputError, match=r"run\.learner\.clip"):
        ppo.train(resume="run", quiet=True)
    assert ppo.train(resume="run", clip=clip, quiet=True).learner.scheduled.clip == 0.1
