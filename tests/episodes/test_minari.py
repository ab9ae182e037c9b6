"""Minari's datasets are whole or absent, and give back what went in."""

import os
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from ppo import InputError, RunError
from ppo.episodes import Episodes, Trajectory, from_minari, to_minari

minari = pytest.importorskip("minari")


@pytest.fixture(autouse=True)
def datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def keyed(*keys):
    inner = spaces.Dict([(key, spaces.Discrete(9)) for key in keys])
    obs = {key: np.full(3, k) for k, key in enumerate(keys)}
    acts = {key: values[1:] for key, values in obs.items()}
    infos = [[{"z/y": 1.0, "z": 2.0, "b": 3.0}] * 2, [{"b": 4.0}] * 2, None]
    return Episodes(
        [Trajectory((obs, np.zeros(3, int)), acts, [1, 2], info) for info in infos],
        observation_space=spaces.Tuple([inner, spaces.Discrete(2)]),
        action_space=inner,
        env="arm.py:Arm",
    )


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_round_trip_keeps_keys_their_order_and_the_environment():
    keys = ["z", "arm/joint", "arm", "/a", 7]
    to_minari(episodes := keyed(*keys), "arm-v0")
    assert minari.load_dataset("arm-v0")[0].actions["arm%2Fjoint"].tolist() == [1, 1]
    back = from_minari("arm-v0")
    assert back == episodes and back.env == "arm.py:Arm"
    assert list(back.action_space) == list(back.observation_space[0]) == list(back[0].acts) == keys
    assert list(back[0].infos[0]) == ["z/y", "z", "b"]


def test_the_spaces_may_come_from_the_environment():
    episode = Trajectory(np.zeros((3, 4), np.float32), [0, 1], [1, 1])
    assert to_minari([episode], "pole-v0", env="CartPole-v1").env_spec.id == "CartPole-v1"
    assert from_minari("pole-v0") == [episode] and from_minari("pole-v0").env == "CartPole-v1"


@pytest.mark.parametrize(
    "keys, name, options",
    [
        (["a"], "old-v0", {}),
        (["a"], "old-v0/data", {}),
        (["a"], "", {}),
        (["a"], "new", {}),
        (["a"], "new-v0", {"data_format": "none"}),
        (["a"], "new-v0", {"env": "Nowhere-v0"}),
        (["a"], "new-v0", {"algorithm_name": 3}),
        (["a/b", "a%2Fb"], "new-v0", {}),
        (["."], "new-v0", {}),
    ],
)
def test_a_refused_export_changes_nothing(keys, name, options):
    to_minari(keyed("old"), "old-v0")
    before = files()
    with pytest.raises(InputError):
        to_minari(keyed(*keys), name, **options)
    assert files() == before and os.listdir() == ["old-v0"]


@pytest.mark.parametrize(
    "error, seen", [(OSError(28, "No space"), RunError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_an_export_cut_short_leaves_nothing(error, seen, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("h5py.Group.create_dataset", fail)
    with pytest.raises(seen):
        to_minari(keyed("a"), "new-v0")
    assert not os.listdir()
