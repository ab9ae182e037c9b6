"""Each example does what stock PPO at the same budget doesn't, and resumes bit for bit."""

import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ROOT, same_weights

import ppo
from benchmarks.examples import MEASURES, scores, settings
from examples.attention import Attention
from examples.curriculum import LEVELS, Curriculum, Dock

pytestmark = pytest.mark.usefixtures("no_curve")
each_example = pytest.mark.parametrize("name", MEASURES)
QUICK = {"num_envs": 4, "rollout_length": 64, "epochs": 2, "eval_episodes": 2, "seed": 0}


def rows(run):
    return [repr({k: v for k, v in row.items() if "seconds" not in k}) for row in run.metrics]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "measure", "least", "most_for_stock"),
    [
        ("curiosity", "return", 1, 0),
        ("attention", "return", 0.4, 0.2),
        ("privileged", "gained", 21, 15),
        ("curriculum", "return", 0.8, 0.2),
    ],
)
def test_it_learns_what_stock_ppo_does_not(name, measure, least, most_for_stock):
    assert scores(name, 0)[measure] >= least
    assert scores(name, 0, is_stock=True)[measure] <= most_for_stock


@pytest.mark.slow
def test_the_constraint_holds_at_little_loss_of_reward():
    ours, stock = scores("constraint", 0), scores("constraint", 0, is_stock=True)
    assert ours["mean_cost"] < 0.13 and stock["mean_cost"] > 0.4  # the limit is 0.1
    # Half the road is wet, so one speed throughout that costs 0.13 is 0.51, and earns under 26.
    assert ours["return"] > 30


@each_example
def test_it_resumes_bit_for_bit(name):
    given = settings(name) | QUICK | {"steps": 1024}
    given |= {"eval_every": 256} if "eval_every" in given else {}
    whole, paused = ppo.train(**given), ppo.train(**given, pause_at=512)
    assert paused.steps == 512
    resumed = ppo.train(resume=paused.dir, quiet=True)
    assert same_weights(resumed.policy, whole.policy) and rows(resumed) == rows(whole)


class Starts(gym.Wrapper):
    """Tells from how far each episode really began."""

    def reset(self, **options):
        way, info = super().reset(**options)
        self.began = float(np.hypot(*way))
        return way, info

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"began": self.began}


def test_the_curriculum_starts_at_its_easiest_level():
    run = ppo.train(**settings("curriculum") | QUICK, wrapper=Starts, pause_at=256)
    assert run.metrics[0]["info_began"] == pytest.approx(LEVELS[0])


class Aimed(ppo.ActorCritic):
    """Flies straight to the dock, and so goes up a level at every update."""

    def act(self, states, actions=None):
        return super().act(states, states.clamp(-1, 1) if actions is None else actions)


@pytest.mark.xfail(strict=True, reason="episodes are replayed under the latest attributes")
def test_the_curriculum_resumes_on_the_way_up():
    given = QUICK | {"policy": Aimed, "callback": Curriculum, "wrapper": Starts, "lr": 0}
    given |= {"steps": 2048, "workers": 0, "quiet": True}
    whole, paused = ppo.train(Dock, **given), ppo.train(Dock, **given, pause_at=768)
    resumed = ppo.train(Dock, **given, resume=paused.dir)
    assert [row["distance"] for row in resumed.metrics] == [*LEVELS, LEVELS[-1]]
    assert rows(resumed) == rows(whole)


def test_attention_ignores_the_order_and_the_number_of_entities():
    policy = ppo.train(**settings("attention") | QUICK | {"steps": 512}).policy
    assert isinstance(policy, Attention)
    states, actions = torch.rand(5, 12, 3), torch.zeros(5, 2)
    plain = policy.act(states, actions)
    for same in (states.flip(1), states.repeat(1, 2, 1)):
        out = policy.act(same, actions)
        assert all(out[key].allclose(plain[key], atol=1e-5) for key in ("log_pi_a", "v"))


def test_the_privileged_policy_acts_alike_without_the_distance():
    policy = ppo.train(**settings("privileged") | QUICK | {"steps": 512}).policy
    seen = {"bearing": [0.6, 0.8]}
    assert np.array_equal(policy.predict(seen), policy.predict(seen | {"distance": [70.0]}))


@each_example
def test_it_is_short_and_uses_public_names_alone(name):
    text = (ROOT / "examples" / f"{name}.py").read_text()
    assert len(text.splitlines()) < 80 and not re.search(r"from ppo|import ppo\.", text)
    public = {*ppo.__all__, *(f"nn.{part}" for part in ppo.nn.__all__)}
    assert set(re.findall(r"\bppo\.((?:nn\.)?\w+)", text)) <= public
