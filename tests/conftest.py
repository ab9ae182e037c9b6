import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

ROOT = Path(__file__).resolve().parents[1]
# Keywords for a run that takes a moment.
SMALL = {"num_envs": 4, "rollout_length": 16, "minibatch_size": 32, "epochs": 2, "workers": 0}
SMALL |= {"eval_episodes": 0, "quiet": True, "seed": 0}
PLAIN_SHAPE = {"activation": "tanh", "layer_norm": False, "separate_critic": False}
PLAIN_SHAPE |= {"critic_hidden": None, "initial_std": 0.6}

torch.set_num_threads(1)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests load the runtime themselves
# A shell's background job ignores Ctrl-C, and the tests that send one would wait forever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def box(low, high, shape=None, dtype=np.float32):
    bounds = (np.full(np.shape(low) if shape is None else shape, b, dtype) for b in (low, high))
    return spaces.Box(*bounds, dtype=dtype)


OBSERVATION_SPACES = {
    "vector": box(-1, 1, (3,)),
    "scalar float64": box(-5, 5, (), np.float64),
    "matrix of integers": box(0, 9, (2, 3), np.int16),
    "discrete": spaces.Discrete(4, start=-2),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -1]]),
    "binary": spaces.MultiBinary((2, 2)),
    "nested": spaces.Dict(
        z=spaces.Tuple([spaces.Discrete(3), spaces.Dict(deep=box(-np.inf, np.inf, (2,)))]),
        a=spaces.MultiBinary(3),
    ),
}
ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": box(-2, 2, (2,)),
    "odd bounds": box([100, 0, -np.inf, -np.inf, 3], [1000, np.inf, -1, np.inf, 3]),
    "scalar float64": box(0.1, 0.3, (), np.float64),
    "integers": box([[0, -3], [0, 5]], [[2, 3], [255, 1000]], dtype=np.int32),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [9, 1]], start=[[1, 0], [0, -1]]),
    "binary": spaces.MultiBinary(3),
    "mixed": spaces.Dict(
        z=box(-1, 3, (2,)), a=spaces.Tuple([spaces.Discrete(3), box(0, 1, ()), spaces.Discrete(2)])
    ),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def apart_from_the_users_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def as_a_strangers(run):
    """A run is one's own only where it was trained."""
    return shutil.copytree(run.dir, "received", dirs_exist_ok=True)


@pytest.fixture
def no_curve(monkeypatch):
    """Drawing takes longer than a small run does."""
    monkeypatch.setattr("ppo.runs.checkpointer.draw_curve", lambda *_: None)


def start(*words, **options):
    """Python in a new process that has no display, and finds the project and the toys."""
    env = {k: v for k, v in os.environ.items() if k not in ("DISPLAY", "WAYLAND_DISPLAY")}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    env |= options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, words)], env=env, **pipes | options)


def finish(process):
    """(status, output, errors)"""
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    return process.returncode, output, errors


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)
