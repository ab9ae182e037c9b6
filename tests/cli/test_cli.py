"""The commands, as a user runs them."""

import errno
import json
import os
import pty
import shlex
import shutil
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from conftest import ROOT, finish, start

import ppo
from ppo.cli.main import main
from ppo.evaluation.scores import Evaluation
from ppo.runs.commands import resume_command
from ppo.studies.jobs import SeedResult

FIXTURES = ROOT / "tests/fixtures"
SAMPLE = ROOT / "checkpoints/cartpole.safetensors"


@pytest.fixture
def ppo_command(monkeypatch, capsys):
    """Run `ppo` in this process, which is quicker: (status, output and errors)."""
    monkeypatch.setattr("ppo.runs.signals.SignalGuard.owns_process", False)
    monkeypatch.setattr("ppo.cli.main._prepare_to_exit", lambda: None)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("ppo.evaluation.screen.has_display", lambda: False)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["ppo", *line.split()])
        return main(), "".join(capsys.readouterr())

    return run


@pytest.mark.slow
def test_json_is_alone_on_standard_output_whatever_the_env_prints(no_curve):
    flags = "--steps 64 --num-envs 2 --rollout-length 8 --workers 0 --seed 0 --json --out run"
    status, output, errors = finish(
        start(ROOT / "train.py", "--env", toys.named("Untidy"), *flags.split())
    )
    result = json.loads(output)
    assert status == 0 and "stepped" in errors and "evaluate.py run\n" in errors
    assert result.pop("steps_per_second") == pytest.approx(64 / result.pop("seconds"))
    same = ppo.train(config="run/config.toml", quiet=True)
    assert result.pop("eval_return") == same.eval_return > 0
    assert result.pop("eval_return_margin") >= 0 and result.pop("time")["startup"] > 0
    assert isinstance(result.pop("advice"), list)
    assert result == {"run_dir": "run", "steps": 64, "engine": "compiled", "workers": 0}
    flags = "run --json --episodes 8 --seed 1 --stochastic"
    status, output, _ = finish(start(ROOT / "evaluate.py", *flags.split()))
    result = json.loads(output)
    assert result["lengths"] == [5] * 8 and result["env"] == toys.named("Untidy")
    returns = ppo.evaluate("run", episodes=8, seed=1, deterministic=False, trust=True).returns
    assert status == 0 and result["returns"] == returns and len(set(returns)) > 1
    assert [result["mean"], result["std"]] == pytest.approx([np.mean(returns), np.std(returns)])


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar():
    ours, theirs = pty.openpty()
    words = "-m", "ppo", "train", "CartPole-v1", "--steps", "4096", "--eval-episodes", 0
    process = start(*words, stdout=theirs, env={"TERM": "xterm", "COLUMNS": "100"})
    assert finish(process)[0] == 0
    os.close(theirs)
    text = os.read(ours, 100_000).decode()
    os.close(ours)
    assert all(word in text for word in ("━", "100%", "return", "steps/s", "left", "Watch:"))
    assert "--render" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train", "--env CartPole-v1"),
        ("train --env CartPol-v1", "Did you mean CartPole-v1?"),
        ("train --env CartPole-v1 --stpes 5", "Did you mean --steps?"),
        ("train --env CartPole-v1 --learning_rate=1", "Did you mean --lr?"),
        ("train --env CartPole-v1 --engine torh", "Did you mean torch?"),
        ("train --env CartPole-v1 --lr -1e-3", "lr must be at least 0"),
        ("train --env CartPole-v1 --steps", "expected one argument"),
        ("train --env CartPole-v1 --config none.toml", "can't read none.toml"),
        ("train Taxi-v4 --env CartPole-v1", "didn't expect 'Taxi-v4'"),
        ("train --resume nowhere", "there is no run"),
        ("evaluate --episode 3", "Did you mean --episodes?"),
        ("evaluate --episodes 0", "at least 1"),
        ("evaluate --render", "--video"),
        ("evaluate ~nosuchuser/run", "home folder ~nosuchuser"),
        ("evaluate --video ~nosuchuser/a.gif", "home folder ~nosuchuser"),
        (f"record {SAMPLE} --out ~nosuchuser/demos", "home folder ~nosuchuser"),
        ("plot ~nosuchuser", "home folder ~nosuchuser"),
        ("plot run --out ~nosuchuser/a.png", "home folder ~nosuchuser"),
    ],
)
def test_wrong_input_exits_with_2_and_the_nearest_right_one(ppo_command, line, message):
    status, text = ppo_command(line)
    assert status == 2 and message in text and "Traceback" not in text


def test_a_failure_exits_with_1_after_the_users_traceback(ppo_command, no_curve):
    status, text = ppo_command("train --env toys:Breaks --rollout_length 16 --workers 0 --quiet")
    assert status == 1 and "Traceback" in text and text.count('File "') == 1
    assert text.rstrip().endswith("ppo train --resume checkpoints/Breaks/0")


def test_evaluate_alone_takes_the_sample_and_then_the_newest_run(ppo_command, no_curve):
    status, text = ppo_command("evaluate")
    assert status == 0 and "cartpole.safetensors" in text and "--video policy.gif" in text
    for out in "ba":
        flags = f"--steps 1 --workers 0 --hidden 5 --eval-episodes 0 --out checkpoints/{out}"
        assert ppo_command(f"train --env Pendulum-v1 {flags}")[0] == 0
    assert (
        "checkpoints/a/last.safetensors\nPendulum-v1: mean return -" in ppo_command("evaluate")[1]
    )
    assert "checkpoints/a/best.safetensors" in ppo_command("evaluate --best --episodes 1")[1]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


PRINTS_JSON = (
    "from ppo.cli import main, output, plot; nan = float('nan'); "
    "plot.main = lambda *_: output.reserve_stdout({'json': 1})({'a': [nan], 'b': {'c': 1e999}}); "
    "raise SystemExit(main.main('plot'))"
)


def test_json_is_strict_at_any_depth():
    assert finish(start("-c", PRINTS_JSON)) == (0, '{"a": [null], "b": {"c": null}}\n', "")


def test_json_for_a_reader_that_has_gone_is_one_line():
    reading, writing = os.pipe()
    os.close(reading)
    status, _, errors = finish(start("-c", PRINTS_JSON, stdout=writing))
    os.close(writing)
    assert (status, errors) == (1, "error: can't print the result: Broken pipe.\n")


def test_a_full_disk_is_named_with_the_file(ppo_command, monkeypatch):
    monkeypatch.setattr("os.fsync", raising(OSError(errno.ENOSPC, "No space left on device")))
    status, text = ppo_command(f"plot {FIXTURES / 'run-v1'}")
    assert (status, text) == (1, "error: plot.png: No space left on device.\n")
    assert not os.listdir()


@pytest.mark.parametrize(
    ("fail", "what"),
    [
        (lambda **_: np.empty(2**60, np.uint8), "the machine"),
        (lambda **_: torch.empty(2**60, dtype=torch.uint8), "the machine"),
        (raising(OSError(errno.ENOMEM, "Cannot allocate memory")), "the machine"),
        (raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")), "the GPU"),
    ],
)
def test_a_lack_of_memory_is_one_line_with_the_flags_to_lower(ppo_command, monkeypatch, fail, what):
    monkeypatch.setattr(ppo, "train", fail)
    status, text = ppo_command("train CartPole-v1")
    assert status == 1 and text.count("\n") == 1
    assert text.startswith(f"error: {what} ran out of memory. Lower --num-envs")


def test_a_fault_of_our_own_keeps_its_traceback(ppo_command, monkeypatch):
    monkeypatch.setattr(ppo, "train", raising(RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        ppo_command("train CartPole-v1")


@pytest.mark.parametrize("name", ["-run", "--lr", "~run"])
def test_a_printed_command_works_for_any_folder(ppo_command, no_curve, name):
    shutil.copytree(FIXTURES / "run-v1", name)
    words = shlex.split(resume_command(Path(name)))
    status, text = ppo_command(" ".join(words[words.index("train") :]))
    assert status == 0 and "Finished: 256 steps" in text


def test_any_info_key_gets_one_line_of_the_report(ppo_command, monkeypatch):
    result = Evaluation("Toy", [1], [1], last_infos=[{"a\nb\udc80": 2}])
    monkeypatch.setattr("ppo.evaluation.scores.evaluate", lambda *_, **__: result)
    assert ppo_command(f"evaluate {SAMPLE}")[1].splitlines()[-1] == r"a\nb\udc80: 2 ± ?"


def spoil_rows(path):
    database = sqlite3.connect(path)
    database.execute("UPDATE trial_user_attributes SET value_json = '{'")
    database.commit()
    database.close()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"not a database" * 99),
        lambda path: path.write_bytes(path.read_bytes()[:50_000]),
        lambda path: path.write_bytes(path.read_bytes()[:-8192] + bytes(8192)),
        spoil_rows,
    ],
)
def test_a_damaged_study_is_refused_by_name_and_left_alone(ppo_command, spoil):
    shutil.copytree(FIXTURES / "study-v1", "study")
    spoil(path := Path("study/study.db"))
    before = path.read_bytes()
    status, text = ppo_command("tune --resume study")
    assert status == 2 and "can't open study/study.db" in text and path.read_bytes() == before


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(b"x" * 9999)])
def test_a_study_damaged_in_mid_search_is_named_and_its_folder_kept(
    ppo_command, monkeypatch, spoil
):
    def score(*_):
        spoil(Path("study/study.db"))
        return SeedResult(0, Path(), eval_return=1.0, eval_returns=(1.0,))

    monkeypatch.setattr("ppo.studies.tuning.score_settings", score)
    status, text = ppo_command("tune CartPole-v1 --trials 1 --out study")
    assert status == 1 and "can't use study/study.db" in text and "Traceback" not in text
    assert Path("study/config.toml").exists()
