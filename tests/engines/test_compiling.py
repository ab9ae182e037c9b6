"""The compiled steps, held to the eager ones."""

import copy
import random
import tomllib
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import SMALL, finish, same_weights, start
from owncode import Cautious, Plain
from torch import nn

import ppo
from ppo.config.settings import Config
from ppo.engines.compiler import repays_compiling
from ppo.networks import trunk

pytestmark = pytest.mark.usefixtures("no_curve")
SETTINGS = {"engine": "torch", "minibatch_size": 24, "epochs": 2, "seed": 0, "lr": 1e-2}


@pytest.fixture
def traced_only(monkeypatch):
    """Runs the traced graph as it is, which spares the C++ compiler's minute."""
    monkeypatch.setattr("ppo.engines.tracing._inductor", lambda module, _: module)


@pytest.fixture(params=["traced", pytest.param("built", marks=pytest.mark.slow)])
def both_ways(request):
    if request.param == "traced":
        request.getfixturevalue("traced_only")


def rollout_and_twins(env, make_policy, kind=ppo.PPO):
    with ppo.parallelEnv(env, 4, seed=0, workers=0) as envs:
        torch.manual_seed(0)
        policy = make_policy(envs.observation_space, envs.action_space)
        rollout = ppo.collect_trajectories(envs, policy, 20, engine="torch")
    learners = []
    for choice in ("off", "on"):
        torch.manual_seed(1)
        learners.append(kind(copy.deepcopy(policy), compile=choice, **SETTINGS))
    return rollout, *learners


def assert_same_update(rollout, eager, compiled, progress=0.0):
    before = copy.deepcopy(eager.policy)
    expected, found = eager.update(rollout, progress), compiled.update(rollout, progress)
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert not same_weights(before, eager.policy)
    torch.testing.assert_close(
        compiled.policy.state_dict(), eager.policy.state_dict(), rtol=1e-3, atol=2e-5
    )


def test_a_users_module_learns_as_it_does_eagerly_and_settings_need_no_compiling(both_ways):
    rollout, eager, compiled = rollout_and_twins("Pendulum-v1", Plain)
    assert_same_update(rollout, eager, compiled)
    changes = {"lr": 3e-3, "clip": 0.01, "entropy_coef": 0.3, "value_coef": 2, "max_grad_norm": 9}
    for learner in (eager, compiled):
        vars(learner).update(changes)
    assert_same_update(rollout, eager, compiled, progress=0.5)
    assert compiled.compiler.versions == {"gradient step": 1}


def test_a_policy_with_memory_learns_as_it_does_eagerly(both_ways):
    def make(*spaces):
        return ppo.ActorCritic(*spaces, hidden=[10], recurrent=True, seed=0)

    rollout, eager, compiled = rollout_and_twins("CartPole-v1", make)
    assert_same_update(rollout, eager, compiled)
    assert compiled.compiler.versions


def test_a_users_loss_and_optimizer_learn_as_they_do_eagerly(traced_only):
    rollout, eager, compiled = rollout_and_twins("CartPole-v1", Plain, Cautious)
    for weight in (0.1, 5.0, 20.0, 50.0):
        eager.weight = compiled.weight = weight
        assert_same_update(rollout, eager, compiled)
    assert compiled.level.item() == pytest.approx(eager.level.item(), rel=1e-4)
    assert compiled.compiler.versions == {"gradient step": 2}  # once more, for the first change


def test_compiled_acting_collects_the_same_rollout(both_ways):
    rollouts = []
    for choice in ("off", "on"):
        with ppo.parallelEnv("Taxi-v4", 4, seed=0, workers=0) as envs:
            spaces = envs.observation_space, envs.action_space
            policy = ppo.ActorCritic(*spaces, hidden=[8], recurrent=True, seed=0)
            nn.init.normal_(policy.critic.weight, generator=torch.Generator().manual_seed(0))
            compiler = ppo.PPO(policy, compile=choice).compiler
            rollouts.append(ppo.collect_trajectories(envs, policy, 12, compiler=compiler))
    assert compiler.versions == {"acting step": 1}
    for name in ("actions", "log_probs_old", "values", "memory"):
        eager, compiled = (getattr(rollout, name) for rollout in rollouts)
        np.testing.assert_allclose(compiled, eager, atol=1e-5)


def collect_compiled(make_policy, length=12):
    """The rollout, the policy, and how often torch has checked the compiled step."""
    with ppo.parallelEnv("CartPole-v1", 4, seed=0, workers=0) as envs:
        policy = make_policy(envs.observation_space, envs.action_space)
        compiler = ppo.PPO(policy, compile="on").compiler
        with mock.patch.object(compiler, "run", wraps=compiler.run) as run:
            rollout = ppo.collect_trajectories(envs, policy, length, compiler=compiler)
    return rollout, policy, run.call_count


def test_torch_checks_a_step_without_side_effects_once_a_rollout(traced_only):
    class Echo(Plain):
        def act(self, states, actions=None):
            return super().act(states, actions) | {"seen": states, "note": "text"}

    rollout, policy, checks = collect_compiled(Echo)
    assert checks == 1 and torch.equal(rollout.extras["seen"], rollout.states)
    torch.testing.assert_close(rollout.extras["features"], policy.body(rollout.states))


LAST = {}


@pytest.mark.parametrize("place", ["attribute", "global", "random", "list"])
def test_what_a_compiled_step_does_in_python_happens_at_every_step(traced_only, place):
    class Noting(Plain):
        def act(self, states, actions=None):
            result = super().act(states, actions)
            match place if torch.compiler.is_compiling() else None:
                case "attribute":
                    self.last = states + 0
                case "global":
                    LAST["states"] = states + 0
                case "random":
                    result["draw"] = states[:, 0] * 0 + random.uniform(0, 1)
                case "list":
                    result["both"] = [states + 0, states + 1]
            return result

    rollout, policy, checks = collect_compiled(Noting)
    assert checks == 11
    if place in ("attribute", "global"):
        last = policy.last if place == "attribute" else LAST["states"]
        assert torch.equal(last, rollout.states[-4:])


def test_recomputed_advantages_reach_the_compiled_step(traced_only):
    rollout, eager, compiled = rollout_and_twins("Pendulum-v1", partial(ppo.ActorCritic, seed=0))
    for learner in (eager, compiled):
        learner.recompute_advantages, learner.epochs = True, 3
    assert_same_update(rollout, eager, compiled)


@pytest.mark.slow
def test_compiled_acting_draws_from_the_users_normal_distribution():
    with ppo.parallelEnv("Pendulum-v1", 8, seed=0, workers=0) as envs:
        torch.manual_seed(0)
        policy = Plain(envs.observation_space, envs.action_space)
        compiler = ppo.PPO(policy, compile="on").compiler
        rollout = ppo.collect_trajectories(envs, policy, 500, compiler=compiler)
    with torch.no_grad():
        normal = policy.distribution(policy.body(rollout.states))
    noise = (rollout.actions - normal.mean).view(500, 8)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.5), abs=0.03)
    assert noise.std(0).min() > 0.4  # and not one draw, kept as a constant
    torch.testing.assert_close(rollout.log_probs_old, normal.log_prob(rollout.actions))


@pytest.mark.parametrize("size", [3, 16])
def test_the_lstm_kernels_agree_with_autograd(size):
    from ppo.engines import traced_lstm

    torch.manual_seed(size)
    lstm, starts = nn.LSTM(size, size), torch.rand(40) < 0.2
    starts[0] = True
    x, memory = (torch.randn(40, k * size, requires_grad=True) for k in (1, 2))
    weights, results = torch.randn(40, size), []
    for unroll in (trunk.unroll, traced_lstm.unroll.__torch_dynamo_polyfill__):
        outputs, _ = unroll(lstm, x, memory, starts)
        inputs = [x, memory, *lstm.parameters()]
        results.append([outputs, *torch.autograd.grad((weights * outputs).sum(), inputs)])
    assert not torch.equal(results[0][0], results[1][0])  # two ways of rounding
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


class Branching(Plain):
    def act(self, states, actions=None):
        return super().act(states if states.sum() > 0 else -states, actions)


def test_what_cannot_be_traced_goes_on_eagerly_and_says_where(traced_only, monkeypatch, capsys):
    monkeypatch.setattr("ppo.runs.learner_setup.repays_compiling", lambda _: True)
    tried = ppo.train("CartPole-v1", policy=Branching, steps=128, **SMALL | {"quiet": False})
    notes = [line for line in capsys.readouterr().err.splitlines() if "runs eagerly" in line]
    assert len(notes) == 2
    assert all("test_compiling.py:" in note for note in notes)
    eager = ppo.train("CartPole-v1", policy=Branching, steps=128, compile="off", **SMALL)
    assert same_weights(tried.policy, eager.policy)
    with pytest.raises(ppo.InputError, match="acting step can't be compiled"):
        ppo.train("CartPole-v1", policy=Branching, steps=128, compile="on", **SMALL)


def test_a_hook_on_a_weight_is_not_traced_away(traced_only):
    rollout, _, compiled = rollout_and_twins("CartPole-v1", Plain)
    compiled.policy.actor.weight.register_hook(torch.zeros_like)
    with pytest.raises(ppo.InputError, match="hooks"):
        compiled.update(rollout)


@pytest.mark.slow
def test_without_a_cpp_compiler_the_reason_is_one_line(tmp_path):
    env = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    flags = "--engine", "torch", "--steps", "2048", "--workers", "0", "--compile", "on"
    status, _, errors = finish(start("-m", "ppo", "train", "CartPole-v1", *flags, env=env))
    assert status
    assert "can't be compiled: there is no C++ compiler." in errors
    assert "Traceback" not in errors


def test_auto_goes_by_the_settings():
    assert not repays_compiling(Config())
    assert repays_compiling(Config(steps=10**6))
    assert not repays_compiling(Config(steps=10**6, num_envs=512, minibatch_size=2**15))


def test_a_resumed_run_keeps_its_choice_and_ends_the_same(both_ways, monkeypatch):
    keywords = SMALL | {"policy": Plain, "steps": 256}
    with monkeypatch.context() as patch:
        patch.setattr("ppo.runs.learner_setup.repays_compiling", lambda _: True)
        whole = ppo.train("Pendulum-v1", **keywords)
        paused = ppo.train("Pendulum-v1", pause_at=128, **keywords)
    resumed = ppo.train(resume=paused.dir, policy=Plain, quiet=True)
    assert resumed.learner.compiler.versions == {"acting step": 1, "gradient step": 1}
    assert same_weights(whole.policy, resumed.policy)


@pytest.mark.parametrize(("name", "value"), [("compile", "off"), ("engine", "torch")])
def test_a_choice_that_a_callback_made_is_saved(name, value):
    def choose(run):
        setattr(run.learner, name, value)

    paused = ppo.train("CartPole-v1", steps=192, pause_at=128, callback=choose, **SMALL)
    assert getattr(ppo.train(resume=paused.dir, quiet=True).learner, name) == value


class Frames(gym.Env):
    """The bright half of the frame tells the action that pays."""

    observation_space = gym.spaces.Box(0, 255, (16, 16), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side, frame = self.np_random.integers(2), np.zeros((2, 8, 16), np.uint8)
        frame[self.side] = 255
        return frame.reshape(16, 16), {}

    def step(self, action):
        return np.zeros((16, 16), np.uint8), float(action == self.side), True, False, {}


def test_bfloat16_is_for_training_and_leaves_a_float32_policy():
    types = set()

    class Watch(ppo.Callback):
        def on_start(self, run):
            convs = run.policy.trunks[0].encoder.convs[0]
            convs.register_forward_hook(lambda _, __, output: types.add(output.dtype))

    run = ppo.train(Frames, steps=640, bfloat16=True, callback=Watch(), **SMALL)
    assert types == {torch.bfloat16}
    assert tomllib.loads((run.dir / "config.toml").read_text())["bfloat16"]
    types.clear()
    assert ppo.evaluate(run.policy, Frames, episodes=20).mean == 1
    assert types == {torch.float32}
    with pytest.raises(ppo.InputError, match="bfloat16 is for the stock convolutions"):
        ppo.train("CartPole-v1", bfloat16=True, **SMALL)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_run_says_when_bfloat16_slows_it(has_kernels, monkeypatch, capsys):
    monkeypatch.setattr("ppo.runs.summary.has_bfloat16_kernels", lambda: has_kernels)
    ppo.train(Frames, steps=16, bfloat16=True, **SMALL | {"quiet": False})
    assert ("many times slower" in "".join(capsys.readouterr())) != has_kernels


@pytest.mark.parametrize(("cores", "is_told"), [(64, True), (4, False)])
def test_a_run_names_the_flag_for_idle_cores(cores, is_told, monkeypatch, capsys):
    monkeypatch.setattr("ppo.utils.process_group.available_cores", lambda: cores)
    ppo.train("CartPole-v1", steps=16, **SMALL | {"num_envs": 1, "workers": None, "quiet": False})
    assert (f"--num-envs {cores} uses all" in "".join(capsys.readouterr())) == is_told
