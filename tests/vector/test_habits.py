"""Environments, arguments and infos as people really write them."""

import threading
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TransformObservation

from ppo import InputError, ProcessVectorEnv, RunError, parallelEnv
from ppo.vector.infos import numbers_in, row_of
from ppo.vector.making.factory import own_data


class Takes(toys.Counter):
    def __init__(self, settings=None, log=None, lock=None):
        super().__init__()
        self.settings, self.log, self.lock = settings, log, lock
        if settings:
            self.size = settings.pop("size")
            settings["inner"][0] += 1
        if log is not None:
            log.append("built")


@pytest.mark.parametrize("workers", [0, 1])
def test_each_copy_gets_its_own_arguments(workers):
    kwargs = {"settings": {"size": 3, "inner": [np.zeros(1)]}}
    with parallelEnv(Takes, 3, workers=workers, env_kwargs=kwargs) as envs:
        assert envs.get_attr("settings") == [{"inner": [1]}] * 3
    assert kwargs == {"settings": {"size": 3, "inner": [0]}}


def test_an_empty_list_and_objects_are_shared_with_the_caller():
    log, lock = [], threading.Lock()
    envs = parallelEnv(Takes, 3, workers=0, env_kwargs={"log": log, "lock": lock})
    assert log == ["built"] * 3 and envs.get_attr("lock") == [lock] * 3


def test_own_data_keeps_types_and_aliases_and_shares_a_data_set():
    loop, data = [], np.zeros(2**18)
    loop.append(loop)
    given = {"a": (loop, {1}), "b": loop, "counts": defaultdict(int), "data": data}
    own = own_data(given)
    assert own["a"][0] is own["b"] is own["b"][0] is not loop and own["data"] is data
    assert own["a"][1] is not given["a"][1] and own["counts"][0] == 0 and not given["counts"]


@pytest.mark.parametrize("kind", [parallelEnv, ProcessVectorEnv])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_list_has_a_factory_for_each_copy(kind, workers):
    made = toys.Counter(7)
    envs = kind([lambda: made, toys.named("Counter"), lambda: toys.Counter(5)], workers=workers)
    assert envs.num_envs == 3 and list(envs.get_attr("length")) == [7, 3, 5]
    envs.close()


@pytest.mark.parametrize(
    ("sources", "options", "words"),
    [
        ([], {}, "is empty"),
        ([toys.Counter, toys.Match], {}, "copies of the environment differ"),
        ([toys.Counter, toys.Counter()], {}, "each copy needs its own"),
        (["CartPole-v1"], {"backend": "native"}, "not a list"),
    ],
)
def test_a_wrong_list_is_refused(sources, options, words):
    with pytest.raises(InputError, match=words):
        parallelEnv(sources, workers=0, **options)


def test_copies_with_different_time_limits_have_the_longest():
    limited = [lambda k=k: gym.wrappers.TimeLimit(toys.Counter(), k) for k in (2, 9)]
    assert parallelEnv(limited, workers=0).stepper.env_info.time_limit == 9
    assert parallelEnv([*limited, toys.Counter], workers=0).stepper.env_info.time_limit is None


def test_an_object_array_must_hold_numbers():
    def make(convert):
        return parallelEnv(
            lambda: TransformObservation(toys.Counter(), convert, None), 1, workers=0
        )

    assert make(lambda obs: obs.astype(object)).step([1])[0].tolist() == [[1, 1]]
    with pytest.raises(RunError, match="numbers of shape"):
        make(lambda obs: np.array([1, None])).reset()


class Pair:
    observation_space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(goal=spaces.Discrete(3))])
    action_space = spaces.Discrete(2)

    def __init__(self, info):
        self.info = info

    def reset(self, **options):
        obs = 1, {"goal": 2}
        return obs if self.info is None else (obs, self.info)

    def step(self, action):
        return (1, {"goal": 2}), 0.0, False, {}


@pytest.mark.parametrize("bases", [(Pair,), (Pair, gym.Env)])
@pytest.mark.parametrize("info", [None, {}, {"goal": 0}])
def test_an_observation_that_is_a_pair_is_told_from_one_with_an_info(bases, info):
    first, second = parallelEnv(
        type("Env", bases, {}), 1, workers=0, env_kwargs={"info": info}
    ).reset()
    assert first == [1] and second == {"goal": [2]}


def test_tensors_and_nested_numbers_are_numbers():
    info = {"reward": {"near": 1, "arm": {"speed": torch.tensor(0.5)}, "lost": np.nan}}
    info |= {"cost": torch.ones(1, requires_grad=True), "won": np.array(True), "steps": 3}
    info |= {"name": np.array("a"), "row": np.ones(2), "space": spaces.Discrete(2)}
    expected = {"steps": 3, "reward/near": 1, "reward/arm/speed": 0.5, "cost": 1, "won": 1}
    assert list(numbers_in(info).items()) == list(expected.items())
    assert numbers_in({1: np.float32(2), "far": np.inf}) == {"1": 2}
    assert numbers_in(row_of({"log": {"cost": torch.arange(3.0)}}, 2, 3)) == {"log/cost": 2}


SETTABLE = {
    "ours": lambda: parallelEnv(toys.Counter, 2, workers=0),
    "workers": lambda: parallelEnv(toys.Counter, 2, workers=2),
    "Gymnasium's": lambda: parallelEnv(SyncVectorEnv([toys.Counter] * 2)),
    "wrapped": lambda: parallelEnv(VectorWrapper(ProcessVectorEnv(toys.Counter, 2, workers=0))),
}


@pytest.mark.parametrize("name", SETTABLE)
def test_a_new_attribute_is_set_with_one_warning_and_none_on_resuming(name, capsys):
    with SETTABLE[name]() as envs, SETTABLE[name]() as resumed:
        for attribute in ("length", "lenght", "lenght"):
            envs.set_attr(attribute, 5)
        resumed.tracker.restore(envs.tracker.snapshot(), 0, True)
        resumed.set_attr("lenght", 6)
        assert envs.get_attr("lenght") == [5, 5]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "no attribute 'lenght'" in warning and "Did you mean length?" in warning


def test_the_vector_env_warns_of_a_new_attribute_too(capsys):
    ProcessVectorEnv(toys.Counter, 2, workers=0).set_attr("ennding", "both")
    assert "Did you mean ending?" in capsys.readouterr().err


def test_an_oversized_rollout_is_refused_after_one_copy():
    log = []
    with pytest.raises(InputError, match="in 1,000 environments needs"):
        parallelEnv(Takes, 1000, workers=0, env_kwargs={"log": log}, rollout_length=10**9)
    assert log == ["built"]


@pytest.mark.slow
def test_envpools_bounds_hold_its_observations():
    pytest.importorskip("envpool")
    with parallelEnv("LunarLander-v3", 4, 0, backend="envpool") as envs:
        obs = envs.reset()
    assert obs.min() < 0 and all(map(envs.observation_space.contains, obs))


@pytest.mark.parametrize(
    ("game", "kwargs", "frames"),
    [
        ("Backgammon", {}, {4}),
        ("Pong", {"continuous": True}, {4}),
        ("Pong", {"frameskip": (2, 5)}, {2, 3, 4}),
        ("Pong", {"frameskip": [2, 4]}, {2, 3}),
    ],
)
def test_atari_games_with_other_actions_or_a_random_frameskip(game, kwargs, frames):
    pytest.importorskip("ale_py")
    with parallelEnv(f"ALE/{game}-v5", 1, 0, workers=0, env_kwargs=kwargs) as envs:
        infos = [envs.step([envs.action_space.sample()])[3][0] for _ in range(30)]
    assert envs.observation_space.shape == (4, 84, 84)
    assert set(np.diff([info["frame_number"] for info in infos])) == frames


@pytest.mark.parametrize(
    ("name", "options", "is_raw"),
    [
        ("PongNoFrameskip-v4", {}, True),
        (
            "Pong-v4",
            {"wrappers": ["RecordEpisodeStatistics"], "env_kwargs": {"frameskip": [2, 4]}},
            True,
        ),
        ("PongNoFrameskip-v4", {"wrappers": ["AtariPreprocessing"]}, False),
        ("PongNoFrameskip-v4", {"env_kwargs": {"obs_type": "ram"}}, False),
        ("ALE/Pong-v5", {}, False),
    ],
)
def test_raw_atari_frames_are_known_as_such(name, options, is_raw):
    pytest.importorskip("ale_py")
    with parallelEnv(name, 1, workers=0, **options) as envs:
        assert envs.stepper.env_info.raw_atari_frames == is_raw
        assert (envs.observation_space.shape == (210, 160, 3)) == is_raw
        wrapped = parallelEnv(VectorWrapper(envs.vector_env))
        assert wrapped.stepper.env_info.raw_atari_frames == is_raw
