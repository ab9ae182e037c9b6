"""The steps that are replayed as CUDA graphs, held to the eager ones.

Those that take `gpu` run on a pretended one, and on a real one too where there is one.
"""

import copy
import itertools
import random
import re
import shutil
import types

import devices
import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from conftest import ACTION_SPACES, OBSERVATION_SPACES, SMALL, same_weights
from devices import PretendGpu
from owncode import Cautious, Plain
from sims import Samples, Walks
from torch.testing import assert_close

import ppo
from envs.cartpoles import CartPoles
from ppo.accel import failures
from ppo.accel.cuda_graph import CudaGraph
from ppo.accel.effects import Effects
from ppo.errors import forget_notices
from ppo.utils.tensors import fetch

pytestmark = pytest.mark.usefixtures("no_curve")
SETTINGS = {"minibatch_size": 12, "epochs": 2, "seed": 0, "lr": 1e-2}


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    """Lists the captures that have worked."""
    forget_notices()
    captures, capture = [], CudaGraph._capture
    monkeypatch.setattr(CudaGraph, "_capture", lambda *a: captures.append(not capture(*a)))
    if request.param == "real":
        yield captures
        return

    monkeypatch.setattr("envs.cartpoles.CartPoles.__init__", with_cpu_generator())
    monkeypatch.setattr(failures, "LIBRARIES", (*failures.LIBRARIES, devices.__file__))
    with PretendGpu():
        yield captures


def with_cpu_generator(init=CartPoles.__init__):
    def made(self, num_envs=4096, device="cpu", max_episode_steps=500):
        init(self, num_envs, "cpu", max_episode_steps)
        self.device = device

    return made


def stock(*spaces, **shape):
    return ppo.ActorCritic(*spaces, seed=0, **{"hidden": [8]} | shape)


def learn(make_envs, make_policy, choice, kind=ppo.PPO, between=None, **settings):
    """The rollouts and figures of three updates, and the learner."""
    with make_envs() as envs:
        torch.manual_seed(0)
        policy = make_policy(envs.observation_space, envs.action_space).to("cuda")
        learner, results = kind(policy, compile=choice, **SETTINGS | settings), []
        learner.compiler.is_worth_it = True
        for _ in range(3):
            rollout = ppo.collect_trajectories(envs, policy, 10, compiler=learner.compiler)
            results.append((rollout, learner.update(rollout)))
            if between:
                between(learner)
    return results, learner


def assert_learns_as_eagerly(*args, choice="on", **kwargs):
    expected, eager = learn(*args[:2], "off", *args[2:], **kwargs)
    found, replayed = learn(*args[:2], choice, *args[2:], **kwargs)
    for (rollout, figures), (twin, twins) in zip(expected, found, strict=True):
        for name in ("actions", "log_probs_old", "values", "rewards", "dones", "episode_returns"):
            assert_close(getattr(twin, name), getattr(rollout, name), rtol=1e-3, atol=1e-3)
        assert twins == pytest.approx(figures, rel=1e-2, abs=1e-3, nan_ok=True)
    assert_close(replayed.policy.state_dict(), eager.policy.state_dict(), rtol=1e-2, atol=1e-3)
    return eager, replayed


def copies_of(env):
    return lambda: ppo.parallelEnv(env, 4, seed=0, workers=0)


def carts():
    return ppo.parallelEnv(CartPoles(4, "cuda", max_episode_steps=7), seed=0)


def test_acting_a_simulator_gae_and_the_gradient_step_are_all_replayed(gpu):
    assert_learns_as_eagerly(carts, stock)
    assert gpu == [True] * (3 * 3 + 1)  # GAE's graph lasts


@pytest.mark.parametrize("env", ["Pendulum-v1", "Taxi-v4", toys.Picture])
def test_environments_on_the_host_learn_as_they_do_eagerly(gpu, env):
    assert_learns_as_eagerly(copies_of(env), stock)
    assert gpu == [True] * 6


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_a_users_distributions_draw_anew_in_each_replay(gpu, env, monkeypatch):
    # The pretended GPU draws from the CPU's generator.
    monkeypatch.setattr(Effects, "on_the_host", lambda _: [])
    results, _ = learn(copies_of(env), Plain, "on", lr=0)
    rollout = results[-1][0]
    assert gpu == [True] * 6 and rollout.extras["features"].unique(dim=0).shape == (40, 16)
    assert len(rollout.actions.view(10, 4)[2:].unique(dim=0)) > 2
    assert abs(results[-1][1]["kl"]) < 1e-5


@pytest.mark.parametrize("muon", [False, True])
def test_once_checked_an_update_runs_its_python_once_and_gives_the_same_bits(gpu, muon):
    calls = []

    class Counted(ppo.PPO):
        def loss(self, batch, out):
            calls.append(torch.is_grad_enabled())
            return super().loss(batch, out)

    def make(*spaces):
        calls.clear()
        return stock(*spaces)

    def mark(learner):
        calls.append(None)

    settings = {"between": mark, "minibatch_size": 10, "muon": muon}
    eager, replayed = assert_learns_as_eagerly(carts, make, Counted, **settings)
    assert calls[-4:] == [None, True, False, None]  # the capture, and the trial of the new weights
    assert same_weights(eager.policy, replayed.policy)
    assert replayed.state_dict()["adam"].keys() == eager.state_dict()["adam"].keys()


@pytest.mark.parametrize(
    "habit",
    [
        lambda self: setattr(self, "calls", self.calls + 1) or self.calls,
        lambda self: self.rng.random(),
        lambda _: torch.rand(()).item(),
        lambda self: torch.rand((), generator=self.generator, device="cuda"),
    ],
)
@pytest.mark.slow
def test_a_habit_that_begins_after_the_checks_is_never_stale(gpu, habit):
    class Late(ppo.PPO):
        def __init__(self, policy, **settings):
            super().__init__(policy, **settings)
            self.calls, self.updates, self.rng = 0, 0, np.random.default_rng(0)
            self.generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu")

        def loss(self, batch, out):
            weight = habit(self) if self.updates == 2 else 1
            return super().loss(batch, out) | {"odd": weight * out["v"].square().mean()}

    def count(learner):
        learner.updates += 1

    assert_learns_as_eagerly(carts, stock, Late, choice="auto", between=count)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.slow
def test_an_optimizer_that_counts_on_the_host_follows_the_graph(gpu, capsys, kind):
    class Own(ppo.PPO):
        def make_optimizer(self, parameters):
            return kind(parameters, self.lr)

    assert_learns_as_eagerly(carts, stock, Own, lr=1e-3)
    assert gpu == [True] * 10 and "eagerly" not in capsys.readouterr().err


@pytest.mark.cuda
def test_indices_on_a_gpu_are_shuffled_there():
    rows = 3 * torch.arange(1000, device="cuda")
    first, again, other = (list(ppo.random_sample(rows, 300, seed)) for seed in (0, 0, 1))
    assert [len(batch) for batch in first] == [300, 300, 300, 100] and first[0].is_cuda
    assert torch.cat(first).sort().values.equal(rows)
    assert first[0].equal(again[0]) and not first[0].equal(other[0])


@pytest.mark.cuda
def test_thousands_of_carts_learn_and_resume_as_they_do_eagerly():
    settings = {"num_envs": 4096, "rollout_length": 32, "minibatch_size": 16_384, "epochs": 4}
    settings |= {"steps": "4M", "seed": 0, "quiet": True}
    assert ppo.train(CartPoles, **settings).eval_return > 450
    half = ppo.train(CartPoles, pause_at=500_000, **settings | {"steps": "1M"})
    twin = ppo.train(resume=shutil.copytree(half.dir, "twin"), compile="off", quiet=True)
    assert same_weights(ppo.train(resume=half.dir, quiet=True).policy, twin.policy)


@pytest.mark.slow
def test_what_changes_between_updates_takes_effect(gpu, capsys):
    def change(learner):
        learner.lr, learner.clip, learner.gamma = learner.lr / 2, learner.clip / 9, 0.5
        learner.entropy_coef, learner.max_grad_norm = learner.entropy_coef + 0.3, 9.0
        learner.policy.actor.bias.data = learner.policy.actor.bias.data.flip(0)

    assert_learns_as_eagerly(carts, stock, between=change, recompute_advantages=True)
    assert "eagerly" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_users_loss_is_replayed_and_their_optimizer_follows(gpu):
    class Own(Cautious):
        def __init__(self, policy, **settings):
            super().__init__(policy, **settings)
            self.level = torch.zeros((), device="cuda", requires_grad=True)

        def loss(self, batch, out):
            return super().loss(batch, out) | {"unused": 0.0}

    eager, replayed = assert_learns_as_eagerly(carts, stock, Own, lr=1e-3)
    assert replayed.level.item() == pytest.approx(eager.level.item(), rel=1e-2) != 0
    assert gpu == [True] * 10


def counts(self, value):
    self.calls += 1
    return value


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        (lambda _, value: value * (value.item() > -1), "synchronizing CUDA .*, at .*graphs.py"),
        (lambda _, value: value + torch.tensor([1.0], device="cuda"), "synchronizing CUDA"),
        (counts, "it changes Odd.calls in Python"),
        (lambda self, value: self.seen.append(1) or value, "it changes Odd.seen"),
        (lambda self, value: value + 0 * self.rng.random(), "it changes Odd.rng"),
        (lambda _, value: value + 0 * np.random.random(), "the state of np.random"),
        (lambda _, value: value + 0 * torch.rand(()).item(), "the CPU's random state"),
        (lambda _, value: value + 0 * random.random(), "the state of random"),
    ],
)
@pytest.mark.slow
def test_a_step_that_no_graph_can_hold_runs_eagerly_and_says_why_once(gpu, capsys, habit, reason):
    class Odd(ppo.PPO):
        def __init__(self, policy, **settings):
            super().__init__(policy, **settings)
            self.calls, self.seen, self.rng = 0, [], np.random.default_rng(0)

        def loss(self, batch, out):
            return super().loss(batch, out) | {"odd": habit(self, out["v"].square().mean())}

    eager, replayed = assert_learns_as_eagerly(carts, stock, Odd, choice="auto")
    assert (replayed.calls, replayed.seen) == (eager.calls, eager.seen)
    (note,) = re.findall("the gradient step runs eagerly.*", capsys.readouterr().err)
    assert re.search(reason, note)


def test_a_step_that_waits_is_an_error_if_graphs_are_demanded(gpu):
    class Waiting(ppo.PPO):
        def loss(self, batch, out):
            return super().loss(batch, out) | {"odd": out["v"].mean() * out["v"].max().item()}

    with pytest.raises(ppo.InputError, match="gradient step can't be compiled"):
        learn(carts, stock, "on", Waiting)


CALLS = 0


def from_a_global():
    global CALLS
    CALLS = 0

    def next_number():
        global CALLS
        CALLS += 1
        return 1 + (CALLS > 8)  # no comparison at the capture would show it

    return next_number


def through_numpy():
    number = torch.ones(())
    view = number.numpy()
    return lambda: np.add(view, 0.1, out=view) is None or number


def through_numpy_in_the_step():
    number = torch.ones(())

    def next_number():
        number.numpy()[...] += 1e-6
        return number

    return next_number


@pytest.mark.parametrize("make_source", [from_a_global, through_numpy_in_the_step])
@pytest.mark.parametrize("step", ["acting", "gradient"])
@pytest.mark.slow
def test_a_number_that_a_step_changes_in_python_never_goes_stale(gpu, capsys, make_source, step):
    class Scaled(ppo.ActorCritic):
        def act(self, states, actions=None, noise=None):
            is_due = torch.is_grad_enabled() == (step == "gradient")
            return super().act(states * self.source() if is_due else states, actions, noise=noise)

    def make(*spaces):
        policy = Scaled(*spaces, hidden=[8], seed=0)
        policy.source = make_source()
        return policy

    assert_learns_as_eagerly(carts, make, choice="auto")
    assert f"the {step} step runs eagerly" in capsys.readouterr().err


def test_the_checks_come_back(gpu, capsys, monkeypatch):
    monkeypatch.setattr("ppo.accel.cuda_graph.CHECKED_EVERY", 3)
    shared = types.SimpleNamespace(weight=0, step=0)

    class Drifting(ppo.PPO):
        def loss(self, batch, out):
            shared.weight += shared.step
            return super().loss(batch, out) | {"odd": shared.weight * out["v"].square().mean()}

    results, learner = learn(carts, stock, "on", Drifting)
    shared.step = 1
    learner.update(results[-1][0])
    assert "gradient step runs eagerly, since its CUDA graph gave" in capsys.readouterr().err


def test_a_number_that_is_changed_out_of_sight_is_caught_by_comparing(gpu, capsys):
    class Drifting(ppo.PPO):
        source = staticmethod(through_numpy())

        def loss(self, batch, out):
            return super().loss(batch, out) | {"odd": self.source() * out["v"].square().mean()}

    learn(carts, stock, "on", Drifting)
    assert "gradient step runs eagerly, since its CUDA graph gave" in capsys.readouterr().err


@pytest.mark.slow
def test_acting_on_a_number_that_the_environment_changes_is_never_stale(gpu, capsys):
    shared = types.SimpleNamespace(steps=0, is_late=False)

    class Counting(gym.Wrapper):
        def step(self, action):
            shared.steps += shared.is_late
            return super().step(action)

    class Shifted(ppo.ActorCritic):
        def act(self, states, actions=None, noise=None):
            return super().act(states + shared.steps, actions, noise=noise)

    def make(*spaces):
        shared.steps, shared.is_late = 0, False
        return Shifted(*spaces, hidden=[8], seed=0)

    envs = copies_of(lambda: Counting(gym.make("CartPole-v1")))
    assert_learns_as_eagerly(envs, make, between=lambda _: setattr(shared, "is_late", True))
    assert "acting step runs eagerly, since its CUDA graph gave" in capsys.readouterr().err


SHIFT = 0.0


@pytest.mark.parametrize("place", ["global", "list", "tensor"])
@pytest.mark.slow
def test_a_number_that_changes_late_in_a_rollout_takes_effect_at_once(gpu, place):
    policies = []

    class Shifting(gym.Wrapper):
        steps = 0

        def step(self, action):
            global SHIFT
            self.steps += 1
            if self.steps % 10 == 5 and place == "global":
                SHIFT += 1
            elif self.steps % 10 == 5:
                policy = policies[-1]
                (policy.numbers if place == "list" else policy.number.numpy()[None])[0] += 1
            return super().step(action)

    class Shifted(ppo.ActorCritic):
        def act(self, states, actions=None, noise=None):
            states = states + SHIFT + self.numbers[0] + self.number
            return super().act(states, actions, noise=noise)

    def make(*spaces):
        global SHIFT
        SHIFT, policy = 0.0, Shifted(*spaces, hidden=[8], seed=0)
        policy.numbers, policy.number = [0.0], torch.zeros(())
        policies.append(policy)
        return policy

    assert_learns_as_eagerly(copies_of(lambda: Shifting(gym.make("CartPole-v1"))), make)
    assert gpu == [True] * 6


def test_a_replayed_act_may_edit_its_inputs_and_have_dropout(gpu):
    class Untidy(ppo.ActorCritic):
        def act(self, states, actions=None, noise=None):
            states /= 4
            states = torch.nn.functional.dropout(states, 0.5, self.training)
            return super().act(states, actions, noise=noise) | {"seen": states}

    results, _ = learn(carts, lambda *spaces: Untidy(*spaces, hidden=[8], seed=0), "on")
    assert gpu == [True] * 10
    for rollout, _ in results:
        assert_close(rollout.states, 4 * rollout.extras["seen"])


def test_a_capture_that_fails_costs_no_step(gpu, capsys):
    class Shy(ppo.ActorCritic):
        def forward(self, *args):
            if next(calls) == 3:  # after two plain steps and the rehearsal
                raise RuntimeError("not now\nor ever")
            return super().forward(*args)

    calls = itertools.count()
    expected, _ = learn(carts, stock, "off")
    found, _ = learn(carts, lambda *spaces: Shy(*spaces, hidden=[8], seed=0), "auto")
    assert_close(found[0][0].states, expected[0][0].states)
    assert (
        "acting step runs eagerly, since it can't be compiled: not now, at"
        in capsys.readouterr().err
    )


@pytest.mark.slow
def test_a_simulator_is_captured_only_on_its_word_and_only_if_that_holds(gpu, capsys):
    class Rebinding(CartPoles):
        def step(self, actions):
            self.state = self.state.clone()
            return super().step(actions)

    def rebinding():
        return ppo.parallelEnv(Rebinding(4, "cuda"), seed=0)

    assert_learns_as_eagerly(lambda: ppo.parallelEnv(Walks(4, "cuda"), seed=0), stock)
    assert capsys.readouterr().err.count("since it doesn't set `capturable`") == 1
    assert_learns_as_eagerly(rebinding, stock, choice="auto")
    assert "it changes Rebinding.state in Python" in capsys.readouterr().err


@pytest.mark.slow
def test_masks_and_next_step_resets_are_replayed(gpu):
    class Capturable(Walks):
        capturable = True

        def step(self, actions):
            kept, self.info = self.info, dict(self.info)
            results = super().step(actions)
            self.info = kept
            return results

    def walks():
        return ppo.parallelEnv(Capturable(4, "cuda", next_step=True), seed=0)

    assert_learns_as_eagerly(walks, stock, minibatch_size=6)
    assert gpu == [True] * 10


@pytest.mark.slow
def test_memory_acts_in_a_graph_and_learns_eagerly(gpu, capsys):
    assert_learns_as_eagerly(carts, lambda *s: stock(*s, recurrent=True), choice="auto")
    assert gpu == [True] * 7 and "sequences vary" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_on_a_gpu_is_replayed_by_default_and_resumes_exactly(gpu):
    settings = SMALL | {"minibatch_size": 16, "steps": 256, "device": "cuda"}
    whole = ppo.train("CartPole-v1", **settings)
    assert gpu == [True] * 8
    half = ppo.train("CartPole-v1", pause_at=128, **settings)
    assert same_weights(ppo.train(resume=half.dir, quiet=True).policy, whole.policy)


def test_a_diverged_replay_leaves_the_weights_as_they_were(gpu):
    results, learner = learn(carts, stock, "on")
    before, learner.lr = copy.deepcopy(learner.policy.state_dict()), 1e30
    with pytest.raises(ppo.RunError, match="diverged"):
        learner.update(results[-1][0])
    assert_close(learner.policy.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("observations", "actions"),
    list(zip(OBSERVATION_SPACES.values(), ACTION_SPACES.values(), strict=False)),
)
@pytest.mark.slow
def test_the_stock_network_can_be_captured_on_any_spaces(gpu, observations, actions):
    learn(lambda: ppo.parallelEnv(Samples(observations, actions, device="cuda")), stock, "on")
    assert gpu == [True] * 7


def frames_and_learner():
    with ppo.parallelEnv(toys.Picture, 4, seed=0, workers=0) as envs:
        policy = stock(envs.observation_space, envs.action_space).to("cuda")
        return ppo.collect_trajectories(envs, policy, 20), ppo.PPO(policy, **SETTINGS)


def test_frames_travel_as_bytes_and_acting_reads_once_a_step():
    with PretendGpu() as gpu:
        rollout, learner = frames_and_learner()
        assert len(gpu.reads) == 20 + 1  # and the values that follow the rollout
        learner.update(rollout)
    frames = rollout.states[:4].nbytes
    assert rollout.states.is_cpu and rollout.states.dtype == torch.uint8
    assert gpu.uploads.count((frames, False)) == 20 + 1


def test_frames_in_pinned_memory_are_those_that_were_seen(gpu):
    def frames(device):
        with ppo.parallelEnv(lambda: toys.Picture((96, 96, 3)), 4, seed=0, workers=0) as envs:
            policy = stock(envs.observation_space, envs.action_space).to(device)
            return [ppo.collect_trajectories(envs, policy, 12).next_states for _ in range(2)]

    assert_close(frames("cuda"), frames("cpu"))


def test_results_of_any_types_come_back_whole(gpu):
    flags, halves = torch.tensor([True, False, True]), torch.ones(3, 2).bfloat16().T
    results = {"a": {"flag": flags, "k": torch.arange(3)}, "x": halves, "one": torch.tensor(2.0)}
    there = ppo.utils.nested.map_leaves(lambda x: x.to("cuda"), results)
    fetched = fetch(there | {"note": "text"})
    assert fetched.pop("note") == "text"
    assert_close(fetched, results)


def test_a_single_row_of_a_wider_tensor_comes_back(gpu):
    wide = torch.tensor([[1.0, 2.0, 3.0]]).to("cuda")
    assert fetch({"v": wide[:, 1]})["v"].tolist() == [2.0]
