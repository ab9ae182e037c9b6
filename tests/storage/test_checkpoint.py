"""Checkpoints: what they keep, and what is refused."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import toys
from conftest import ROOT, SMALL, same_weights

import ppo
from ppo import InputError
from ppo.storage.archive import read_archive, write_archive
from ppo.world import Ensemble

FIXTURE = ROOT / "tests/fixtures/run-v1"
pytestmark = pytest.mark.usefixtures("no_curve")


@pytest.fixture
def file():
    return ppo.train("CartPole-v1", steps=64, **SMALL).dir / "best.safetensors"


def rewrite(file, change):
    """Alter a file's content, and give it a checksum that fits."""
    content = read_archive(file, "checkpoint")
    change(content)
    write_archive(file, "checkpoint", content)


def test_a_version_1_run_opens_and_resumes():
    expected = json.loads((FIXTURE.parent / "run-v1.json").read_text())
    policy = ppo.load(FIXTURE)
    states = torch.tensor(expected["states"])
    assert np.allclose(policy.predict(states), expected["actions"], atol=1e-5)
    assert np.allclose(policy.act(states)["v"].detach(), expected["values"], atol=1e-4)
    shutil.copytree(FIXTURE, "run")
    run = ppo.train(resume="run", quiet=True)
    assert run.metrics["steps"] == [64, 128, 192, 256] and run.policy.inputs.vector.count == 256


def test_a_version_1_policy_with_an_image_nested_spaces_and_memory_opens():
    policy = ppo.load(FIXTURE.parent / "nested-v1.safetensors")
    rest = {"z": (1, {"deep": [0.5, -1.0]}), "a": [1, 0, 1]}
    obs = {"frame": np.arange(192, dtype=np.uint8).reshape(8, 8, 3), "rest": rest}
    for expected in ([0.950063, 1.068310, 0, 0.518545, 0], [0.948174, 1.070297, 0, 0.519144, 0]):
        action = policy.predict(obs)
        assert [*action["z"], *action["a"]] == pytest.approx(expected, abs=2e-5)


def test_a_version_1_run_with_a_learned_model_opens_and_resumes():
    shutil.copytree(FIXTURE.parent / "model-run-v1", "run")
    assert ppo.load("run").predict([1, 0, 0.5]) == pytest.approx([-0.029873], abs=1e-5)
    after = Ensemble.load("run").predict([[1, 0, 0.5]], [[1.0]]).next_obs
    assert after[:, 0, 2] == pytest.approx([-0.645909, -0.111928], abs=1e-4)
    run = ppo.train(resume="run", quiet=True)
    assert run.metrics["steps"] == [20, 40] and len(run.learner.buffer) == 40


@pytest.mark.skipif(np.__version__ < "2", reason="its episodes replay only as NumPy 2 rounds")
def test_a_version_2_run_with_its_users_code_opens_and_resumes():
    shutil.copytree(FIXTURE.parent / "run-v2", "run")
    assert ppo.load("run", trust=True).predict([1, 0, 0.5]) == pytest.approx([-0.800396], abs=1e-5)
    run = ppo.train(resume="run", quiet=True)
    # The bonus depends on the callback's state, the global generators and the episodes under way.
    assert run.metrics["bonus"] == pytest.approx([0.23674, -0.17296, -0.60310, -0.85186], abs=1e-3)
    assert run.policy.predict([1, 0, 0.5]) == pytest.approx([-0.531447], abs=1e-2)


def test_a_version_2_network_opens():
    policy = ppo.load(FIXTURE.parent / "network-v2.safetensors")
    assert policy.predict({"seen": [0.3, -0.7]}) == pytest.approx([1.256719, 0.951899], abs=1e-5)


def test_a_policy_that_was_converted_from_sb3_opens():
    policy = ppo.load(FIXTURE.parent / "from-sb3-v2.safetensors")
    image = np.arange(72, dtype=np.uint8).reshape(8, 9, 1)
    assert policy.predict(image) == pytest.approx([-0.023786, 0], abs=1e-5)


def test_any_plain_data_comes_back_and_the_metadata_is_strict_json():
    table = np.arange(6.0).reshape(2, 3).T  # not contiguous
    data = {
        "t": (1, [None, "é"]),
        "keys": {1: -np.inf, "$array": "x"},
        "n": np.int8(3),
        "big": 2**100,
    }
    write_archive(Path("file"), "test", {"data": data, "table": table, "empty": table[:0]})
    content = read_archive(Path("file"), "test")
    assert repr(content["data"]) == repr(data) and np.array_equal(content["table"], table)
    with safetensors.safe_open("file", "np") as opened:
        json.loads(opened.metadata()["ppo"], parse_constant=pytest.fail)


def test_no_cut_or_flipped_bit_goes_unnoticed(file):
    whole, rng = file.read_bytes(), np.random.default_rng(0)
    damaged = [whole[:size] for size in (0, 5, 100, len(whole) - 1)]
    for place in [*rng.integers(3000, size=40), *rng.integers(len(whole), size=10)]:
        damaged.append(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    for data in damaged:
        file.write_bytes(data)
        with pytest.raises(InputError, match=file.name):
            ppo.load(file)


def test_foreign_newer_and_missing_files_get_a_plain_message(file):
    torch.save({"weight": torch.zeros(1)}, "model.pt")
    safetensors.numpy.save_file({"weight": np.zeros(1)}, "other.safetensors")
    file.write_bytes(file.read_bytes().replace(b'format_version\\": 3', b'format_version\\": 9'))
    for path, message in [
        ("model.pt", "another format"),
        ("other.safetensors", "not a checkpoint of this trainer"),
        (file, "version 9, which is newer"),
        ("modle.pt", "Did you mean model.pt"),
        ("checkpoints", "Did you mean checkpoints/CartPole-v1/0"),
    ]:
        with pytest.raises(InputError, match=message):
            ppo.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c["architecture"].update(hidden=[60_000, 60_000]),
        lambda c: c["architecture"].update(hidden=[1] * 10_000),
        lambda c: c["action_space"].update(n=np.array(10**10)),
        lambda c: c.update(observation_space=c["action_space"] | {"n": np.array(10**10)}),
        lambda c: c["weights"].pop("inputs.vector.count"),
    ],
)
def test_sizes_that_the_weights_do_not_bear_out_are_refused(file, change):
    rewrite(file, change)
    tracemalloc.start()
    with pytest.raises(InputError, match="corrupt|don't fit"):
        ppo.load(file)
    assert tracemalloc.get_traced_memory()[1] < 5e6
    tracemalloc.stop()


@pytest.mark.parametrize("key", ["env", "wrapper", "encoder"])
def test_code_that_a_checkpoint_names_is_not_imported_unasked(key):
    Path("trap.py").write_text("open('sprung', 'w').close()")
    run = ppo.train("CartPole-v1", steps=128, pause_at=64, **SMALL)

    def plant(content):
        content["config"][key] = ["trap.py:X"] if key == "wrapper" else "trap.py:X"
        content["architecture"]["encoder"] = content["config"]["encoder"]

    rewrite(run.dir / "last.safetensors", plant)
    (run.dir / "config.toml").unlink()
    with pytest.raises(InputError, match="--trust"):
        ppo.evaluate(run.dir)
    with pytest.raises(InputError, match="only if you name it"):
        ppo.train(resume=run.dir)
    with pytest.raises(InputError):
        ppo.train(init_from=run.dir)
    assert not Path("sprung").exists()


def test_a_saved_copy_keeps_its_environment_and_count():
    run = ppo.train(toys.Counter, env_kwargs={"length": 4}, wrapper=toys.Doubled, steps=64, **SMALL)
    ppo.save(ppo.load(run.dir), "new folder/policy.safetensors")
    copy = ppo.load("new folder/policy.safetensors")
    assert same_weights(copy, run.policy) and copy.trained_steps == 64
    assert ppo.evaluate(copy, episodes=1, trust=True).mean == 20


def test_a_version_3_run_opens_and_resumes_with_its_secret(no_curve):
    shutil.copytree(FIXTURE.parent / "run-v3", "run")
    policy = ppo.load("run", trust=True)
    assert policy.level == 3 and policy.inner.actor.weight.sum().item() == pytest.approx(0.00139269)
    run = ppo.train(resume="run", env_kwargs={"api_key": "again"}, quiet=True)
    assert run.metrics["steps"] == [32, 64, 96, 128] and run.config.env_kwargs["level"] == 2
