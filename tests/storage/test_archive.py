"""Content that safetensors' header can't hold."""

from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT

from ppo import InputError
from ppo.episodes import Trajectory, load_episodes, save_episodes
from ppo.episodes.trajectory import equal
from ppo.storage.archive import read_archive, write_archive

PATH = Path("file")


def episode(text):
    return Trajectory([[0.0], [1], [2]], [0, 1], [1, 2], [{"log": text}, {"log": [np.arange(2)]}])


@pytest.mark.slow
def test_episodes_with_over_100_mb_of_text_are_stored():
    save_episodes([long := episode("x" * 100_000_000)], PATH)
    assert load_episodes(PATH)[0].infos[0] == long.infos[0]


def test_a_version_2_file_of_episodes_opens():
    assert load_episodes(ROOT / "tests/fixtures/spilled-v2.safetensors") == [episode("é")]


def test_only_what_does_not_fit_gets_version_2(monkeypatch):
    monkeypatch.setattr("ppo.storage.archive.MAX_HEADER_BYTES", 2000)
    odd = [np.ones((2, 3)).T, np.zeros((0, 2), bool), np.float16(3), np.array(7, np.int8)]
    for data, version in [(odd, 1), ("x" * 2000, 2), (odd * 20, 2), ({"\udc80": odd}, 2)]:
        write_archive(PATH, "test", {"data": data})
        back = read_archive(PATH, "test")
        assert back["format_version"] == version and equal(back["data"], data)
    assert back["data"]["\udc80"][0].flags.writeable
    PATH.write_bytes(PATH.read_bytes().replace(np.float64(1).tobytes(), bytes(8), 1))
    with pytest.raises(InputError, match="checksum"):
        read_archive(PATH, "test")
