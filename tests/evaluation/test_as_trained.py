"""A policy is trained and scored on what the user meant: masks, statistics and copies."""

import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from conftest import SMALL, same_weights
from gymnasium import spaces
from owncode import Plain

import ppo
from ppo import ActorCritic, collect_trajectories, evaluate, parallelEnv, train
from ppo.episodes import record
from ppo.storage.archive import read_archive, write_archive

pytestmark = pytest.mark.usefixtures("no_curve")


class MaskInObservation(gym.Env):
    """One of three actions is allowed, and earns 1. Its last observation allows none."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3), t=spaces.Discrete(5))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def show(self):
        self.mask = (np.arange(3) == self.np_random.integers(3)).astype(np.int8) * (self.t < 4)
        return {"action_mask": self.mask, "t": self.t}, {}

    def step(self, action):
        reward, self.t = float(self.mask[action]), self.t + 1
        obs, info = self.show()
        return obs, reward, self.t == 4, False, info


class MaskUnderPlural(MaskInObservation):
    observation_space = spaces.Discrete(5)

    def show(self):
        obs, _ = super().show()
        return obs["t"], {"action_masks": obs["action_mask"]}


def as_released(folder):
    """Leave in a run's checkpoint only what the first release wrote."""
    content = read_archive(folder / "last.safetensors", "checkpoint")
    del content["notes"], content["policy"], content["format_version"]
    content["needs_mask"], content["training"]["envs"]["carry"] = False, None
    write_archive(folder / "last.safetensors", "checkpoint", content)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow), "foreign"])
def test_a_mask_in_the_observation_is_obeyed(engine, workers):
    settings = SMALL | {"engine": engine, "eval_episodes": 4, "lr": 0, "workers": workers}
    env = MaskInObservation
    if workers == "foreign":
        env, settings["workers"] = gym.vector.SyncVectorEnv([env] * 4), None
    run = train(env, steps=128, **settings)
    assert run.metrics["episode_return"] == [4, 4] and run.eval_return == 4
    for k, mask in enumerate(np.eye(3)):
        assert ppo.load(run.dir).predict({"action_mask": mask, "t": 0}) == k


def test_a_loop_that_passes_no_mask_still_finds_the_log_probs_of_its_rollout():
    with parallelEnv(MaskInObservation, 2, 0, workers=0) as envs:
        policy = ActorCritic(envs.observation_space, envs.action_space, seed=0)
        rollout = collect_trajectories(envs, policy, 8)
    assert torch.allclose(policy.act(rollout.states, rollout.actions)["log_pi_a"], torch.zeros(16))
    assert torch.allclose(rollout.log_probs_old, torch.zeros(16))


def test_a_policy_from_the_first_release_goes_on_with_its_mask_as_a_mere_input():
    env = MaskInObservation
    run = train(env, steps=256, pause_at=64, **SMALL | {"lr": 0})
    assert evaluate(run.dir, env, 20).mean == 4
    as_released(run.dir)
    assert evaluate(run.dir, env, 20, seed=0).mean < 2.5
    assert train(resume=run.dir, quiet=True).metrics[-1]["episode_return"] < 2.5
    assert evaluate(run.dir, env, 20, seed=0).mean < 2.5


class FarFromZero(toys.Match):
    observation_space = spaces.Box(0, 2000, (1,), np.float32)

    def show(self):
        return super().show() + 1000


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_what_a_wrapper_learned_is_kept_with_the_policy(workers):
    settings = SMALL | {"wrapper": "NormalizeObservation", "lr": 0.01, "gamma": 0, "steps": 1536}
    settings |= {"eval_episodes": 8, "eval_every": 768}
    run = train(FarFromZero, **settings | {"workers": workers})
    assert run.eval_return == run.metrics[-1]["eval_return"] == 5
    ppo.save(run.policy, "copy.safetensors")
    for source in (run.dir, run.dir / "best.safetensors", "copy.safetensors"):
        assert evaluate(source, episodes=4, trust=True).mean == 5
    assert evaluate(run.policy, gym.wrappers.NormalizeObservation(FarFromZero())).mean == 5
    assert [episode.rews.sum() for episode in record(run.policy, episodes=3, workers=0)] == [5] * 3
    paused = train(FarFromZero, pause_at=700, **settings)
    assert same_weights(train(resume=paused.dir, quiet=True).policy, run.policy)
    assert train(resume=paused.dir, quiet=True).eval_return == 5  # with nothing left to train


class Crowded(toys.Counter):
    """Earns as much as there are copies in its process."""

    count = 0

    def __init__(self):
        super().__init__(length=1)
        Crowded.count += 1

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, Crowded.count, *rest

    def close(self):
        Crowded.count -= 1


@pytest.mark.slow
def test_no_more_copies_are_put_in_a_process_than_the_run_had():
    run = train(Crowded, steps=32, **SMALL | {"workers": 2, "num_envs": 2})
    assert evaluate(run.dir, Crowded, 4).returns == [1] * 4
    assert [e.rews.sum() for e in record(run.policy, episodes=2, workers=0)] == [1, 1]


def test_evaluating_in_the_runs_own_environments_leaves_its_episodes_whole():
    def score(run):
        scores.append(evaluate(run.policy, run.envs, 3, seed=0).mean)

    scores, settings = [], SMALL | {"steps": 256}
    plain, scored = (
        train("CartPole-v1", **settings),
        train("CartPole-v1", callback=score, **settings),
    )
    assert same_weights(plain.policy, scored.policy) and len(scores) == 4


def test_evaluating_a_small_policy_takes_one_thread():
    class Spy(Plain):
        def act(self, states):
            threads.add(torch.get_num_threads())
            return super().act(states)

    threads = set()
    torch.set_num_threads(2)
    try:
        evaluate(Spy(toys.Match.observation_space, toys.Match.action_space), toys.Match, 1)
        assert threads == {1} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("env", ["CartPole-v1", toys.UsesGlobals])
def test_runs_in_threads_equal_those_alone(env):
    def run(seed, results):
        settings = SMALL | {"seed": seed, "hidden": [200, 200], "steps": 256}
        results[seed] = train(env, **settings).policy

    alone, together = {}, {}
    threads = [threading.Thread(target=run, args=(seed, together)) for seed in range(3)]
    for seed in range(3):
        run(seed, alone)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(same_weights(alone[seed], together[seed]) for seed in range(3))


def test_raw_atari_frames_get_a_warning(capsys):
    pytest.importorskip("ale_py")
    shape = {"num_envs": 1, "rollout_length": 2, "epochs": 1, "steps": 2}
    train("PongNoFrameskip-v4", **SMALL | shape)
    assert "raw single frames" in capsys.readouterr().err


def test_a_list_of_factories_trains_and_many_info_keys_are_capped(capsys):
    class Talkative(toys.Counter):
        def step(self, action):
            return *super().step(action)[:4], {f"k{k}": k for k in range(100)}

    factories = [lambda length=length: Talkative(length) for length in (1, 2)]
    run = train(factories, steps=32, **SMALL | {"num_envs": 2})
    assert run.metrics[-1]["episode_return"] == pytest.approx((16 * 1 + 8 * 3) / 24)
    infos = [name for name in run.metrics.columns if name.startswith("info_")]
    assert infos[-1] == "info_k63" and "first 64 keys" in capsys.readouterr().err
