"""The exported acting step, held to the policy's own `act`."""

import random
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import SMALL, box, finish, same_weights, start
from owncode import Plain
from scipy import stats
from torch import distributions, nn
from toys import Fragile

import ppo
from ppo.config.settings import Config
from ppo.engines.compiler import repays_exporting

pytestmark = [
    pytest.mark.usefixtures("no_curve"),
    pytest.mark.skipif(torch.__version__ < "2.10", reason="an older torch acts eagerly"),
]
FIELDS = "states", "actions", "log_probs_old", "values", "memory", "extras", "vals_last"
FIELDS += "final_values", "rewards"


@pytest.fixture
def exported(capsys):
    """No step may go on eagerly."""
    yield
    assert "eagerly" not in capsys.readouterr().err


def rollouts(env, make_policy, choice="on", n=4, length=6, between=(None,), compiler=None, **given):
    """One rollout, and another after each function `between`. Then the policy."""
    with ppo.parallelEnv(env, n, seed=0, **{"workers": 0} | given) as envs:
        torch.manual_seed(0)
        policy = make_policy(envs.observation_space, envs.action_space)
        compiler = compiler or ppo.PPO(policy, compile=choice).compiler
        collect = partial(ppo.collect_trajectories, envs, policy, length, compiler=compiler)
        found = [collect()]
        for change in between:
            if change:
                change(policy)
            found.append(collect())
    return *found, policy


def assert_same(found, expected, **tolerance):
    for name in FIELDS:
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), **tolerance)


def assert_scored_as_by(policy, rollout):
    with torch.no_grad():
        out = policy.eval().act(rollout.states, rollout.actions)
    torch.testing.assert_close(rollout.log_probs_old, out["log_pi_a"], atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(rollout.values.ravel(), out["v"].ravel(), atol=1e-4)


def remembering(*spaces):
    policy = ppo.ActorCritic(*spaces, hidden=[8], recurrent=True, seed=0)
    nn.init.normal_(policy.critic.weight, generator=torch.Generator().manual_seed(0))
    return policy


@torch.no_grad()
def shake(policy):
    generator = torch.Generator().manual_seed(1)
    for weight in policy.parameters():
        weight += 0.1 * torch.randn(weight.shape, generator=generator)


def test_masks_memory_and_new_weights_give_the_plain_loops_rollouts(exported):
    collect = partial(rollouts, "Taxi-v4", remembering, n=6, between=[shake], max_episode_steps=4)
    for found, expected in zip(collect("on")[:2], collect("off")[:2], strict=True):
        assert_same(found, expected, atol=1e-5, rtol=1e-5)


class Remembering(Plain):
    memory_size = 2

    def act(self, states, actions=None, memory=None, starts=None):
        out = super().act(states + memory[:, :1], actions)
        return out | {"memory": 0.5 * memory + states[:, :2].tanh(), "seen": states, "note": "text"}


def test_the_rollouts_are_the_same_for_any_number_of_workers(exported):
    compiler = ppo.PPO(Plain(box(0, 1, (1,)), box(0, 1, (1,))), compile="on").compiler
    collect = partial(rollouts, "Pendulum-v1", Remembering, n=7, compiler=compiler)
    _, alone, _ = collect(max_episode_steps=5)
    _, parted, _ = collect(max_episode_steps=5, workers=3)
    assert_same(parted, alone, atol=0, rtol=0)
    assert alone.extras["seen"].equal(alone.states) and alone.memory.any()


class Still(gym.Env):
    observation_space, action_space = box(-1, 1, (1,)), box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}


class Gambler(Plain):
    def act(self, states, actions=None):
        zero, chances = states[:, 0], (states + 1) * torch.tensor([0.1, 0.0, 0.3, 0.6])
        return super().act(states, actions) | {
            "features": None,
            "normal": distributions.Normal(zero + 1, 2.0).sample(),
            "randn": torch.randn_like(zero),
            "randn again": torch.randn_like(zero),
            "rand": torch.rand(len(zero)),
            "uniform": distributions.Uniform(zero - 3, zero + 1).sample(),
            "coin": distributions.Bernoulli(zero + 0.2).sample(),
            "choice": distributions.Categorical(chances).sample(),
            "gumbel": nn.functional.gumbel_softmax(chances.log(), hard=True).argmax(1),
            "die": torch.randint(1, 5, zero.shape),
        }


@pytest.mark.slow
def test_each_draw_has_its_distribution_and_is_independent_of_all_others(exported):
    first, second, _ = rollouts(Still, Gambler, n=8, length=500)
    drawn = {name: values.double().numpy() for name, values in first.extras.items()}
    laws = {"normal": stats.norm(1, 2), "randn": stats.norm(), "rand": stats.uniform()}
    for name, law in (laws | {"uniform": stats.uniform(-3, 4)}).items():
        assert stats.kstest(drawn[name], law.cdf).pvalue > 1e-3
    shares = {"coin": [0.8, 0.2], "choice": [0.1, 0, 0.3, 0.6], "die": [0, 0.25, 0.25, 0.25, 0.25]}
    for name, due in (shares | {"gumbel": shares["choice"]}).items():
        assert np.bincount(drawn[name].astype(int)) / 4000 == pytest.approx(due, abs=0.025)
    assert not (drawn["choice"] == 1).any()
    kinds = [*drawn.values(), second.extras["randn"].numpy()]
    for columns, most in ((kinds, 0.06), (drawn["randn"].reshape(500, 8).T, 0.16)):
        assert np.abs(np.corrcoef(columns) - np.eye(len(columns))).max() < most


class Scaled(Plain):
    """Also edits its input, has dropout, and leaves what it computed on itself."""

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.body.append(nn.Dropout(0.5))
        self.hidden = SimpleNamespace(scale=1.0, shift=torch.zeros(()))

    def act(self, states, actions=None):
        states = states.clone() if actions is not None else states
        states *= self.hidden.scale
        self.latest = distributions.Normal(states, 1.0)
        return super().act(states + self.hidden.shift, actions)


@pytest.mark.slow
def test_a_value_that_is_changed_anywhere_takes_effect_in_the_next_rollout(capsys):
    with ppo.parallelEnv("Pendulum-v1", 4, seed=0, workers=0) as envs:
        policy = Scaled(envs.observation_space, envs.action_space)
        compiler = ppo.PPO(policy, compile="on").compiler
        for scale, shift in [(1.0, 0), (2.0, 0), (2.0, 1), (1.0, 0), (3.0, 0)]:
            assert "eagerly" not in capsys.readouterr().err
            policy.hidden.scale = scale
            policy.hidden.shift.fill_(shift)
            assert_scored_as_by(policy, ppo.collect_trajectories(envs, policy, compiler=compiler))
    assert "since a value that it reads keeps changing" in capsys.readouterr().err


def with_habit(habit):
    class Habitual(Plain):
        def __init__(self, *spaces):
            super().__init__(*spaces)
            self.register_buffer("total", torch.zeros(2))
            self.mean, self.calls, self.seen = torch.zeros(()), 0, []
            self.hidden, self.generator = SimpleNamespace(calls=0), torch.Generator()

        def act(self, states, actions=None):
            habit(self, states)
            return super().act(states, actions)

    return Habitual


def count_out_of_sight(self, states):
    self.hidden.calls += 1
    return states * self.hidden.calls


HABITS = {
    "reads a tensor's value": lambda self, states: bool(states.sum() > 0),
    "changes a tensor of its own": lambda self, states: self.total[0].add_(states.sum()),
    "changes Habitual.mean": lambda self, states: setattr(self, "mean", self.mean + states.mean()),
    "changes Habitual.calls": lambda self, states: setattr(self, "calls", self.calls + 1),
    "changes Habitual.seen": lambda self, states: self.seen.append(states),
    "changes the state of random": lambda self, states: random.random(),
    "generator of its own": lambda self, states: torch.rand(1, generator=self.generator),
    "keeps changing": count_out_of_sight,
}


@pytest.mark.parametrize("reason", HABITS)
def test_what_a_graph_would_leave_out_runs_eagerly_and_says_why_once(reason, capsys):
    collect = partial(rollouts, "CartPole-v1", with_habit(HABITS[reason]))
    (*_, found, tried), (*_, expected, eager) = collect("on"), collect("off")
    (note,) = capsys.readouterr().err.splitlines()
    assert "the acting step runs eagerly" in note and reason in note
    assert_same(found, expected)
    assert same_weights(tried, eager) and (tried.mean, tried.calls) == (eager.mean, eager.calls)


@pytest.mark.parametrize(
    ("limit", "backend", "reason"),
    [("MOST_WEIGHTS", "subprocess", "too large"), ("THREADED_WEIGHTS", "native", "threads")],
)
def test_a_large_network_acts_in_torch(limit, backend, reason, monkeypatch, capsys):
    monkeypatch.setattr(f"ppo.accel.onnx.acting.{limit}", 10)
    rollouts("CartPole-v1", Plain, backend=backend, workers=None if backend == "native" else 0)
    assert reason in capsys.readouterr().err


def test_auto_goes_by_the_settings():
    assert repays_exporting(Config())
    assert not repays_exporting(Config(steps=4096))
    assert not repays_exporting(Config(rollout_length=8))


def test_a_hook_runs_at_every_step(capsys):
    def make(*spaces):
        (policy := Plain(*spaces)).critic.register_forward_hook(lambda *_: calls.append(None))
        return policy

    calls = []
    rollouts("Pendulum-v1", make, length=10)
    assert len(calls) >= 20 and "since the policy has hooks" in capsys.readouterr().err


@pytest.mark.slow
def test_an_operator_that_onnx_lacks_is_named_in_one_line(capsys):
    class Exotic(Plain):
        def act(self, states, actions=None):
            return super().act(distributions.Gamma(states.abs() + 1, 1.0).sample(), actions)

    rollouts("Pendulum-v1", Exotic)
    (note,) = capsys.readouterr().err.splitlines()
    assert "it can't be exported" in note and "gamma" in note


class Treacherous(Plain):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.register_buffer("error", torch.zeros(()))

    def act(self, states, actions=None):
        return super().act(states + self.error * torch.compiler.is_exporting(), actions)


@pytest.mark.slow
def test_a_rollout_from_a_graph_that_comes_to_differ_is_scored_again(capsys):
    _, *later, policy = rollouts(
        "Pendulum-v1", Treacherous, between=[lambda p: p.error.add_(1)] * 2
    )
    for rollout in later:
        assert_scored_as_by(policy, rollout)
    assert capsys.readouterr().err.count("its exported graph gave other results") == 1


@pytest.mark.slow
def test_a_graph_that_differs_only_far_out_is_found(capsys):
    class Imprecise(Plain):
        def act(self, states, actions=None):
            out = super().act(states, actions)
            is_far = (out["log_pi_a"] < -4) * torch.compiler.is_exporting()
            return out | {"log_pi_a": out["log_pi_a"] - is_far.float()}

    rollout, policy = rollouts("Pendulum-v1", Imprecise, length=300, between=())
    assert 0 < (rollout.log_probs_old < -4).sum() < 30
    assert_scored_as_by(policy, rollout)
    assert "its exported graph gave other results" in capsys.readouterr().err


@pytest.mark.slow
def test_a_graph_that_differs_at_once_never_acts(capsys):
    def make(*spaces):
        (policy := Treacherous(*spaces)).error.add_(1)
        return policy

    found, *_, policy = rollouts("Pendulum-v1", make)
    assert_scored_as_by(policy, found)
    assert "its exported graph gave other results" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out, late: out | {"v": out["v"][:, 0] + (-late).sqrt()}, "NaN or infinity in v"),
        (lambda out, late: out | {"a": out["a"] + 2 * late.long()}, "outside Discrete"),
    ],
)
def test_a_wrong_result_is_named(spoil, message):
    class Spoiled(Plain):
        def act(self, states, actions=None):
            return spoil(super().act(states, actions), (states[:, 2].abs() > 0.1).float())

    with pytest.raises((ppo.RunError, ppo.InputError), match=rf"Spoiled.act\(\) .*{message}"):
        rollouts("CartPole-v1", Spoiled, length=50, between=())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.MultiheadAttention])
def test_torchs_larger_layers_are_exported(kind, exported):
    class Reading(Plain):
        def __init__(self, *spaces):
            super().__init__(*spaces)
            self.reader = kind(2, 2, batch_first=True)

        def act(self, states, actions=None):
            pairs = [states.view(-1, 2, 2)] * (3 if kind is nn.MultiheadAttention else 1)
            return super().act(self.reader(*pairs)[0].flatten(1), actions)

    _, rollout, policy = rollouts("CartPole-v1", Reading, between=[shake])
    assert_scored_as_by(policy, rollout)


@pytest.mark.slow
@pytest.mark.parametrize("doomed", [[True, False], [True, True]])
def test_a_lost_workers_memory_is_cleared(doomed, exported):
    with ppo.parallelEnv(Fragile, 2, seed=0, workers=2, max_restarts=2) as envs:
        policy = remembering(envs.observation_space, envs.action_space)
        compiler = ppo.PPO(policy, compile="on").compiler
        collect = partial(ppo.collect_trajectories, envs, policy, 3, compiler=compiler)
        collect()
        envs.set_attr("is_doomed", doomed)
        envs.stepper._crew.attributes.clear()  # or the new copies would be doomed too
        assert (~collect().valid).all(0).tolist() == doomed
        assert (~collect().memory[:2].any(1)).tolist() == doomed


@pytest.mark.slow
def test_a_resumed_run_keeps_its_choice_and_ends_the_same(monkeypatch, exported):
    keywords = SMALL | {"policy": Plain, "steps": 256}
    with monkeypatch.context() as patch:
        patch.setattr("ppo.runs.learner_setup.repays_exporting", lambda _: True)
        whole = ppo.train("Pendulum-v1", **keywords)
        paused = ppo.train("Pendulum-v1", pause_at=128, **keywords)
    resumed = ppo.train(resume=paused.dir, policy=Plain, workers=2, quiet=True)
    assert same_weights(whole.policy, resumed.policy)
    assert not same_weights(whole.policy, ppo.train("Pendulum-v1", **keywords).policy)


def test_the_runtime_is_loaded_without_torch_and_without_telemetry():
    program = (
        "import os, sys; del os.environ['ORT_DISABLE_TELEMETRY']; import ppo.accel.onnx.actor;"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], {'torch', 'onnxruntime'} & set(sys.modules))"
    )
    assert finish(start("-c", program))[1] == "1 set()\n"
