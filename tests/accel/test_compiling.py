"""The compiled steps, held to the eager ones."""

import copy
import gc
import random
import sys
import tomllib
import weakref
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import SMALL, finish, same_weights, start
from owncode import Cautious, Plain
from torch import nn

import ppo
from ppo.accel import layers
from ppo.accel.checked import CheckedStep
from ppo.config.settings import Config
from ppo.engines.compiler import Compiler, repays_compiling
from ppo.engines.muon import Muon
from ppo.nn import trunk

pytestmark = [
    pytest.mark.usefixtures("no_curve"),
    pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch runs eagerly"),
]
SETTINGS = {"engine": "torch", "minibatch_size": 24, "epochs": 2, "seed": 0, "lr": 1e-2}


@pytest.fixture
def traced_only(monkeypatch):
    """Runs the traced graphs as they are, which spares the C++ compiler's minute. Lists them."""
    graphs, compile_ = [], torch.compile

    def backend(module, inputs):
        graphs.append(module)
        return module

    def traced(function, options, **keywords):
        return compile_(function, backend=backend, **keywords)

    monkeypatch.setattr(torch, "compile", traced)
    return graphs


@pytest.fixture(params=["traced", pytest.param("built", marks=pytest.mark.slow)])
def both_ways(request, capsys):
    """No step may go on eagerly."""
    if request.param == "traced":
        request.getfixturevalue("traced_only")
    yield
    assert "eagerly" not in capsys.readouterr().err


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
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_update(rollout, eager, compiled, progress=0.5)


def test_a_policy_with_memory_learns_as_it_does_eagerly(both_ways):
    def make(*spaces):
        return ppo.ActorCritic(*spaces, hidden=[10], recurrent=True, seed=0)

    rollout, eager, compiled = rollout_and_twins("CartPole-v1", make)
    assert_same_update(rollout, eager, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):  # though the minibatches' sizes vary
        assert_same_update(rollout, eager, compiled)


def test_a_users_loss_and_optimizer_learn_as_they_do_eagerly(traced_only):
    rollout, eager, compiled = rollout_and_twins("CartPole-v1", Plain, Cautious)
    for weight in (0.1, 5.0, 20.0, 50.0):
        eager.weight = compiled.weight = weight
        assert_same_update(rollout, eager, compiled)
    assert compiled.level.item() == pytest.approx(eager.level.item(), rel=1e-4)
    assert len(traced_only) == 2  # once more, for the first change


@pytest.mark.parametrize(
    ("make", "is_compiled"),
    [
        (partial(Muon, weight_decay=3.0), True),
        (partial(torch.optim.Adam, betas=(0.5, 0.8), eps=1e-3, weight_decay=0.5), True),
        (partial(torch.optim.Adam, weight_decay=3.0, decoupled_weight_decay=True), False),
    ],
)
def test_an_optimizers_options_reach_the_compiled_step(make, is_compiled, traced_only):
    class Own(ppo.PPO):
        def make_optimizer(self, parameters):
            return make(parameters, lr=self.lr)

    rollout, eager, compiled = rollout_and_twins("Pendulum-v1", Plain, Own)
    for _ in range(2):
        assert_same_update(rollout, eager, compiled)
    assert ("lerp" in traced_only[0].code) == is_compiled


class Untidy(Plain):
    """Edits its input, has dropout, and keeps a running mean in two ways."""

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.body.append(nn.Dropout(0.5))
        self.register_buffer("total", torch.zeros(()))
        self.mean = torch.zeros(())

    def act(self, states, actions=None):
        states /= 4
        self.total += states.sum()
        self.mean = 0.5 * self.mean + states.mean()
        return super().act(states, actions) | {"seen": states, "note": "text"}


def test_an_untidy_module_learns_as_it_does_eagerly(both_ways):
    rollout, eager, compiled = rollout_and_twins("CartPole-v1", Untidy)
    torch.testing.assert_close(rollout.states, 4 * rollout.extras["seen"])
    assert_same_update(rollout, eager, compiled)
    torch.testing.assert_close(rollout.states, 4 * rollout.extras["seen"])
    torch.testing.assert_close(compiled.policy.mean, eager.policy.mean)


@pytest.mark.slow
def test_a_hook_that_is_added_later_runs_at_every_step(traced_only, capsys):
    rollout, *twins = rollout_and_twins("CartPole-v1", Plain)
    assert_same_update(rollout, *twins)
    for learner in twins:
        learner.policy.critic.register_forward_hook(lambda _, __, values: values * 1.5)
    assert_same_update(rollout, *twins)
    assert len(traced_only) == 2 and "eagerly" not in capsys.readouterr().err


def reading_with(kind):
    class Reading(Plain):
        def __init__(self, *spaces):
            super().__init__(*spaces)
            self.reader = kind(2, 4, batch_first=True)

        def act(self, states, actions=None):
            return super().act(self.reader(states.view(-1, 2, 2))[0][:, -1], actions)

    return Reading


def test_a_users_gru_is_compiled(both_ways):
    rollout, eager, compiled = rollout_and_twins("CartPole-v1", reading_with(nn.GRU))
    assert_same_update(rollout, eager, compiled)
    assert type(compiled.policy.reader) is nn.GRU


@pytest.mark.slow
def test_a_users_lstm_learns_as_it_does_eagerly():
    assert_same_update(*rollout_and_twins("CartPole-v1", reading_with(nn.LSTM)))


def test_a_subclass_of_a_recurrent_layer_runs_eagerly(traced_only, capsys):
    assert_same_update(*rollout_and_twins("CartPole-v1", reading_with(type("Own", (nn.GRU,), {}))))
    assert "runs eagerly, since it has a recurrent layer" in capsys.readouterr().err


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.hidden = 1.0, SimpleNamespace(scale=1.0)

    def forward(self, x):
        return x * self.scale * self.hidden.scale


def scales_seen(holder_of, scales):
    """What a step computes with, while something else sets a scale before each call."""
    module, seen = Scaled(), []
    step = Compiler("on").caller("step", torch.device("cpu"), module)
    for scale in scales:
        if holder_of(module).scale != scale:
            holder_of(module).scale = scale
        seen.append(step(module.forward, torch.ones(1)).item())
    return seen


def test_an_attribute_that_changes_between_calls_takes_effect_at_once(traced_only, capsys):
    scales = [1.0, 1.0, 1.0, 2.0, 2.0, 1.0, 1.0]
    assert scales_seen(lambda module: module, scales) == scales
    assert "eagerly" not in capsys.readouterr().err


def test_a_value_that_changes_out_of_sight_is_found_by_the_guards(traced_only, capsys):
    seen = scales_seen(lambda module: module.hidden, [1.0] * 3 + [2.0] * 64)
    assert seen == [1.0] * 64 + [2.0] * 3  # which also shows that the calls between go unguarded
    assert "runs eagerly, since a Python value that it reads" in capsys.readouterr().err


def test_with_an_older_torch_the_guards_are_asked_at_every_call(traced_only, monkeypatch):
    monkeypatch.setattr("ppo.accel.guarded.CAN_DEFER", False)
    scales = [1.0] * 3 + [2.0] * 3
    assert scales_seen(lambda module: module.hidden, scales) == scales


def test_a_compiled_step_keeps_no_rollout_alive(both_ways):
    rollout, _, compiled = rollout_and_twins("CartPole-v1", Plain)
    compiled.update(rollout)
    states = weakref.ref(rollout.states.untyped_storage())
    del rollout
    gc.collect()
    assert states() is None


def test_a_step_that_draws_in_python_draws_as_often_as_it_does_eagerly(traced_only, capsys):
    class Drawing(Plain):
        def act(self, states, actions=None):
            return super().act(states + 0 * random.uniform(0, 1), actions)

    rollout, *twins = rollout_and_twins("CartPole-v1", Drawing)
    next_draws = set()
    for learner in twins:
        random.seed(0)
        learner.update(rollout)
        next_draws.add(random.random())
    assert len(next_draws) == 1
    assert "runs eagerly, since it changes the state of random" in capsys.readouterr().err


class Treacherous(Plain):
    is_off = False

    def act(self, states, actions=None):
        is_wrong = self.is_off and torch.compiler.is_compiling()
        return super().act(-states if is_wrong else states, actions)


def test_a_compiled_gradient_that_comes_to_differ_is_never_used(traced_only, capsys):
    rollout, eager, compiled = rollout_and_twins("CartPole-v1", Treacherous)
    assert_same_update(rollout, eager, compiled)
    compiled.policy.is_off = True
    assert_same_update(rollout, eager, compiled)
    assert "gradient step runs eagerly, since its compiled code gave" in capsys.readouterr().err
    resumed = ppo.PPO(compiled.policy, compile="on")
    resumed.load_state_dict(compiled.state_dict())
    resumed.update(rollout)
    assert not capsys.readouterr().err


def test_an_eager_run_loads_no_accelerator(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("ppo.accel")]:
        monkeypatch.delitem(sys.modules, name)
    ppo.train("CartPole-v1", policy=Plain, steps=128, **SMALL)
    assert "ppo.accel" not in sys.modules


def test_a_weight_that_falls_out_of_use_stays_as_it_is(traced_only):
    class Idling(ppo.PPO):
        terms = "policy", "value"

        def loss(self, batch, out):
            return {k: term for k, term in super().loss(batch, out).items() if k in self.terms}

    rollout, eager, compiled = rollout_and_twins("CartPole-v1", Plain, Idling)
    for terms in (("policy", "value"), ("policy",), ("policy", "value")):
        eager.terms = compiled.terms = terms
        assert_same_update(rollout, eager, compiled)


def test_a_nan_in_a_compiled_step_is_traced_to_its_term_and_undone(traced_only):
    class Spoiled(ppo.PPO):
        def loss(self, batch, out):
            odd = out["v"] * batch.extras["factor"]
            return super().loss(batch, out) | {"odd": odd.mean()}

    rollout, _, compiled = rollout_and_twins("CartPole-v1", Plain, Spoiled)
    rollout.extras["factor"] = torch.ones(80)
    compiled.minibatch_size = 8
    compiled.update(rollout)
    before, rollout.extras["factor"][7] = copy.deepcopy(compiled.policy), torch.nan
    with pytest.raises(ppo.RunError, match="NaN or infinity in 'odd'"):
        compiled.update(rollout)
    assert same_weights(before, compiled.policy)


def test_recomputed_advantages_reach_the_compiled_step(traced_only, capsys):
    rollout, eager, compiled = rollout_and_twins("Pendulum-v1", partial(ppo.ActorCritic, seed=0))
    for learner in (eager, compiled):
        learner.recompute_advantages, learner.epochs = True, 3
    assert_same_update(rollout, eager, compiled)
    assert "eagerly" not in capsys.readouterr().err


@pytest.mark.parametrize("size", [3, 16])
def test_the_lstm_kernels_agree_with_autograd(size):
    from ppo.accel import lstm as substitute

    torch.manual_seed(size)
    lstm, starts = nn.LSTM(size, size), torch.rand(40) < 0.2
    starts[0] = True
    x, memory = (torch.randn(40, k * size, requires_grad=True) for k in (1, 2))
    weights, results = torch.randn(40, size), []
    kernels = substitute.unroll.__torch_dynamo_polyfill__
    for unroll, given in ((trunk.unroll, lstm), (kernels, substitute.stand_in(lstm))):
        outputs, _ = unroll(given, x, memory, starts)
        inputs = [x, memory, *lstm.parameters()]
        results.append([outputs, *torch.autograd.grad((weights * outputs).sum(), inputs)])
    assert not torch.equal(results[0][0], results[1][0])  # two ways of rounding
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


class Branching(Plain):
    def act(self, states, actions=None):
        return super().act(states if states.abs().sum() > 0 else -states, actions)


def test_what_cannot_be_traced_goes_on_eagerly_and_says_where(traced_only, monkeypatch, capsys):
    monkeypatch.setattr("ppo.runs.learner_setup.repays_compiling", lambda *_: True)
    monkeypatch.setattr("ppo.engines.compiler.EAGER_STEPS", 0)
    tried = ppo.train("CartPole-v1", policy=Branching, steps=128, **SMALL | {"quiet": False})
    notes = [line for line in capsys.readouterr().err.splitlines() if "runs eagerly" in line]
    assert len(notes) == 1 and "test_compiling.py:" in notes[0]
    eager = ppo.train("CartPole-v1", policy=Branching, steps=128, compile="off", **SMALL)
    assert same_weights(tried.policy, eager.policy)
    with pytest.raises(ppo.InputError, match="gradient step can't be compiled"):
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
    assert "can't be compiled: No working C++ compiler" in errors
    assert "Traceback" not in errors


def test_auto_learns_for_a_while_before_it_compiles(traced_only, monkeypatch):
    monkeypatch.setattr("ppo.runs.learner_setup.repays_compiling", lambda *_: True)
    monkeypatch.setattr("ppo.engines.compiler.EAGER_STEPS", 8)  # those of two updates
    graphs = []
    keywords = SMALL | {"policy": Plain, "callback": lambda _: graphs.append(len(traced_only))}
    paused = ppo.train("Pendulum-v1", steps=256, pause_at=64, **keywords)
    ppo.train(resume=paused.dir, policy=Plain, callback=keywords["callback"], quiet=True)
    assert graphs == [0, 0, 1, 1]


def test_code_that_has_passed_is_checked_again_now_and_then(traced_only, monkeypatch):
    monkeypatch.setattr("ppo.accel.torch_compile.CHECKED_EVERY", 20)
    rollout, _, compiled = rollout_and_twins("Pendulum-v1", Plain)
    checked, check = [], CheckedStep._check

    def noting(*args):
        checked.append(compiled.compiler.steps_taken)
        return check(*args)

    monkeypatch.setattr(CheckedStep, "_check", noting)
    for _ in range(6):  # of 8 steps each
        compiled.update(rollout)
    assert checked == [0, 24, 40]


def test_auto_goes_by_the_sizes():
    narrow, wide = nn.LSTM(4, 128), nn.LSTM(4, 256)
    assert not repays_compiling(Config(), narrow)
    assert repays_compiling(Config(steps=10**6), narrow)
    assert not repays_compiling(Config(steps=10**6), wide)
    assert not repays_compiling(Config(steps=10**6), narrow, has_sets=True)
    assert not repays_compiling(Config(steps=10**6, num_envs=512, minibatch_size=2**15), narrow)
    sizes = {"steps": 450_000, "minibatch_size": 256, "epochs": 10}
    assert repays_compiling(Config(**sizes, muon=True), narrow)
    assert not repays_compiling(Config(**sizes), narrow)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_choice_and_ends_the_same(both_ways, monkeypatch):
    keywords = SMALL | {"policy": Plain, "steps": 384}
    monkeypatch.setattr("ppo.engines.compiler.EAGER_STEPS", 4)  # those of one update
    with monkeypatch.context() as patch:
        patch.setattr("ppo.runs.learner_setup.repays_compiling", lambda *_: True)
        whole = ppo.train("Pendulum-v1", **keywords)
        paused = ppo.train("Pendulum-v1", pause_at=192, **keywords)
    resumed = ppo.train(resume=paused.dir, policy=Plain, quiet=True)
    assert resumed.learner.compiler.is_on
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
    monkeypatch.setattr("ppo.runs.display.has_bfloat16_kernels", lambda: has_kernels)
    ppo.train(Frames, steps=16, bfloat16=True, **SMALL | {"quiet": False})
    assert ("many times slower" in "".join(capsys.readouterr())) != has_kernels


@pytest.mark.parametrize(("cores", "is_told"), [(64, True), (4, False)])
def test_a_run_names_the_flag_for_idle_cores(cores, is_told, monkeypatch, capsys):
    monkeypatch.setattr("ppo.utils.process_group.available_cores", lambda: cores)
    ppo.train("CartPole-v1", steps=16, **SMALL | {"num_envs": 1, "workers": None, "quiet": False})
    assert (f"--num-envs {cores} uses all" in "".join(capsys.readouterr())) == is_told


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        *((partial(nn.Linear, 7, 4), shape) for shape in [(7,), (5, 7), (2, 3, 7), (0, 7)]),
        (partial(nn.Linear, 7, 4, bias=False), (5, 7)),
        (partial(nn.Conv2d, 4, 6, 3, stride=(2, 1), padding=1, dilation=2, groups=2), (2, 4, 9, 8)),
        (partial(nn.Conv2d, 4, 6, 3, padding="same"), (4, 6, 6)),
        (partial(nn.Conv2d, 4, 6, 3, padding=1, padding_mode="circular"), (2, 4, 6, 6)),
        (partial(nn.Conv2d, 4, 6, 3, bias=False), (2, 4, 6, 6)),
    ],
)
def test_a_quicker_layer_has_the_same_results_and_gradients(make, shape, monkeypatch):
    monkeypatch.setattr(layers, "MKL_IS_SLOW", True)
    monkeypatch.setattr(layers, "LEAST_WEIGHTS", 1)
    torch.manual_seed(0)
    layer, x, results = make(), torch.randn(shape, requires_grad=True), []
    for kind in (type(layer), layers.quicker_class(layer)):
        layer.__class__ = kind
        y = layer(x)
        results.append([y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("recurrent", [False, True])
def test_large_layers_learn_as_convolutions_where_that_is_quicker(
    traced_only, monkeypatch, recurrent
):
    monkeypatch.setattr(layers, "MKL_IS_SLOW", True)
    monkeypatch.setattr(layers, "LEAST_WEIGHTS", 64 * 64)
    make = partial(ppo.ActorCritic, hidden=(64, 64, 64), recurrent=recurrent)
    rollout, eager, compiled = rollout_and_twins("CartPole-v1", make)
    assert_same_update(rollout, eager, compiled)
    assert "conv2d" in traced_only[-1].code
    assert layers.Pointwise not in map(type, compiled.policy.modules())
