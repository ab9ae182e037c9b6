"""However a program ends, its environments are shut down and no process is left."""

import gc
import os
import signal
import time
import weakref
from functools import partial
from pathlib import Path

import pytest
from conftest import ROOT, finish, is_gone, start, wait_until
from simulators import Logging, Simulator, count, pids, shut_down

from ppo import RunError, parallelEnv
from ppo.studies.job_pool import JobPool
from ppo.vector.status import STEP, Status
from ppo.vector.workers import ending
from ppo.vector.workers.ending import sparing_collections


@pytest.fixture(autouse=True)
def leaves_no_process(in_empty_folder):
    yield
    wait_until(lambda: all(map(is_gone, pids())), 5)


@pytest.fixture
def impatient(monkeypatch):
    for name, seconds in {"FINISH": 0.5, "HUNG": 1.5, "CLOSE": 1}.items():
        monkeypatch.setattr(ending, f"{name}_SECONDS", seconds)


def simulators(n=4, step_timeout=None, **kwargs):
    return parallelEnv(Simulator, n, workers=2, env_kwargs=kwargs, step_timeout=step_timeout)


def test_closing_does_not_wait_for_an_environments_threads_and_daemons(capfd):
    simulators(helpers=True).close()
    assert shut_down() == 4 and not capfd.readouterr().err


@pytest.mark.parametrize("workers", [0, 1])
def test_a_log_that_close_forgets_is_written_whatever_holds_the_environment(workers):
    sources = [partial(Logging, holder) for holder in ("nothing", "cycle", "thread")]
    with parallelEnv(sources, workers=workers) as envs:
        envs.step([0] * 3)
    assert [log.read_text() for log in Path().glob("*.txt")] == ["stepped"] * 3


def test_a_slow_close_is_waited_for_and_explained(capfd):
    simulators(closing=0.7).close()
    assert shut_down() == 4
    assert "waiting for environments 0 to 1, 2 to 3 to close" in capfd.readouterr().err


@pytest.mark.parametrize("how", ["step", "hang"])
def test_copies_in_mid_step_are_shut_down(how, impatient):
    with simulators(how=how) as envs:
        envs.step_async([0] * 4)
        wait_until(lambda: count("stepped") >= 2)
    assert shut_down() == 4


@pytest.mark.parametrize("trouble", [{"how": "hang in C"}, {"closing": 600}])
@pytest.mark.slow
def test_a_hung_worker_is_killed_in_the_end(trouble, impatient, capfd):
    with simulators(**trouble) as envs:
        envs.step_async([0] * 4)
        wait_until(lambda: count("stepped") >= 2)
    assert all(map(is_gone, pids())) and "warning: killed environments" in capfd.readouterr().err


def test_each_copy_has_its_own_time_to_close(monkeypatch):
    status, now = Status(phase=STEP), 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    countdown = ending.Countdown(status, os.getpid())
    status.phase = ending.CLOSING
    for status.env in range(3):
        assert not countdown.is_over()
        now += 59
        assert not countdown.is_over()
    now += 2
    assert countdown.is_over()


def test_one_workers_crash_shuts_down_the_others(impatient):
    with pytest.raises(RunError, match="SIGSEGV"), simulators() as envs:
        envs.set_attr("how", ["segfault", "step", "hang", "step"])
        envs.step([0] * 4)
    assert shut_down() == 2


def test_a_timed_out_worker_shuts_down_its_copies():
    with simulators(step_timeout=0.3) as envs:
        envs.set_attr("how", ["hang", "step", "step", "step"])
        with pytest.raises(RunError, match="environment 0 timed out"):
            envs.step([0] * 4)
        assert shut_down() == 2
        envs.set_attr("how", "step")
        assert envs.step([0] * 4)[0].shape == (4, 1)
    assert shut_down() == 6


SCRIPT = """
import sys, simulators
from ppo import parallelEnv
from ppo.runs.signals import SignalGuard

how, closing, steps = sys.argv[1:]
kwargs = {"how": how, "closing": float(closing)}
envs = parallelEnv(simulators.Simulator, 2, workers=2, env_kwargs=kwargs)
for _ in range(int(steps)):
    envs.step([0, 0])
"""


def test_environments_that_were_never_closed_are_shut_down_at_exit():
    assert finish(start("-c", SCRIPT, "step", 0, 1))[0] == 0
    assert shut_down() == 2
    assert finish(start("-c", SCRIPT.replace("workers=2", "workers=0"), "step", 0, 1))[0] == 0
    assert count("closed") == 4


def test_slow_closes_may_together_outlast_the_limit(impatient):
    simulators(8, closing=0.4).close()
    assert shut_down() == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "closing", "closed"), [("step", 4, 2), ("hang", 0, 2), ("hang in C", 0, 0)]
)
def test_workers_shut_down_when_their_parent_is_killed(how, closing, closed):
    process = start("-c", SCRIPT, how, closing, 10**6)
    wait_until(lambda: count("stepped") == 2)
    process.kill()
    finish(process)
    assert shut_down() == closed


def test_an_orphaned_worker_with_a_stuck_thread_ends_and_so_do_its_processes():
    process = start("-c", SCRIPT.replace('{"how"', '{"helpers": True, "how"'), "step", 0, 10**6)
    wait_until(lambda: count("stepped") == 2)
    process.kill()
    assert not finish(process)[2] and shut_down() == 2


@pytest.mark.slow
def test_a_command_writes_the_files_that_its_own_process_left_open():
    words = [
        "--num-envs",
        "2",
        "--workers",
        "0",
        "--rollout-length",
        "4",
        "--steps",
        "8",
        "--eval-episodes",
        "0",
    ]
    assert finish(start(ROOT / "train.py", "--env", "simulators:Simulator", *words))[0] == 0
    assert shut_down() == 2


def test_a_second_ctrl_c_does_not_wait_for_a_slow_close():
    guarded = "SignalGuard.owns_process = True\nwith SignalGuard():\n    envs.close()"
    process = start("-c", SCRIPT + guarded, "step", 600, 0)
    wait_until(lambda: count("closing") == 2)
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        time.sleep(0.2)
    assert process.wait(5) == 130
    wait_until(lambda: all(map(is_gone, pids())), 5)
    finish(process)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGINT, "--workers 2"),
        (signal.SIGTERM, "--workers 0 --seeds 2"),
        (signal.SIGINT, "--workers 1 --seeds 2"),
    ],
)
def test_a_signal_in_mid_rollout_shuts_every_copy_down(number, flags):
    words = f"--num-envs 2 --rollout-length 4096 --steps 1M --quiet {flags}".split()
    process = start(ROOT / "train.py", "--env", "simulators:Simulator", *words)
    wait_until(lambda: count("stepped") >= 2)
    process.send_signal(number)
    assert finish(process)[0] == 128 + number
    assert shut_down() == count("built")


def test_a_job_runs_atexit_and_writes_its_files():
    with JobPool(1) as pool:
        pool.run(lambda _: Simulator(helpers=True).close(), len)
    assert shut_down() == 1


def test_a_hung_job_is_killed_in_the_end(monkeypatch, capfd):
    monkeypatch.setattr("ppo.studies.job_pool.GRACE_SECONDS", 0.5)

    def run(how):
        return pool.run(lambda _: Simulator(how).step(0), len)

    def stop_once_stuck():
        if count("stepped"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), JobPool(1) as pool:
        list(pool.each(run, ["hang in C"], stop_once_stuck))
    assert "warning: killed 1 run" in capfd.readouterr().err


def test_an_environment_is_still_collected_once_a_library_is_spared():
    class Cyclic:
        pass

    env = Cyclic()
    env.itself = env
    try:
        with sparing_collections():
            library = Cyclic()
            library.itself = library
        left = weakref.ref(env), weakref.ref(library)
        del env, library
        gc.collect()
        assert [one() is None for one in left] == [True, False]
    finally:
        gc.unfreeze()
