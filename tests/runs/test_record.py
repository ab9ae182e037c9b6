"""A run's folder says what ran in it, and holds no secret."""

import json
import platform
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import gymnasium as gym
import pytest
import toys
from conftest import ROOT, SMALL, finish, same_weights, start

import ppo
from ppo.storage.launches import read_launches

pytestmark = pytest.mark.usefixtures("no_curve")
KEY = "made-up-4711"
TASK = "import toys\nclass Task(toys.Service):\n    pass\n"


def train(env=toys.Match, **settings):
    return ppo.train(env, **{"steps": 128, "out": "run"} | SMALL | settings)


def launches(folder="run"):
    return json.loads(Path(folder, "launches.json").read_text())["launches"]


def copies(launch):
    return {Path(k).name: Path("run", v).read_text() for k, v in launch["sources"].items()}


def log():
    return Path("run/output.log").read_text(encoding="utf-8")


def git(*words):
    who = "-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"
    return subprocess.check_output(["git", *who, *words], text=True).strip()


def test_the_folder_says_what_ran(monkeypatch, capsys):
    monkeypatch.setattr(sys, "orig_argv", ["python", "my study.py", "--fast"])
    run = train("CartPole-v1", hidden=[8], eval_episodes=3)
    (launch,) = launches()
    assert launch["command"] == "python 'my study.py' --fast" and launch["sources"] == {}
    assert launch["versions"]["python"] == platform.python_version()
    assert launch["versions"]["brisk-ppo"] == ppo.__version__
    for name in ("torch", "numpy", "gymnasium", "numba", "tomli-w"):
        assert launch["versions"][name] == version(name)
    assert launch["parameters"] == (4 + 1) * 8 + (8 + 1) * 2 + (8 + 1)
    assert [launch[key] for key in ("engine", "device", "status")] == [
        "compiled",
        "cpu",
        "finished",
    ]
    assert launch["eval_return"] == run.eval_return == sum(launch["eval_returns"]) / 3
    assert not capsys.readouterr().out
    for said in ("Training for 128 steps", "100%  step 128", "Mean return over 3", "Time:"):
        assert log().count(said) == 1


def test_each_named_file_is_copied(monkeypatch):
    files = {
        "recorded_task.py": TASK,
        "net.py": "from owncode import Plain as Net\n",
        "loss.py": "import ppo\nclass Own(ppo.PPO):\n    pass\n",
        "watch.py": "def watch(run):\n    open('watch.py', 'a').write('# edited')\n",
        "wrap.py": "from toys import Doubled\n",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(".")
    gym.register("Recorded-v0", "recorded_task:Task")
    own = {"policy": "net.py:Net", "learner": "loss.py:Own", "callback": "watch.py:watch"}
    train("Recorded-v0", wrapper=["wrap.py:Doubled(3)", "TimeLimit(4)"], **own)
    assert copies(launches()[0]) == files
    train(lambda: toys.Match(), wrapper=toys.Doubled, out="objects")
    assert list(launches("objects")[0]["sources"]) == [__file__, toys.__file__]
    train(gym.wrappers.TimeLimit(toys.Match(), 3), num_envs=1, workers=None, out="made")
    assert list(launches("made")[0]["sources"]) == [toys.__file__]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_resume_adds_its_commit_and_files_and_loses_nothing():
    Path("task.py").write_text(TASK)
    git("init", "-q"), git("add", "task.py"), git("commit", "-qm", "first")
    git("remote", "add", "origin", f"https://me:{KEY}@example.org/x.git")
    train("task.py:Task", pause_at=64, eval_episodes=2)
    (first,), said = launches(), log()
    Path("task.py").write_text(TASK + "    bonus = 1\n")
    ppo.train(resume="run", quiet=True)
    kept, second = launches()
    assert kept == first and log().startswith(said) and "Resuming from step 64" in log()
    assert first["commit"] == second["commit"] == git("rev-parse", "HEAD")
    facts = [(one["dirty"], one["first_step"], one["steps"], one["status"]) for one in launches()]
    assert facts == [(False, 0, 64, "paused"), (True, 64, 128, "finished")]
    assert copies(first) == {"task.py": TASK} != copies(second)
    assert not any(KEY.encode() in file.read_bytes() for file in Path("run").iterdir())


def test_no_secret_is_recorded(monkeypatch):
    source = f"""{TASK}
    def step(self, action, password="in-a-default"):
        import os
        self.count = getattr(self, "count", 0) + 1
        if self.count > 20:
            raise OSError("refused", password, self.options, os.environ["SIM_TOKEN"], "{KEY}")
        return super().step(action)
    """
    Path("task.py").write_text(source)
    monkeypatch.setenv("SIM_TOKEN", "in-a-variable")
    words = "x.py", "--token", KEY, "--env-kwargs", '{"api_key": "in-an-argument"}'
    monkeypatch.setattr(sys, "orig_argv", words)
    with pytest.raises(ppo.RunError):
        train("task.py:Task", env_kwargs=words[-1])
    assert launches()[0]["status"] == "failed" and "refused" in log()
    for file in Path("run").iterdir():
        assert b"in-a" not in file.read_bytes() and KEY.encode() not in file.read_bytes()


def test_a_secret_is_known_by_the_attribute_that_it_was_given_to():
    source = "WORD = 'Sesame!!'.strip()\nNAME = 'password'\n"
    Path("give.py").write_text(f"{source}def give(run):\n    run.envs.set_attr(NAME, WORD)\n")
    train(callback="give.py:give")
    assert "WORD = '<secret>'.strip()" in copies(launches()[0])["give.py"]


def test_a_workers_warning_is_in_the_log():
    train(toys.Breaks, env_kwargs={"once": "once"}, workers=1, engine="torch", max_restarts=1)
    assert log().count("rebuilding environment") == 1 and "the cable came loose" in log()


@pytest.mark.parametrize("name", ["launches.json", "output.log", "git"])
def test_a_record_that_cannot_be_written_loses_no_run(name, monkeypatch, capsys):
    def block(run):
        Path("run", name).unlink(missing_ok=True) if run.steps == 64 else None
        Path("run", name).mkdir(exist_ok=True)

    monkeypatch.setattr("ppo.runs.recorder.read_launches", lambda _: [])
    if name == "git":
        monkeypatch.setattr("ppo.runs.recorder.git_state", lambda _: 1 / 0)
    run = train(callback=block)
    assert run.status == "finished" and same_weights(ppo.load("run"), run.policy)
    assert capsys.readouterr().err.count("can't record what ran") == 1


def test_a_damaged_record_is_kept_aside(capsys):
    train(pause_at=64)
    Path("run/launches.json").write_text("{ cut")
    ppo.train(resume="run", quiet=True)
    assert Path("run/launches.old.json").read_text() == "{ cut" and len(launches()) == 1
    assert "kept as launches.old.json" in capsys.readouterr().err


def test_a_folder_without_a_record_gets_one_from_its_resume_on():
    shutil.copytree(ROOT / "tests/fixtures/run-v2", "run")
    assert read_launches(Path("run")) == []
    run = ppo.train(resume="run", steps=1000, quiet=True)
    assert 0 < launches()[0]["first_step"] < launches()[0]["steps"] == run.steps


def test_version_1_opens():
    first, second = read_launches(ROOT / "tests/fixtures/launches-v1")
    assert (first.status, first.steps, first.dirty) == ("paused", 64, False)
    assert second.eval_returns == [5, 4] and second.versions["python"] == "3.11.7"
    assert second.sources == {"/home/me/study/task.py": "source-task-5b1f0c2e.py"}


@pytest.mark.slow
def test_each_seed_has_the_users_command_and_json_has_the_margins():
    flags = "train CartPole-v1 --steps 64 --num-envs 2 --rollout-length 32 --workers 0 --seeds 1"
    flags += " --eval-episodes 3 --json --out set"
    status, output, errors = finish(start("-m", "ppo", *flags.split()))
    assert status == 0, errors
    assert launches("set/seed-0")[0]["command"].endswith(f"-m ppo {flags}")
    assert json.loads(output)["runs"][0]["eval_return_margin"] >= 0
