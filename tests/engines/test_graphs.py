"""The steps that are replayed as CUDA graphs, held to the eager ones.

Those that take `gpu` run on a pretended one, and on a real one too where there is one.
"""

import copy
import random

import devices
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
from ppo.engines import rehearsal, traced_step
from ppo.engines.base import Batch
from ppo.engines.graphs import Replay
from ppo.engines.transfers import fetch
from ppo.errors import forget_notices

pytestmark = pytest.mark.usefixtures("no_curve")
SETTINGS = {"minibatch_size": 12, "epochs": 2, "seed": 0, "lr": 1e-2}


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    """Lists whether each capture has worked."""
    forget_notices()
    captures, capture = [], Replay._capture
    monkeypatch.setattr(Replay, "_capture", lambda *a: captures.append(capture(*a)) or captures[-1])
    if request.param == "real":
        yield captures
        return

    monkeypatch.setattr("envs.cartpoles.CartPoles.__init__", with_cpu_generator())
    monkeypatch.setattr(rehearsal, "LIBRARIES", (*rehearsal.LIBRARIES, devices.__file__))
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
    state = rehearsal._python_state
    ignored = {"the CPU's random state": None}
    monkeypatch.setattr(rehearsal, "_python_state", lambda values: state(values) | ignored)
    results, _ = learn(copies_of(env), Plain, "on", lr=0)
    rollout = results[-1][0]
    assert gpu == [True] * 6 and rollout.extras["features"].unique(dim=0).shape == (40, 16)
    assert len(rollout.actions.view(10, 4)[2:].unique(dim=0)) > 2
    assert abs(results[-1][1]["kl"]) < 1e-5


def test_what_changes_between_updates_takes_effect(gpu):
    def change(learner):
        learner.lr, learner.clip, learner.gamma = learner.lr / 2, learner.clip / 9, 0.5
        learner.entropy_coef, learner.max_grad_norm = learner.entropy_coef + 0.3, 9.0
        learner.policy.actor.bias.data = learner.policy.actor.bias.data.flip(0)

    assert_learns_as_eagerly(carts, stock, between=change, recompute_advantages=True)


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
        (lambda _, value: value * (value.item() > -1), r"can't wait for the GPU, at .*graphs.py"),
        (lambda _, value: value + torch.tensor([1.0], device="cuda"), "can't wait for the GPU"),
        (counts, "it changes Odd.calls in Python"),
        (lambda self, value: self.seen.append(1) or value, "it changes Odd.seen"),
        (lambda self, value: value + 0 * self.rng.random(), "it changes Odd.rng"),
        (lambda _, value: value + 0 * np.random.random(), "the state of np.random"),
        (lambda _, value: value + 0 * torch.rand(()).item(), "the CPU's random state"),
        (lambda _, value: value + 0 * random.random(), "the state of random"),
    ],
)
def test_a_step_that_no_graph_can_hold_runs_eagerly_and_says_why_once(gpu, capsys, habit, reason):
    class Odd(ppo.PPO):
        def __init__(self, policy, **settings):
            super().__init__(policy, **settings)
            self.calls, self.seen, self.rng = 0, [], np.random.default_rng(0)

        def loss(self, batch, out):
            return super().loss(batch, out) | {"odd": habit(self, out["v"].square().mean())}

    eager, replayed = assert_learns_as_eagerly(carts, stock, Odd, choice="auto")
    assert (replayed.calls, replayed.seen) == (eager.calls, eager.seen)
    assert capsys.readouterr().err.count("the gradient step runs eagerly") == 1
    with pytest.raises(ppo.InputError, match=reason):
        learn(carts, stock, "on", Odd)


def test_a_capture_that_fails_costs_no_step(gpu, capsys):
    class Shy(ppo.ActorCritic):
        calls = []

        def forward(self, *args):
            self.calls.append(torch.is_grad_enabled())
            if self.calls == [False] * 3:
                raise RuntimeError("not now\nor ever")
            return super().forward(*args)

    expected, _ = learn(carts, stock, "off")
    found, _ = learn(carts, lambda *spaces: Shy(*spaces, hidden=[8], seed=0), "auto")
    assert_close(found[0][0].states, expected[0][0].states)
    assert gpu.count(False) == 1 and "CUDA graph failed: not now." in capsys.readouterr().err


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


def test_masks_and_next_step_resets_are_replayed(gpu):
    def walks():
        simulator = Walks(4, "cuda", next_step=True)
        simulator.capturable = True
        return ppo.parallelEnv(simulator, seed=0)

    assert_learns_as_eagerly(walks, stock, minibatch_size=6)
    assert gpu == [True] * 10


def test_memory_acts_in_a_graph_and_learns_eagerly(gpu, capsys):
    assert_learns_as_eagerly(carts, lambda *s: stock(*s, recurrent=True), choice="auto")
    assert gpu == [True] * 7 and "sequences vary" in capsys.readouterr().err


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
def test_the_stock_network_can_be_captured_on_any_spaces(gpu, observations, actions):
    learn(lambda: ppo.parallelEnv(Samples(observations, actions, device="cuda")), stock, "on")
    assert gpu == [True] * 7


def test_the_gradient_step_needs_no_value_at_all():
    """Meta tensors have none, so torch itself would refuse any read."""
    with ppo.parallelEnv("Taxi-v4", 2, seed=0, workers=0) as envs:
        policy = stock(envs.observation_space, envs.action_space).to("meta")
    learner, numbers = ppo.PPO(policy, engine="torch"), torch.zeros(8, device="meta")
    batch = Batch(numbers.long(), numbers.long(), *[numbers] * 4, numbers.long(), {})

    def loss(part):
        terms = learner.loss(part, policy.act(part.states, part.actions))
        return sum(terms.values()), terms

    weights = [parameter for parameter in policy.parameters() if parameter.numel()]
    moments = [[torch.zeros_like(w) for w in weights] for _ in range(2)]
    steps = [numbers.new_zeros(()) for _ in weights]
    group = traced_step.AdamGroup(weights, *moments, steps, torch.tensor(0.1), (0.9, 0.9), 1e-5)
    with rehearsal.without_waiting():
        names, metrics = traced_step.whole_step(loss, batch, numbers[:4].long(), [group], 0.5)
    assert metrics.is_meta and metrics.shape == (len(names),) == (4,)


def frames_and_learner():
    with ppo.parallelEnv(toys.Picture, 4, seed=0, workers=0) as envs:
        policy = stock(envs.observation_space, envs.action_space).to("cuda")
        return ppo.collect_trajectories(envs, policy, 20), ppo.PPO(policy, **SETTINGS)


def test_frames_travel_once_as_pinned_bytes_and_acting_reads_once_a_step():
    with PretendGpu() as gpu:
        rollout, learner = frames_and_learner()
        assert len(gpu.reads) == 20 + 1  # and the values that follow the rollout
        learner.update(rollout)
    frames = rollout.states[:4].nbytes
    assert rollout.states.is_cpu and rollout.states.dtype == torch.uint8
    assert gpu.uploads.count((frames, False)) == 20 + 1
    assert not {rollout.states.nbytes, 4 * frames} & {size for size, _ in gpu.uploads}


@pytest.mark.parametrize(
    "edit",
    [
        lambda rollout: rollout.states[3, 0, 1].add_(1),
        lambda rollout: rollout.states.numpy().fill(3),
        lambda rollout: setattr(rollout, "states", rollout.states.flip(1)),
    ],
)
def test_frames_that_were_edited_are_sent_again(edit):
    with PretendGpu() as gpu:
        rollout, learner = frames_and_learner()
        edit(rollout)
        learner.update(rollout)
    assert (rollout.states.nbytes, True) in gpu.uploads


def test_results_of_any_types_come_back_whole(gpu):
    flags, halves = torch.tensor([True, False, True]), torch.ones(3, 2).bfloat16().T
    results = {"a": {"flag": flags, "k": torch.arange(3)}, "x": halves, "one": torch.tensor(2.0)}
    there = ppo.utils.nested.map_leaves(lambda x: x.to("cuda"), results)
    fetched = fetch(there | {"note": "text"})
    assert fetched.pop("note") == "text"
    assert_close(fetched, results)
