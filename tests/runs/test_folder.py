"""Whatever happens to a run's folder and its files, no work is lost or overwritten."""

import errno
import fcntl
import shutil
from pathlib import Path

import pytest
import toys
from conftest import SMALL

import ppo
from ppo import InputError, RunError, train

pytestmark = pytest.mark.usefixtures("no_curve")


@pytest.fixture(autouse=True)
def saves_often(monkeypatch, tmp_path):
    monkeypatch.setattr("ppo.runs.checkpointer.SAVE_SECONDS", 0)
    monkeypatch.setattr("ppo.runs.checkpointer.SAVE_SHARE", 1e9)
    monkeypatch.setattr("ppo.runs.checkpointer.ROW_SECONDS", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def train_while_replaced(remove):
    """A run whose folder is taken away after two updates, and whose name another run takes."""

    def replace(run):
        if run.steps == 128:
            remove()
            train(toys.Slide, steps=64, out="run", **SMALL)
            theirs.update(contents("run"))

    theirs = {}
    try:
        return train(toys.Match, steps=256, out="run", tensorboard=True, callback=replace, **SMALL)
    finally:
        assert contents("run") == theirs


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda run: Path(run).rename("moved")])
def test_a_run_whose_folder_is_gone_is_saved_elsewhere(tmp_path, remove, capsys):
    with pytest.raises(RunError, match="deleted or moved") as raised:
        train_while_replaced(lambda: remove("run"))
    assert "up to step 128 is saved in" in capsys.readouterr().err
    (rescued,) = tmp_path.glob("ppo-rescued-*")
    assert ppo.load(rescued).trained_steps == 256 and "unharmed" not in str(raised.value)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"half")])
def test_without_a_whole_last_checkpoint_nothing_is_touched_and_best_is_offered(harm):
    train(toys.Match, steps=128, out="run", **SMALL)
    harm(Path("run/last.safetensors"))
    before = contents("run")
    with pytest.raises(InputError, match="--init-from .*run/best.safetensors"):
        train(resume="run", steps=256)
    assert contents("run") == before


@pytest.mark.parametrize("name", ["metrics.csv", "best.safetensors", "curve.png"])
def test_checkpoints_go_on_when_another_file_cannot_be_written(name, capsys, monkeypatch):
    def spoil(run):
        if run.steps == 128:
            (run.dir / name).unlink(missing_ok=True)
            (run.dir / name).mkdir()
        if run.steps == 256:
            assert ppo.load(run.dir).trained_steps == 192

    monkeypatch.setattr("ppo.runs.checkpointer.draw_curve", ppo.report.curve.draw_curve)
    run = train(toys.Counter, env_kwargs={"length": 99}, steps=256, callback=spoil, **SMALL)
    assert ppo.load(run.dir).trained_steps == 256 and capsys.readouterr().err.count(f" {name}") == 1


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_filesystem_without_locks_still_trains(number, monkeypatch):
    def refuse(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    train(toys.Match, steps=128, pause_at=64, out="run", **SMALL)
    assert train(resume="run", quiet=True).steps == 128
