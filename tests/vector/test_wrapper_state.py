"""What wrappers learn, and generators wherever they lie, last through a resume."""

import json
import os
import random
import signal
from collections import deque
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

from ppo import ActorCritic, ProcessVectorEnv, collect_trajectories, parallelEnv
from ppo.utils.plain import pack, unpack
from ppo.vector.replay.randomness import nested_generators


class Novelty(gym.Wrapper):
    """Pays less for each step that it has ever taken."""

    def __init__(self, env, zeros=np.zeros):
        super().__init__(env)
        self.steps = zeros(1)

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.steps += 1
        return obs, 1 / self.steps.item(), *rest

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        assert type(state["steps"]) is type(self.steps)
        self.steps = state["steps"]


class Nested(toys.Counter):
    """Draws from unseeded generators in objects, as dm_control and MinAtar have them."""

    def __init__(self):
        super().__init__(length=5)
        self.task = SimpleNamespace(parts=[{"rng": np.random.RandomState()}], whole=self)
        self.game = SimpleNamespace(rng=random.Random())

    def reset(self, **options):
        self.game = SimpleNamespace(rng=random.Random(self.game.rng.random()))
        return super().reset(**options)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.task.parts[0]["rng"].rand() + self.game.rng.random(), *rest


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=5)


def normalized():
    return gym.wrappers.FrameStackObservation(NormalizeReward(NormalizeObservation(cartpole())), 2)


def collect(envs, steps):
    policy = ActorCritic(envs.observation_space, envs.action_space, seed=0)
    rollout = collect_trajectories(envs, policy, steps, engine="torch")
    return rollout.states.tolist(), rollout.rewards.tolist()


def stored(state):
    return unpack(json.loads(json.dumps(pack(state, "", arrays := {}))), arrays)


def same(first, second):
    np.testing.assert_equal(first, second)


class LateGoal(toys.Counter):
    """Its draw shows only in an episode's last reward, so no replay of a part could check it."""

    def __init__(self):
        super().__init__(length=5)
        self.task = SimpleNamespace(rng=np.random.default_rng(0))

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        return (
            obs,
            (terminated or truncated) and self.task.rng.random(),
            terminated,
            truncated,
            info,
        )


RESUMED = {
    "normalized": (normalized, 0),
    "normalized in workers": (normalized, 2),
    "state_dict": (lambda: Novelty(Novelty(cartpole())), 0),
    "tensors": (lambda: Novelty(cartpole(), torch.zeros), 0),
    "nested generators": (Nested, 0),
    "a generator that has yet to show": (LateGoal, 0),
}


@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=[pytest.mark.slow] * bool(n)) for k, (_, n) in RESUMED.items()]
)
def test_a_restored_snapshot_goes_on_as_the_unbroken_run(name, capsys):
    make, workers = RESUMED[name]
    with parallelEnv(make, 2, 0, workers=workers) as envs:
        snapshots, rollouts = [], []
        for steps in (3, 9, 9):  # to within the first episode, and then a later one
            rollouts.append(collect(envs, steps))
            snapshots.append(envs.tracker.snapshot())
    for snapshot, expected in zip(snapshots, rollouts[1:], strict=False):
        with parallelEnv(make, 2, 0, workers=workers) as envs:
            envs.tracker.restore(stored(snapshot), 0, True)
            assert collect(envs, 9) == expected
    assert not capsys.readouterr().err


def test_a_snapshot_without_the_newer_keys_still_replays(capsys):
    class Unused(toys.Match):
        def __init__(self):
            self.part = SimpleNamespace(rng=np.random.default_rng())

    envs, resumed = (parallelEnv(Unused, 2, 0, workers=0) for _ in range(2))
    collect(envs, 7)
    snapshot = stored(envs.tracker.snapshot())
    assert snapshot.pop("wrappers") is None
    for start, _ in snapshot["carry"]["histories"]:
        del start["nested"]
    resumed.tracker.restore(snapshot, 0, True)
    assert collect(resumed, 9) == collect(envs, 9) and not capsys.readouterr().err


LEARNING = {
    "ours": lambda n: ProcessVectorEnv(normalized, n, workers=0),
    "ours, wrapped": lambda n: VectorWrapper(ProcessVectorEnv(normalized, n, workers=0)),
    "Gymnasium's": lambda n: SyncVectorEnv([normalized] * n),
    "vector wrappers": lambda n: vector.NormalizeReward(
        vector.NormalizeObservation(SyncVectorEnv([cartpole] * n))
    ),
}


@pytest.mark.parametrize("name", LEARNING)
def test_fresh_copies_get_the_statistics_frozen(name):
    trained, fresh = (parallelEnv(LEARNING[name](n), seed=0) for n in (2, 3))
    collect(trained, 20)
    state = stored(trained.tracker.snapshot()["wrappers"])
    fresh.tracker.load_wrapper_state(state)
    collect(fresh, 20)
    means = (state["vector"] or state["copies"][0])["NormalizeObservation"]["obs_rms"]
    assert means["count"] > 20
    raw, _ = cartpole().reset(seed=9)
    expected = (raw - means["mean"]) / np.sqrt(means["var"] + 1e-8)
    np.testing.assert_allclose(fresh.reset(seed=9)[0].ravel()[-4:], expected, rtol=1e-6)


@pytest.mark.parametrize("name", LEARNING)
def test_an_evaluation_on_the_training_copies_teaches_nothing(name):
    envs = parallelEnv(LEARNING[name](2), seed=0)
    collect(envs, 7)
    before = envs.stepper.wrapper_state()
    with envs.tracker.frozen_wrappers():
        collect(envs, 9)
    same(envs.stepper.wrapper_state(), before)
    collect(envs, 1)
    with pytest.raises(AssertionError):
        same(envs.stepper.wrapper_state(), before)


def test_a_frozen_wrapper_with_no_switch_begins_each_episode_alike():
    envs = parallelEnv(lambda: Novelty(toys.Counter(length=2)), 1, workers=0)
    collect(envs, 2)
    envs.tracker.load_wrapper_state(envs.tracker.snapshot()["wrappers"])
    np.testing.assert_allclose(np.ravel(collect(envs, 4)[1]), [1 / 3, 1 / 4] * 2)


def test_thawing_leaves_alone_what_the_user_froze():
    envs = parallelEnv(lambda: NormalizeObservation(cartpole()), 2, workers=0)
    envs.set_attr("update_running_mean", [False, True])
    with envs.tracker.frozen_wrappers():
        assert envs.get_attr("update_running_mean") == [False, False]
    assert envs.get_attr("update_running_mean") == [False, True]


def test_a_snapshot_needs_no_living_worker():
    with parallelEnv(lambda: Novelty(toys.Counter()), 1, workers=1) as envs:
        collect(envs, 7)
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        same(envs.tracker.snapshot()["wrappers"]["copies"], [{"Novelty": {"steps": [7]}}])


class Unstorable(Novelty):
    def state_dict(self):
        return {"recent": deque()}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: ProcessVectorEnv(lambda: Unstorable(cartpole()), 2, workers=0), "Unstorable"),
        (lambda: AsyncVectorEnv([normalized]), "NormalizeObservation, NormalizeReward"),
    ],
)
def test_what_cannot_be_kept_is_named_once(make, name, capsys):
    with parallelEnv(make()) as envs:
        collect(envs, 7)
        for _ in range(2):
            stored(envs.tracker.snapshot())
    assert capsys.readouterr().err.count(f"what {name} learns can't be kept") == 1


def test_statistics_with_no_wrapper_to_take_them_are_named(capsys):
    envs = parallelEnv(lambda: NormalizeReward(cartpole()), 1, workers=0)
    collect(envs, 2)
    parallelEnv(cartpole, 1, workers=0).tracker.load_wrapper_state(
        envs.tracker.snapshot()["wrappers"]
    )
    assert "statistics of NormalizeReward" in capsys.readouterr().err


@pytest.mark.parametrize(("make", "kept"), [(toys.Match, False), (toys.UsesGlobals, True)])
def test_a_snapshot_holds_only_the_global_generators_that_were_used(make, kept):
    envs = parallelEnv(make, 1, 0, workers=0)
    collect(envs, 7)
    ((start, _),) = envs.tracker.snapshot()["carry"]["histories"]
    assert bool(start["global"]) == kept


def test_the_search_for_generators_leaves_attributes_as_they_were():
    env = gym.make("CartPole-v1").unwrapped
    env.empty, env.part = SimpleNamespace(), SimpleNamespace(a=1, rng=random.Random(0))
    holders = env, env.empty, env.part
    before = [(vars(holder), list(vars(holder).items())) for holder in holders]
    assert list(nested_generators(env)) == ["-1/part/rng"]
    for holder, (attributes, items) in zip(holders, before, strict=True):
        assert vars(holder) is attributes
        assert list(attributes.items()) == items
