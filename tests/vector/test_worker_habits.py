"""Ordinary code and machines, as a worker meets them."""

import gc
import os
import resource
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
import toys
from simulators import Simulator

from ppo import InputError, RunError, parallelEnv
from ppo.studies.job_pool import JobPool

PARSES = """
import argparse, toys
parser = argparse.ArgumentParser()
parser.add_argument("--size", default=3, required={required})
SIZE = parser.parse_args().size

class Env(toys.Match):
    size = SIZE
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_parses_the_command_line_gets_its_defaults(workers, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ppo", "train", "--steps", "1k"])
    Path("parses.py").write_text(PARSES.format(required=False))
    with parallelEnv("parses.py:Env", 1, workers=workers) as envs:
        assert envs.get_attr("size") == [3]
    assert sys.argv == ["ppo", "train", "--steps", "1k"]


def test_a_file_that_exits_when_imported_is_refused(monkeypatch, tmp_path):
    Path("demands.py").write_text(PARSES.format(required=True))
    with pytest.raises(InputError, match=r"(?s)demands.py called sys.exit\(2\).*__main__"):
        parallelEnv("demands.py:Env")
    monkeypatch.setattr(sys, "argv", ["script.py", "--size", "4"])
    monkeypatch.syspath_prepend(tmp_path)
    import demands

    with pytest.raises(InputError, match=r"in a worker called sys.exit\(2\)"):
        parallelEnv(demands.Env, 1, workers=1)


def test_a_file_in_an_unknown_users_home_is_refused():
    with pytest.raises(InputError, match="home folder ~nosuchuser"):
        parallelEnv("~nosuchuser/file.py:Env")


@pytest.mark.parametrize("how", ["input", "breakpoint", "pdb"])
def test_asking_for_the_terminal_says_how_to_get_it(how, capfd, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    envs = parallelEnv(Simulator, 1, workers=1, env_kwargs={"how": how})
    with envs, pytest.raises(RunError):
        envs.step([0])
    assert "use --workers 0" in capfd.readouterr().err


def test_a_default_socket_timeout_reaches_no_channel():
    class Impatient(toys.Slow):
        def __init__(self):
            super().__init__(0.1)
            socket.setdefaulttimeout(0.01)

    socket.setdefaulttimeout(0.01)
    try:
        with parallelEnv(Impatient, 2, workers=2) as envs, JobPool(1) as pool:
            time.sleep(0.1)
            assert envs.step([0, 0])[0].shape == (2, 1)
            assert pool.run(lambda report: time.sleep(0.1) or report(bytes(10**7)), len) == 10**7
    finally:
        socket.setdefaulttimeout(None)


def use_workers():
    parallelEnv(toys.Match, 2, workers=2).close()


def use_a_job():
    with JobPool(1) as pool:
        pool.run(lambda _: None, len)


@pytest.mark.parametrize("use", [use_workers, use_a_job])
@pytest.mark.slow
def test_too_few_descriptors_are_explained_and_none_leaks(use):
    use()  # so that nothing is left to import
    gc.collect()
    me, limits = psutil.Process(), resource.getrlimit(resource.RLIMIT_NOFILE)
    before, refusals = (me.num_fds(), me.children()), []
    lowest_free = os.open(os.devnull, os.O_RDONLY)
    os.close(lowest_free)
    for limit in range(lowest_free, lowest_free + 1000):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
        try:
            use()
            break
        except InputError as error:
            refusals.append(str(error))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    gc.collect()
    assert refusals and all("ulimit -n" in refusal for refusal in refusals)
    assert (me.num_fds(), me.children()) == before
