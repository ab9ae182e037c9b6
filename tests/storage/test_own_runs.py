"""The code of a run that one has trained needs no trust, and that of any other file does."""

import shutil
import sys
from pathlib import Path

import pytest
import toys
from conftest import SMALL, as_a_strangers
from owncode import Plain

import ppo
from ppo.storage.archive import read_archive, write_archive

pytestmark = pytest.mark.usefixtures("no_curve")
ENV = "import toys\nopen('imported', 'w').close()\nclass Env(toys.Counter): pass\n"


def train(env=None, **settings):
    return ppo.train(env or toys.named("Counter"), **SMALL | {"steps": 64, "out": "run"} | settings)


def refused(source):
    with pytest.raises(ppo.InputError, match="--trust"):
        ppo.evaluate(source, episodes=1)


def test_every_checkpoint_of_ones_own_run_is_played(capsys):
    code = {"policy": Plain, "wrapper": toys.Doubled, "env_kwargs": {"length": 3}}
    train(keep_every=64, **code)
    run = ppo.train(resume="run", steps=128)
    assert "--trust" not in capsys.readouterr().out
    files = list(run.dir.glob("*.safetensors"))
    assert len(files) == 4
    for source in (run.dir.absolute(), ppo.load("run"), *files):
        assert ppo.evaluate(source, episodes=1).lengths == [3]


def test_a_copy_and_another_users_run_need_trust(monkeypatch, tmp_path):
    run = train()
    refused(as_a_strangers(run))
    refused(ppo.load("received"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    refused("run")


@pytest.mark.parametrize(
    ("entry", "change"),
    [
        ("config", {"env": "theirs.py:Env"}),
        ("config", {"wrapper": ["theirs.py:Env"]}),
        ("config", {"env_kwargs": {"length": 2}}),
        ("policy", {"name": "theirs.py:Env", "kwargs": {}}),
        ("architecture", {"encoder": "theirs.py:Env"}),
    ],
)
def test_a_strangers_file_in_ones_own_folder_needs_trust(entry, change):
    Path("theirs.py").write_text(ENV)
    content = read_archive(file := train().dir / "last.safetensors", "checkpoint")
    write_archive(file, "checkpoint", content | {entry: (content[entry] or {}) | change})
    refused("run")
    assert not Path("imported").exists()


def test_a_module_is_ones_own_only_where_it_was(monkeypatch, tmp_path):
    Path("theirs").mkdir()
    Path("mine_alone.py").write_text(ENV)
    shutil.copy("mine_alone.py", "theirs")
    path = list(sys.path)

    def as_a_new_process():
        sys.modules.pop("mine_alone", None)
        monkeypatch.setattr(sys, "path", list(path))

    as_a_new_process()
    train("mine_alone:Env")
    as_a_new_process()
    assert ppo.evaluate("run", episodes=1).returns
    as_a_new_process()
    monkeypatch.chdir("theirs")
    refused(tmp_path / "run")
    assert not Path("imported").exists()


def test_a_file_in_an_argument_is_ones_own_only_where_it_was(monkeypatch, tmp_path):
    Path("theirs").mkdir()
    Path("theirs/part.py").write_text(ENV)
    Path("part.py").write_text(
        "import ppo, torch\nclass Whole(ppo.ActorCritic): pass\n"
        "def Part(space): return torch.nn.Identity()\n"
    )
    train(policy="part.py:Whole", policy_kwargs={"encoder": "part.py:Part"})
    assert ppo.evaluate("run", episodes=1).returns
    monkeypatch.chdir("theirs")
    refused(tmp_path / "run")
    with pytest.raises(ppo.InputError, match="policy_kwargs is code"):
        train(init_from=tmp_path / "run", policy=f"{tmp_path}/part.py:Whole")
    assert not Path("imported").exists()


def test_without_a_home_the_run_goes_on_and_asks_for_trust(monkeypatch, tmp_path, capsys):
    Path("file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    assert train(quiet=False).status == "finished" and "--trust" in capsys.readouterr().out
    refused("run")
