"""`policy=` and `learner=`, with all that a run has."""

import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from conftest import SMALL, as_a_strangers, same_weights
from owncode import Bonus, Cautious, Plain, Remembering, named
from torch import nn

import ppo
from ppo import ActorCritic, InputError, RunError, train

pytestmark = pytest.mark.usefixtures("no_curve")
OWN = {"policy": named("Plain"), "learner": named("Cautious"), "callback": named("Bonus")}
SPACES = toys.Match.observation_space, toys.Match.action_space


def rows(run):
    return [repr({k: v for k, v in row.items() if "seconds" not in k}) for row in run.metrics]


def test_a_module_with_only_act_learns_and_predicts():
    settings = SMALL | {"lr": 0.02, "gamma": 0, "eval_episodes": 8}
    run = train(toys.Match, policy=Plain, steps=1500, **settings)
    assert isinstance(run.policy, Plain) and run.eval_return == 5
    for policy in (run.policy, ppo.load(run.dir, policy=Plain), ppo.load(run.dir, trust=True)):
        assert policy.predict([1.0]) == 1 and policy.predict([[-1.0], [1.0]]).tolist() == [0, 1]
        assert policy.trained_steps == 1536
    assert ppo.evaluate(run.dir, trust=True).mean == 5
    with pytest.raises(InputError, match="(?s)policy is code.*--trust"):
        ppo.load(as_a_strangers(run))
    with pytest.raises(InputError, match="don't fit the network"):
        ppo.load(run.dir, policy=Plain, policy_kwargs={"widths": (3,)})


def test_predict_gives_the_mean_within_bounds_or_else_samples():
    policy = train(toys.Slide, policy=Plain, steps=64, **SMALL).policy
    mean = policy.actor(policy.body(torch.tensor([0.5]))).item()
    assert policy.predict([0.5]).tolist() == [pytest.approx(mean)]
    drawn = policy.predict(np.full((500, 1), 0.5), deterministic=False)
    assert 0.3 < drawn.std() < 0.55 and np.abs(drawn).max() == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_own_code_resumes_bit_for_bit_and_leaves_the_callers_streams_alone(workers):
    settings = SMALL | OWN | {"steps": 320, "policy_kwargs": {"widths": (7,)}, "eval_every": 128}
    settings |= {"learner_kwargs": {"weight": 2.0}, "eval_episodes": 2}
    before = torch.get_rng_state()
    whole = train("CartPole-v1", **settings)
    assert torch.get_rng_state().equal(before)
    torch.rand(1), np.random.random()
    paused = train("CartPole-v1", pause_at=128, **settings | {"workers": workers})
    resumed = train(resume=paused.dir, quiet=True)
    assert same_weights(resumed.policy, whole.policy) and rows(resumed) == rows(whole)
    assert resumed.learner.level == whole.learner.level and resumed.learner.clip == 0.01
    assert {"loss_drift", "bonus", "eval_return"} <= set(whole.metrics.columns)
    other = train("CartPole-v1", **settings | {"seed": 1})
    assert not same_weights(other.policy, whole.policy)


def test_resuming_without_a_class_or_a_callback_is_refused_by_name():
    class Net(Plain):
        pass

    class Learner(Cautious):
        pass

    own = {"policy": Net, "learner": Learner, "callback": Bonus()}
    train(toys.Match, steps=128, pause_at=64, out="run", **SMALL | own)
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    for name, thing in {"policy": "Net", "learner": "Learner", "callback": "Bonus"}.items():
        rest = {key: value for key, value in own.items() if key != name}
        with pytest.raises(InputError, match=rf"(?s){thing}.*as `{name}`"):
            train(resume="run", **rest)
    for other in ({"policy": Plain}, {"learner": Cautious}, {"callback": print}):
        with pytest.raises(InputError, match="can't change|had the callback Bonus"):
            train(resume="run", **own | other)
    assert before == {file: file.read_bytes() for file in Path("run").iterdir()}
    assert train(resume="run", quiet=True, **own).steps == 128


@pytest.mark.parametrize("key", ["policy", "learner", "callback", "eval_env"])
def test_code_that_only_the_checkpoint_names_is_not_imported(key):
    Path("trap.py").write_text("from owncode import *\nfrom toys import Match")
    names = {"policy": "Plain", "learner": "Cautious", "callback": "Bonus", "eval_env": "Match"}
    settings = SMALL | {key: f"trap.py:{names[key]}", "eval_episodes": 1}
    run = train(toys.Match, steps=128, pause_at=64, **settings)
    (run.dir / "config.toml").unlink()
    with pytest.raises(InputError, match=f"{key} is code.*only if you name it"):
        train(toys.Match, resume=run.dir)


def test_a_module_already_made_is_trained_in_place_and_saved():
    module = Plain(*SPACES)
    before = module.actor.weight.clone()
    run = train(toys.Match, policy=module, steps=64, **SMALL)
    assert run.policy is module and not module.actor.weight.equal(before)
    ppo.save(module, "policy.safetensors")
    assert same_weights(ppo.load("policy.safetensors", policy=Plain), module)
    assert same_weights(ppo.load(run.dir, policy=Plain(*SPACES)), module)
    with pytest.raises(InputError, match="pass it again as `policy`"):
        ppo.load(run.dir, trust=True)
    with pytest.raises(InputError, match="observation_space and action_space"):
        ppo.save(Plain(*SPACES), "other.safetensors")


class Tempered(ActorCritic):
    def act(self, states, actions=None, **inputs):
        return super().act(-states, actions, **inputs)


def test_a_subclass_takes_the_networks_settings_and_is_scored_through_its_own_act():
    settings = SMALL | {"lr": 0.01, "gamma": 0, "eval_episodes": 8, "hidden": [9]}
    run = train(toys.Match, policy=Tempered, steps=1500, **settings)
    loaded = ppo.load(run.dir, policy=Tempered)
    assert run.eval_return == 5 and loaded.predict([1.0]) == 1 and loaded.actor.in_features == 9
    again = train(toys.Match, init_from=run, policy=Tempered, steps=64, **settings | {"lr": 0})
    assert again.eval_return == 5
    with pytest.raises(InputError, match="--policy again"):
        train(toys.Match, init_from=run.dir)


def test_masks_memory_and_any_state_of_a_module():
    settings = SMALL | {"lr": 0.05, "gamma": 0, "eval_episodes": 8}
    run = train(toys.MaskedRecall, policy=Remembering, steps=1000, **settings)
    policy = ppo.load(run.dir, policy=Remembering)
    assert run.eval_return == 5 and policy.note == ("kept", 1)
    for sign in (1, 0):
        policy.reset()
        assert [policy.predict([x], mask=[1, 1, 0]) for x in (2 * sign - 1, 0)] == [sign, sign]


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("v", lambda v: v.expand(-1, 2), r"returned v of shape \(4, 2\)"),
        ("v", lambda v: v * math.nan, "returned NaN or infinity in v"),
        ("v", lambda v: v.detach(), "returned v with no gradient"),
        ("log_pi_a", lambda p: p.detach(), "returned log_pi_a with no gradient"),
        ("log_pi_a", lambda p: p * math.nan, "returned NaN or infinity in log_pi_a"),
        ("ent", lambda e: e * math.nan, "returned NaN or infinity in ent"),
        ("ent", lambda e: None, "must return .* ent is missing"),
        ("a", lambda a: a + 7, "returned a wrong a"),
    ],
)
@pytest.mark.parametrize("compile_", ["off", pytest.param("auto", marks=pytest.mark.slow)])
def test_a_faulty_act_is_named_and_the_run_is_saved(key, change, message, compile_, monkeypatch):
    monkeypatch.setattr("ppo.runs.learner_setup.repays_exporting", lambda _: True)

    class Faulty(Plain):
        def act(self, states, actions=None):
            out = super().act(states, actions)
            return out | ({key: change(out[key])} if self.trained_steps else {})

    with pytest.raises((InputError, RunError), match=rf"(?s)Faulty.act\(\) {message}.*step 64"):
        train(toys.Match, policy=Faulty, out="run", compile=compile_, **SMALL)
    assert ppo.load("run", policy=Faulty).trained_steps == 64


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": Plain, "hidden": [8]}, "--hidden shapes the stock network"),
        ({"policy": Plain, "policy_kwargs": {"wdths": 1}}, "don't fit Plain"),
        ({"policy": lambda *_: nn.Linear(1, 1)}, "with act"),
        ({"policy_kwargs": {"widths": 1}}, "--policy-kwargs needs --policy"),
        ({"learner": Plain}, "subclass of ppo.PPO"),
        ({"learner": Cautious, "learner_kwargs": {"lr": 1}}, "lr is a setting of the run"),
        ({"callback": 3}, "callback must be"),
        ({"patience": 3}, "--patience needs --eval-every"),
        ({"init_from": Plain(*SPACES)}, "init_from must be a path"),
        ({"device": "mps"}, "float64"),
        ({"eval_every": 64, "eval_episodes": 1, "eval_env": "CartPole-v1"}, "observation space"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        train(toys.Match, out="run", steps=64, **SMALL | settings)
    assert not Path("run").exists()


def test_what_has_no_effect_is_said(capsys):
    first = train(toys.Slide, steps=64, **SMALL)
    train(toys.Slide, steps=64, init_from=first.dir, initial_std=0.1, **SMALL)
    assert "initial_std has no effect" in capsys.readouterr().err
    train(toys.Slide, steps=128, policy=Plain, noise_correlation=0.5, **SMALL)
    assert capsys.readouterr().err.count("noise_correlation has no effect") == 1


def test_a_module_with_act_can_be_scored_as_it_is():
    policy = Plain(*SPACES)
    with torch.no_grad():
        right = [
            policy.actor(policy.body(torch.tensor([x]))).argmax() == (x > 0) for x in (-1.0, 1.0)
        ]
    env = gym.wrappers.RecordEpisodeStatistics(toys.Match())
    expected = 0
    obs, _ = env.reset(seed=4)
    for _ in range(5):
        expected += right[int(obs[0] > 0)]
        obs = env.step(0)[0]
    assert ppo.evaluate(policy, toys.Match, 1, seed=4).mean == expected


@pytest.mark.slow
def test_seeds_and_tuning_take_own_code():
    settings = SMALL | OWN | {"steps": 128, "eval_episodes": 2}
    runs = train("CartPole-v1", seeds=3, **settings).runs
    alone = train("CartPole-v1", **settings | {"seed": 2})
    assert same_weights(ppo.load(runs[2].dir, trust=True), alone.policy)
    del settings["epochs"]
    found = ppo.tune("CartPole-v1", trials=2, check_seeds=1, **settings)
    assert "loss_drift" in train(config=found.config, quiet=True).metrics.columns
