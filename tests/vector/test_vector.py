"""parallelEnv and ProcessVectorEnv, against Gymnasium's own vector environment."""

import copy
import os
import pickle
import signal
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from conftest import ACTION_SPACES, OBSERVATION_SPACES, finish, is_gone, start, wait_until
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

from ppo import (
    ActorCritic,
    InputError,
    ProcessVectorEnv,
    RunError,
    collect_trajectories,
    parallelEnv,
)
from ppo.utils.processes import dumps
from ppo.vector.workers.waiting import SpinWait


def reference(factory, n):
    return SyncVectorEnv([factory] * n, autoreset_mode=AutoresetMode.SAME_STEP)


def spaced(observations, actions):
    pair = OBSERVATION_SPACES[observations], ACTION_SPACES[actions]
    return lambda: toys.Spaced(*copy.deepcopy(pair))


FACTORIES = {
    "CartPole": lambda: gym.make("CartPole-v1", max_episode_steps=15),
    "Pendulum": lambda: gym.make("Pendulum-v1", max_episode_steps=7),
    "Taxi": lambda: TransformObservation(gym.make("Taxi", max_episode_steps=9), np.int64, None),
    "nested": spaced("nested", "mixed"),
}


@pytest.mark.filterwarnings("ignore:.*latest versioned", "ignore:.*Casting input")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", FACTORIES)
def test_vector_env_equals_gymnasiums_step_for_step(name, workers):
    theirs, ours = (
        reference(FACTORIES[name], 5),
        ProcessVectorEnv(FACTORIES[name], 5, workers=workers),
    )
    assert ours.action_space == theirs.action_space
    assert ours.observation_space == theirs.observation_space
    assert data_equivalence(ours.reset(seed=3), theirs.reset(seed=3), exact=True)
    theirs.action_space.seed(0)
    for _ in range(40):
        actions = theirs.action_space.sample()
        assert data_equivalence(ours.step(actions), theirs.step(actions), exact=True)
    options = {"reset_mask": np.arange(5) % 2 == 0}
    assert data_equivalence(ours.reset(options=options), theirs.reset(options=options), exact=True)
    ours.close()


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_parallel_env_equals_gymnasiums_step_for_step(workers):
    theirs, rng, endings = reference(FACTORIES["CartPole"], 4), np.random.default_rng(0), set()
    with parallelEnv("CartPole-v1", 4, np.int64(7), workers=workers, max_episode_steps=15) as ours:
        assert len(ours.ps) == ours.num_envs == 4
        assert np.array_equal(ours.reset(), theirs.reset(seed=7)[0])
        for actions in rng.integers(2, size=(80, 4)):
            obs, rewards, dones, infos = ours.step(actions)
            their_obs, their_rewards, terminated, truncated, their_infos = theirs.step(actions)
            assert np.array_equal(obs, their_obs) and np.array_equal(rewards, their_rewards)
            assert np.array_equal(dones, terminated | truncated)
            assert ["final_obs" in info for info in infos] == dones.tolist()
            for i in np.flatnonzero(dones):
                assert np.array_equal(infos[i]["final_obs"], their_infos["final_obs"][i])
                assert infos[i]["truncated"] == (truncated[i] and not terminated[i])
                endings.add(infos[i]["truncated"])
    assert endings == {True, False}


@pytest.mark.parametrize("workers", [0, 2])
def test_results_belong_to_the_caller_though_the_env_reuses_its_array(workers):
    with parallelEnv(toys.Counter, 2, workers=workers) as envs:
        first = envs.reset()
        steps = [envs.step([0, 1]) for _ in range(3)]
    assert first.tolist() == [[0, 0], [0, 0]]
    assert [step[0][1].tolist() for step in steps] == [[1, 1], [2, 1], [0, 0]]
    assert [step[1][0] for step in steps] == [1, 2, 3]
    assert steps[2][3][1]["final_obs"].tolist() == [3, 1] and steps[2][3][1]["t"] == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_episodes_are_counted_through_any_mix_of_single_steps_and_rollouts(workers):
    rng, theirs = np.random.default_rng(0), reference(FACTORIES["CartPole"], 3)
    lengths = np.zeros(3)
    with parallelEnv(FACTORIES["CartPole"], 3, 5, workers=workers) as envs:
        policy = ActorCritic(envs.observation_space, envs.action_space)
        theirs.reset(seed=5)
        for _ in range(12):
            actions = [*rng.integers(2, size=(by_hand := rng.integers(20), 3))]
            for batch in actions:
                envs.step(batch)[0].fill(9)  # the caller's own
            rollout, ended = collect_trajectories(envs, policy, 6, engine="torch"), []
            for t, batch in enumerate([*actions, *rollout.actions.reshape(6, 3).numpy()]):
                obs, _, terminated, truncated, _ = theirs.step(batch)
                lengths += 1
                ended += lengths[terminated | truncated].tolist() if t >= by_hand else []
                lengths[terminated | truncated] = 0
                if t == by_hand - 1:
                    assert np.array_equal(rollout.states[:3], obs)
            assert rollout.episode_lengths == rollout.episode_returns == ended


@pytest.mark.parametrize(("by_hand", "kept"), [(1, [1, 1]), (2, [0, 1]), (3, [0, 1]), (4, [0, 0])])
def test_memory_lasts_through_single_steps_until_its_episode_ends(by_hand, kept):
    copies = [partial(toys.Counter, length) for length in (4, 6)]
    with parallelEnv(copies, workers=0) as envs:
        policy = ActorCritic(envs.observation_space, envs.action_space, recurrent=True, seed=0)
        collect_trajectories(envs, policy, 2)
        before = torch.tensor(np.asarray(envs.tracker.state.memory))
        for _ in range(by_hand):
            envs.step([0, 0])
        after = collect_trajectories(envs, policy, 1).memory
    assert before.any(dim=1).all() and torch.equal(after, before * torch.tensor(kept)[:, None])


def test_box_actions_are_clipped_and_others_checked():
    with parallelEnv(spaced("vector", "box"), 2, workers=0) as envs:
        envs.step([[9, -9], [np.inf, 0]])  # the environment asserts that they are in its space
        for wrong, message in [([1, 2], r"\(2,\).*\(2, 2\)"), ([[np.nan, 0], [0, 0]], "NaN")]:
            for given in (wrong, np.array(wrong)):
                with pytest.raises(InputError, match=message):
                    envs.step(given)
    with parallelEnv(toys.Counter, 2, workers=0) as envs:
        lists = 1, [0, 2], [-1, 0], [0.5, 0], [0, 1, 0]
        for wrong in (*lists, *map(np.array, lists)):
            with pytest.raises(InputError):
                envs.step(wrong)
        assert envs.step(np.array([[1], [0]]))[0][:, 1].tolist() == [1, 0]


def test_calls_attributes_and_async_steps_reach_real_workers_without_torch():
    with parallelEnv(toys.Counter, 3, workers=2) as envs:
        pids = set(envs.call("pid"))
        assert len(pids) == 2 and os.getpid() not in pids
        assert "torch" not in envs.call("modules")[0]
        envs.set_attr("length", [1, 2, 1])
        assert envs.get_attr("length") == [1, 2, 1]
        envs.step_async([0, 0, 0])
        with pytest.raises(InputError, match="step_wait"):
            envs.get_attr("length")
        assert envs.step_wait()[2].tolist() == [True, False, True]
        with pytest.raises(RunError, match="no_such"):
            envs.get_attr("no_such")
        assert envs.get_attr("t") == [0, 1, 0]
    assert all(map(is_gone, pids))
    with pytest.raises(RunError, match="closed"):
        envs.reset()


def test_a_workers_exception_arrives_with_its_traceback_and_the_envs_stay_usable(tmp_path):
    # One copy only: a second might be stopped before its own failure, and meet it later.
    breaking = {"at": 2, "once": str(tmp_path / "broken")}
    with parallelEnv(toys.Breaks, 2, workers=2, env_kwargs=breaking) as envs:
        envs.step([0, 0])
        with pytest.raises(RunError) as raised:
            envs.step([1, 1])
        assert envs.step([0, 0])[0].shape == (2, 1)
    text = str(raised.value)
    assert "toys.py" in text and "raise OSError" in text and "group.py" not in text
    assert text.endswith("step 4 (its own step 2, action: 1): OSError: the cable came loose")


def test_staying_awake_is_given_up_where_it_does_not_pay():
    class Poller:
        ready, looks = [], 0

        def poll(self, timeout):
            self.looks += 1
            return self.ready

    def watches():
        before = poller.looks
        spin_wait.watch(poller)
        return poller.looks > before

    poller, spin_wait = Poller(), SpinWait(has_own_core=True)
    assert 0 < sum(watches() for _ in range(100)) <= 7
    poller.ready = [(3, 1)]
    assert sum(watches() for _ in range(100)) > 20


def test_numpy_scalars_keep_their_type_and_value_between_processes():
    values = [np.float32(0.1), np.float64(0.1), np.float32("inf"), np.int8(3), np.float16(0.1)]
    again = pickle.loads(dumps(values))
    assert again == values and list(map(type, again)) == list(map(type, values))


def test_loose_types_and_unpicklable_infos(capfd):
    with parallelEnv(toys.Untidy, 2, 0, workers=1) as envs:
        signs = (envs.reset()[:, 0] > 0).astype(int)
        obs, rewards, dones, infos = envs.step(signs)
    assert obs.dtype == np.float32 and obs.shape == (2, 1)
    assert rewards.tolist() == [1, 1] and not dones.any()
    assert infos[0]["fine"] == 1 and "lock" in infos[0]["lock"]
    output, errors = capfd.readouterr()
    assert not output and "stepping" in errors and "stepped" in errors


def test_workers_outlive_the_thread_that_started_them_but_not_their_owner():
    made = []
    thread = threading.Thread(target=lambda: made.append(parallelEnv(toys.Counter, 1)))
    thread.start()
    thread.join()
    (pid,) = made[0].call("pid")
    made.clear()
    wait_until(lambda: is_gone(pid), 5)


SCRIPT = """
import sys, gymnasium as gym, toys
from ppo import parallelEnv

class Local(toys.Breaks):
    pid = toys.Counter.pid

gym.register("Local-v0", Local, kwargs={"how": sys.argv[1], "at": 1})
envs = parallelEnv("Local-v0", 2, workers=2)
pids = envs.call("pid")
envs.step_async([0, 0])
print(*pids, "torch" in sys.modules, flush=True)
envs.step_wait()
"""


@pytest.mark.parametrize("how", ["hang", "hang in C"])
@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_stuck_workers_die_with_it(how, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    shared_before = set(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else None
    process = start("script.py", how)
    *pids, has_torch = process.stdout.readline().split()
    process.send_signal(signal.SIGKILL)
    finish(process)
    assert len(pids) == 2 and has_torch == "False"
    wait_until(lambda: all(is_gone(int(pid)) for pid in pids), 5)
    assert shared_before is None or set(os.listdir("/dev/shm")) <= shared_before
