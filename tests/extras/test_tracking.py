"""Trackers are real here, but offline: their stores are in the test's own folder."""

import importlib.util
import json
import shutil
import threading
from pathlib import Path

import pytest
from conftest import ROOT, SMALL, finish, same_weights, start

import ppo
from ppo.extras.tracking import callback as tracking
from ppo.extras.tracking.trackers import Tracked

pytestmark = pytest.mark.usefixtures("no_curve")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_EXPERIMENT_NAME": ""}
    variables |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR"):
        variables[f"WANDB_{name}"] = str(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def train(**settings):
    return ppo.train("CartPole-v1", **SMALL | {"out": "run", "steps": 256} | settings)


@pytest.fixture
def fake(monkeypatch):
    """A tracker that keeps what it gets, and calls `trouble` with each method's name."""

    class Fake:
        steps, ids, endings = [], [], []
        trouble = staticmethod(lambda method: None)

        def __init__(self, about, earlier):
            self.trouble("open")
            self.ids.append(earlier and earlier.id)
            self.earlier = earlier

        def begin(self):
            self.trouble("begin")
            return self.earlier or Tracked("first", 0)

        def send(self, rows):
            self.trouble("send")
            self.steps.extend(row["steps"] for row in rows)

        def finish(self, status, steps, score, policy):
            self.trouble("finish")
            self.endings.append(status)

    real = importlib.util.find_spec
    monkeypatch.setattr("importlib.util.find_spec", lambda n, *a: n == "wandb" or real(n, *a))
    monkeypatch.setitem(tracking.TRACKERS, "wandb", Fake)
    return Fake


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_package_is_refused_before_any_work(name, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda *_: None)
    for more in ({}, {"seeds": 2}):
        with pytest.raises(ppo.InputError, match=f'pip install "{name}"'):
            train(track=name, **more)
    assert not Path("run").exists()


@pytest.mark.parametrize("method", ["open", "begin", "send", "finish"])
def test_a_failure_is_one_warning_and_a_resume_makes_up_for_it(method, fake, capsys):
    def fail(called):
        if called == method:
            raise ConnectionError("no route")

    fake.trouble = staticmethod(fail)
    run = train(track="wandb")
    assert run.status == "finished" and same_weights(run.policy, train(out="plain").policy)
    assert capsys.readouterr().err.count("wandb failed: ConnectionError: no route") == 1
    fake.trouble = staticmethod(lambda method: None)
    ppo.train(resume="run", quiet=True)
    # Rows that a tracker may have lost from its buffer are sent again.
    times = 2 if method == "finish" else 1
    assert fake.steps == [64, 128, 192, 256] * times and fake.endings[-1] == "finished"


def test_a_tracker_that_hangs_holds_up_no_update(fake, monkeypatch, capsys):
    released = threading.Event()
    fake.trouble = staticmethod(lambda method: method == "begin" and released.wait(30))
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", 0.05)
    before = set(threading.enumerate())
    assert train(track="wandb").status == "finished" and not fake.steps
    assert "lacks the end of this run" in capsys.readouterr().err
    released.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(5)


def test_a_run_set_back_by_a_kill_repeats_no_row(fake):
    train(track="wandb", pause_at=64)
    shutil.copy("run/last.safetensors", "early")
    ppo.train(resume="run", pause_at=192, quiet=True)
    shutil.copy("early", "run/last.safetensors")
    ppo.train(resume="run", quiet=True)
    assert fake.steps == [64, 128, 192, 256] and fake.ids == [None, "first", "first"]


def test_a_copy_gets_a_tracked_run_of_its_own_and_a_moved_folder_keeps_its(fake):
    train(track="wandb", pause_at=128)
    shutil.copytree(Path("run").rename("moved"), "run")
    ppo.train(resume="run", quiet=True)
    assert fake.ids == [None, None] and fake.steps[2:] == [64, 128, 192, 256]
    ppo.train(resume="moved", quiet=True)
    assert fake.ids[-1] == "first" and fake.steps[6:] == [192, 256]


def test_the_note_of_version_1_is_read(fake):
    train(pause_at=128)
    shutil.copy(ROOT / "tests/fixtures/tracker-v1.json", "run/tracker.json")
    ppo.train(resume="run", track="wandb", quiet=True)
    assert fake.ids == ["k3x9q2ab"] and fake.steps == [128, 192, 256]


def test_a_run_that_fails_at_once_leaves_no_folder(fake):
    class Broken(ppo.Callback):
        def on_rollout(self, run, rollout):
            raise KeyError

    with pytest.raises(ppo.RunError):
        train(track="wandb", callback=Broken())
    assert fake.endings == ["failed"] and not Path("run").exists()


@pytest.mark.slow
def test_wandb_gets_settings_rows_and_policy_across_a_resume():
    wandb = pytest.importorskip("wandb")
    try:
        train(track="wandb", pause_at=128, eval_episodes=1)
        Path("wandb").rename("wandb-before")  # its folders are named by the second
        Path("wandb").mkdir()
        run = ppo.train(resume="run", quiet=True)
    finally:
        wandb.teardown()
    files = [next(Path(name).glob("offline-run-*/*.wandb")) for name in ("wandb-before", "wandb")]
    noted = json.loads(Path("run/tracker.json").read_text())
    assert [file.stem for file in files] == [f"run-{noted['id']}"] * 2
    records = [record for file in files for record in wandb_records(file)]
    rows = [wandb_values(r.history.item) for r in records if r.HasField("history")]
    assert [row["_step"] for row in rows] == [64, 128, 192, 256]
    assert [row["kl"] for row in rows] == run.metrics["kl"]
    assert any(wandb_values(r.config.update).get("rollout_length") == 16 for r in records)
    assert {"final_return": run.eval_return} in [wandb_values(r.summary.update) for r in records]
    (entry,) = [r.artifact for r in records if r.HasField("artifact")][-1].manifest.contents
    assert same_weights(ppo.load(entry.local_path), run.policy)


KILLED = """
import os, time, ppo

def kill(run):
    time.sleep(2.2 if run.steps == 128 else 0)  # so that rows are sent, and then saved
    if run.steps == 256:
        os.kill(os.getpid(), 9)

ppo.train("CartPole-v1", out="run", track="wandb", steps=320, callback=kill, **{settings})
"""


@pytest.mark.slow
def test_offline_wandb_gets_the_rows_from_before_a_kill():
    wandb = pytest.importorskip("wandb")
    assert finish(start("-c", KILLED.format(settings=SMALL | {"engine": "torch"})))[0] == -9
    killed = set(Path().glob("wandb/offline-run-*/*.wandb"))
    try:
        ppo.train(resume="run", quiet=True)
    finally:
        wandb.teardown()
    (file,) = set(Path().glob("wandb/offline-run-*/*.wandb")) - killed
    rows = [wandb_values(r.history.item) for r in wandb_records(file) if r.HasField("history")]
    assert [row["_step"] for row in rows] == [64, 128, 192, 256, 320]


def wandb_records(file):
    """Its log is LevelDB's: after 7 bytes, pieces with a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def wandb_values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_mlflow_gets_a_resumed_run_and_a_set():
    mlflow = pytest.importorskip("mlflow")

    def log(run):
        run.log("../odd (name)", 1)

    train(track="mlflow", pause_at=128, eval_episodes=1, callback=log)
    run = ppo.train(resume="run", epochs=1, quiet=True, callback=log)
    client = mlflow.MlflowClient()
    experiment = [client.get_experiment_by_name("CartPole-v1").experiment_id]
    (tracked,) = client.search_runs(experiment)
    history = sorted(
        (m.step, m.value) for m in client.get_metric_history(tracked.info.run_id, "kl")
    )
    assert history == list(zip([64, 128, 192, 256], run.metrics["kl"], strict=True))
    assert tracked.data.params["epochs"] == "2" and tracked.data.tags["changed.epochs"] == "1"
    assert tracked.data.metrics["final_return"] == run.eval_return
    assert tracked.data.metrics["___odd _name_"] == 1 and tracked.info.status == "FINISHED"
    policy = client.download_artifacts(tracked.info.run_id, "policy.safetensors", ".")
    assert same_weights(ppo.load(policy), run.policy)

    train(track="mlflow", out="set", seeds=2, engine="torch")
    seeds = client.search_runs(experiment, "tags.`set` = 'set'")
    assert sorted(one.data.params["seed"] for one in seeds) == ["0", "1"]
    assert [one.data.metrics["steps"] for one in seeds] == [256, 256]


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
def test_a_copy_leaves_the_originals_mlflow_run_alone(is_released):
    client = pytest.importorskip("mlflow").MlflowClient()
    train(track="mlflow", pause_at=128)
    if is_released:  # whose note didn't say which folder it was for
        noted = json.loads(Path("run/tracker.json").read_text())
        del noted["inode"]
        Path("run/tracker.json").write_text(json.dumps(noted))
    shutil.copytree("run", "copy")
    runs = {"copy": ppo.train(resume="copy", lr=0.01), "run": ppo.train(resume="run")}
    tracked = client.search_runs([client.get_experiment_by_name("CartPole-v1").experiment_id])
    assert sorted(one.info.run_name for one in tracked) == ["copy", "run"]
    for one in tracked:
        run, history = runs[one.info.run_name], client.get_metric_history(one.info.run_id, "kl")
        assert [m.value for m in sorted(history, key=lambda m: m.step)] == run.metrics["kl"]
        policy = client.download_artifacts(one.info.run_id, "policy.safetensors", ".")
        assert same_weights(ppo.load(policy), run.policy)


@pytest.mark.slow
def test_mlflow_gets_a_studys_trials_as_a_group():
    mlflow = pytest.importorskip("mlflow")
    small = SMALL | {"eval_episodes": 1, "steps": 64, "engine": "torch"}
    ppo.tune("CartPole-v1", trials=1, check_seeds=1, out="study", track="mlflow", **small)
    runs = mlflow.search_runs(experiment_names=["CartPole-v1"], output_format="list")
    names = sorted(run.info.run_name.rpartition("-")[0] for run in runs)
    assert names == ["study/check-untuned", "study/trial-0"]
    assert all(run.data.tags["set"] == "study" and run.data.metrics["final_return"] for run in runs)
    assert not [path for path in Path("study").iterdir() if path.is_dir()]


@pytest.mark.parametrize("asked", [{}, {"track": "wandb"}])
def test_trials_are_tracked_only_when_asked(asked, monkeypatch):
    pytest.importorskip("optuna")

    def stop(request, stack):
        raise LookupError(request.given.get("track"))

    monkeypatch.setattr("ppo.studies.study.open_study", stop)
    Path("run.toml").write_text('track = "mlflow"')
    with pytest.raises(LookupError, match=str(asked.get("track"))):
        ppo.tune("CartPole-v1", config="run.toml", **asked)
