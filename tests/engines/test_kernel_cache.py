"""Trouble with numba's cache costs a compilation, and nothing else."""

import errno
import os

import numba
import pytest
import toys
from conftest import SMALL

import ppo
from ppo.accel.numba.kernels.jit import kernel


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def is_found_in_cache():
    @kernel()
    def double(x):
        return 2 * x

    assert double(21) == 42
    return bool(double.stats.cache_hits)


@pytest.mark.parametrize(
    ("files", "damage"),
    [
        ("*.nbi", lambda data: b""),
        ("*.nbi", lambda data: data[:-9]),
        ("*.nbc", lambda data: bytes(len(data))),
        ("*.nbc", lambda data: data[:-9]),
    ],
)
def test_a_damaged_entry_is_compiled_and_cached_again(files, damage, cache):
    assert [is_found_in_cache(), is_found_in_cache()] == [False, True]
    (path,) = cache.rglob(files)
    path.write_bytes(damage(path.read_bytes()))
    assert [is_found_in_cache(), is_found_in_cache()] == [False, True]


def test_an_index_that_can_be_neither_read_nor_replaced(cache):
    is_found_in_cache()
    (path,) = cache.rglob("*.nbi")
    path.unlink()
    path.mkdir()
    assert not is_found_in_cache()


def test_a_full_disk(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    assert [is_found_in_cache(), is_found_in_cache()] == [False, False]


def test_with_numba_turned_off_the_torch_engine_trains(monkeypatch, no_curve):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert ppo.train(toys.Match, steps=64, **SMALL | {"workers": 1}).engine == "torch"
