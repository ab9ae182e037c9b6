"""A secret among an environment's arguments reaches no file or message, wherever it is given."""

import os
from pathlib import Path

import gymnasium as gym
import pytest
import toys
from conftest import SMALL, finish, start

import ppo
from ppo.episodes import load_episodes, record, save_episodes, to_minari


class Leaky(toys.Match):
    """It quotes its key without naming it: in an error, or else in every info."""

    def __init__(self, api_key=None, servers=(), fails=None):
        super().__init__()
        self.key, self.fails = api_key or servers[0]["token"], fails
        self.fail("build")

    def fail(self, where):
        if self.fails == where:  # Gymnasium adds all the arguments to a TypeError
            raise TypeError(f"the server refused {self.key}")

    def step(self, action):
        self.fail("step")
        return *super().step(action)[:4], {"log": f"sent {self.key}", "fine": "kept"}


def leaky_simulator(num_envs, api_key):
    raise OSError(f"the server refused {api_key}")


@pytest.fixture
def key():
    """A new one for each test, since a process remembers those that it has seen."""
    return f"k-{os.urandom(8).hex()}"


def leaks(key):
    return [f for f in Path().rglob("*") if f.is_file() and key.encode() in f.read_bytes()]


SPEC = gym.envs.registration.EnvSpec("Leaky-v0", Leaky)


@pytest.mark.parametrize(
    ("env", "fails", "workers", "is_nested"),
    [
        (SPEC, "build", 0, True),
        pytest.param(SPEC, "build", 1, False, marks=pytest.mark.slow),
        pytest.param(Leaky, "step", 1, True, marks=pytest.mark.slow),
    ],
)
def test_an_error_from_parallel_env_does_not_quote_it(env, fails, workers, is_nested, key, capfd):
    kwargs = {"fails": fails} | ({"servers": [{"token": key}]} if is_nested else {"api_key": key})
    with (
        pytest.raises(ppo.RunError, match="refused <secret>") as raised,
        ppo.parallelEnv(env, 1, workers=workers, env_kwargs=kwargs, max_restarts=1) as envs,
    ):
        for _ in range(2):
            envs.step([0])
    assert key not in f"{raised.value}{raised.value.__cause__}{capfd.readouterr()}"


def test_nor_does_one_from_a_simulator(key):
    with pytest.raises(ppo.RunError, match="refused <secret>"):
        ppo.parallelEnv(leaky_simulator, env_kwargs={"api_key": key})


def recorded(key):
    env = Leaky(key)
    policy = ppo.ActorCritic(env.observation_space, env.action_space)
    return record(policy, Leaky, 1, env_kwargs={"api_key": key}, workers=0)


def test_recorded_episodes_do_not_hold_it(key):
    save_episodes(recorded(key), "demos.safetensors")
    assert not leaks(key)
    (episode,) = load_episodes("demos.safetensors")
    assert episode.infos[0] == {
        "log": "sent <secret>",
        "fine": "kept",
    }


def test_a_minari_dataset_does_not_hold_it(key, monkeypatch, tmp_path):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make(gym.envs.registration.EnvSpec("Service-v0", "toys:Service"), api_key=key)
    dataset = to_minari(recorded(key), "leaky-v0", env=env)
    assert not leaks(key) and dataset.env_spec.kwargs == {"api_key": "<secret>"}


@pytest.mark.slow
def test_seeds_a_study_and_the_record_command_do_not_leak_it(key, capfd, no_curve):
    pytest.importorskip("optuna")
    name, kwargs = f"{__file__}:Leaky", {"api_key": key}
    settings = SMALL | {"steps": 64, "eval_episodes": 1, "quiet": False, "env_kwargs": kwargs}
    ppo.train(name, seeds=1, out="set", **settings)
    ppo.tune(name, trials=1, check_seeds=1, out="study", **settings)
    settings["env_kwargs"] = kwargs | {"fails": "step"}
    (failed,) = ppo.train(name, seeds=1, out="failed", **settings).runs
    assert "refused <secret>" in failed.error
    words = "set/seed-0", "--out", "demos.safetensors", "--trust", "--env-kwargs", kwargs
    status, *printed = finish(start("-m", "ppo", "record", *words))
    assert status == 0 and not leaks(key) and key not in f"{printed}{capfd.readouterr()}"
