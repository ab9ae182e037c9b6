"""A run that is stopped and resumed equals an unbroken one."""

import csv
import errno
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import toys
from conftest import ROOT, SMALL, finish, is_gone, same_weights, start, wait_until

import ppo
from ppo import InputError, train

pytestmark = pytest.mark.usefixtures("no_curve")


def rows(folder):
    with Path(folder, "metrics.csv").open() as file:
        return [
            {k: v for k, v in row.items() if "seconds" not in k} for row in csv.DictReader(file)
        ]


def assert_same_run(first, second):
    assert rows(first) == rows(second)
    for best in (False, True):
        assert same_weights(ppo.load(first, best=best), ppo.load(second, best=best))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"engine": "torch"}),
        ("Pendulum-v1", {"max_episode_steps": 37, "wrapper": "FrameStackObservation(2)"}),
        ("Taxi", {"max_episode_steps": 21}),
        (toys.MaskedRecall, {"recurrent": True}),
        (toys.Picture, {}),
        (toys.UsesGlobals, {}),
        (toys.OwnGenerator, {}),
        (toys.OldStyle, {"rollout_length": 15}),
    ],
)
@pytest.mark.slow
def test_resuming_is_exact_whatever_the_workers(env, settings, capsys):
    settings = SMALL | settings | {"steps": 640}
    train(env, out="whole", **settings)
    assert train(env, out="broken", pause_at=100, **settings).status == "paused"
    train(resume="broken", pause_at=400, workers=2, quiet=True)
    assert train(resume="broken", workers=0, quiet=True).status == "finished"
    assert_same_run("whole", "broken")
    assert "afresh" not in capsys.readouterr().err


def test_a_curriculums_attributes_come_back():
    def harder(run):
        if run.steps == 64:
            run.envs.set_attr("length", 7)

    settings = SMALL | {"steps": 256, "callback": harder}
    train(toys.Counter, out="whole", **settings)
    train(toys.Counter, out="broken", pause_at=128, **settings)
    train(resume="broken", callback=harder, quiet=True)
    assert_same_run("whole", "broken")


def test_episodes_that_cannot_be_replayed_start_afresh_and_say_so(capsys, monkeypatch):
    monkeypatch.setattr("ppo.vector.replay.episode_state.MAX_REPLAY_STEPS", 20)
    for env, length in [(toys.Unrepeatable, 5), (toys.Counter, 99)]:
        run = train(env, env_kwargs={"length": length}, steps=256, pause_at=128, **SMALL)
        assert train(resume=run.dir, quiet=True).steps == 256
        assert "4 of 4 episodes in progress could not be replayed" in capsys.readouterr().err


def test_more_steps_extend_a_finished_run():
    settings = SMALL | {"lr_schedule": "constant"}
    train("CartPole-v1", out="whole", steps=256, **settings)
    train("CartPole-v1", out="extended", steps=128, **settings)
    assert train(resume=True, out="extended", quiet=True).steps == 128  # nothing is left to do
    train(resume="extended", steps=256, quiet=True)
    assert_same_run("whole", "extended")


def test_a_changed_setting_is_applied_and_recorded_or_refused():
    train("CartPole-v1", out="run", steps=999, pause_at=64, lr_schedule="constant", **SMALL)
    config = Path("run/config.toml")
    before = config.read_text()
    for refused in [{"hidden": [8]}, {"seed": 1}, {"env": "CartPole-v0"}, {"steps": 10}]:
        with pytest.raises(InputError, match=f"--{next(iter(refused))}"):
            train(resume="run", **refused)
    assert config.read_text() == before
    config.write_text(before.replace("lr = 0.0007", "lr = 0.5e-3"))
    run = train(resume="run", num_envs=3, engine="torch", pause_at=100, quiet=True)
    assert run.metrics["lr"] == [0.0007, 0.0005] and run.metrics["steps"] == [64, 112]
    assert run.learner.state_dict()["adam"]["actor.bias"][0] == 8  # Adam crossed engines
    run = train(resume="run", pause_at=150, quiet=True)
    assert run.steps == 160 and run.engine == "torch"
    assert config.read_text().count("# at step 64: lr 0.0007 -> 0.0005") == 1


def test_an_object_must_be_passed_again():
    factory = lambda: toys.Match()  # noqa: E731
    train(factory, out="run", steps=128, pause_at=64, **SMALL)
    with pytest.raises(InputError, match="Pass it again"):
        train(resume="run")
    assert train(factory, resume="run", quiet=True).steps == 128


def test_what_a_kill_leaves_behind_is_cleared_up():
    settings = SMALL | {"steps": 256}
    train("CartPole-v1", out="whole", **settings)
    train("CartPole-v1", out="broken", pause_at=128, **settings)
    with open("broken/metrics.csv", "a") as file:
        file.write("192,0.1,9,9" + ",0" * 15 + "\n25")
    Path("broken/.last.safetensors.1.partial").write_bytes(b"half")
    train(resume="broken", quiet=True)
    assert_same_run("whole", "broken")
    assert not list(Path("broken").glob("*.partial"))
    Path("early").mkdir()  # killed before the first save
    Path("early/config.toml").write_text(Path("whole/config.toml").read_text())
    train(resume="early", quiet=True)
    assert_same_run("whole", "early")


def test_a_kill_between_any_two_files_of_a_save_loses_nothing(monkeypatch):
    replace, left = os.replace, []

    def replace_and_copy(source, target):
        replace(source, target)
        if Path(target).parent.name == "whole":
            left.append(shutil.copytree("whole", f"killed-{len(left)}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_copy)
        train("CartPole-v1", out="whole", keep_every=64, **SMALL | {"steps": 128})
    saved = [{file.stem for file in Path(folder).glob("[!.]*.safetensors")} for folder in left]
    assert {"best", "step-64"} in saved
    for folder in left:
        train(resume=folder, quiet=True)
        assert_same_run("whole", folder)
        assert sorted(os.listdir(folder)) == sorted(os.listdir("whole"))


def test_a_policy_is_not_trained_over_where_the_disk_never_had_room_for_a_checkpoint(monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ppo.RunError, match="No space left"):
        patch.setattr("ppo.runs.checkpointer.write_checkpoint", no_room)
        patch.setattr("tempfile.tempdir", ".")
        train(toys.Match, out="run", steps=64, **SMALL)
    with pytest.raises(InputError, match=r"--init-from .*best"):
        train(resume="run", quiet=True)


def test_an_interrupt_in_a_notebook_returns_the_run(monkeypatch):
    def interrupt(run):
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(toys.Match, out="script", callback=interrupt, **SMALL)
    monkeypatch.setattr("ppo.launch.in_notebook", lambda: True)
    run = train(toys.Match, callback=interrupt, **SMALL)
    assert run.status == "interrupted" and same_weights(run.policy, ppo.load("script"))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_signals_and_a_kill_change_nothing():
    env = toys.named("Slow")
    flags = [
        "--num-envs",
        "2",
        "--rollout-length",
        "8",
        "--seed",
        "0",
        "--steps",
        "100k",
        "--out",
        "run",
        "--quiet",
    ]
    words = ["--env", env, "--env-kwargs", '{"seconds": 0.005}', *flags]
    for number, status in [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        last, metrics = Path("run/last.safetensors"), Path("run/metrics.csv")
        saved = last.read_bytes() if last.exists() else None
        count = len(rows("run")) if metrics.exists() else 0
        process = start(ROOT / "train.py", *words)
        wait_until(lambda: metrics.exists() and len(rows("run")) > count + 2)  # noqa: B023
        if number == signal.SIGKILL:  # after a save by the clock
            wait_until(lambda: last.read_bytes() != saved)  # noqa: B023
        workers = [child.pid for child in psutil.Process(process.pid).children()]
        process.send_signal(number)
        found, _, errors = finish(process)
        assert found == status and workers
        wait_until(lambda: all(map(is_gone, workers)), 5)  # noqa: B023
        if number != signal.SIGKILL:
            assert errors.count("\n") == 1 and errors.endswith("train.py --resume run\n")
            assert ppo.load("run").trained_steps == int(rows("run")[-1]["steps"])
        words = ["--resume", "run", "--quiet"]
    fast = {"pause_at": ppo.load("run").trained_steps + 64, "eval_episodes": 0, "quiet": True}
    train(resume="run", **fast)
    train(config="run/config.toml", out="whole", env_kwargs={"seconds": 0}, workers=0, **fast)
    assert_same_run("whole", "run")


def test_a_second_ctrl_c_exits_at_once():
    program = """
import os, signal, time
from ppo.runs.signals import SignalGuard
SignalGuard.owns_process = True
with SignalGuard():
    for word in ("held", "ignored"):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        print(word, flush=True)
"""
    assert finish(start("-c", program))[:2] == (130, "held\n")
