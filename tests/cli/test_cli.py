"""The commands, as a user runs them."""

import json
import os
import pty
import sys

import numpy as np
import pytest
import toys
from conftest import ROOT, finish, start

import ppo
from ppo.cli.main import main


@pytest.fixture
def ppo_command(monkeypatch, capsys):
    """Run `ppo` in this process, which is quicker: (status, output and errors)."""
    monkeypatch.setattr("ppo.runs.signals.SignalGuard.owns_process", False)
    monkeypatch.setattr("ppo.cli.main._prepare_to_exit", lambda: None)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("ppo.inference.screen.has_display", lambda: False)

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
    assert status == 0 and "stepped" in errors and "evaluate.py run --trust" in errors
    assert result.pop("steps_per_second") == pytest.approx(64 / result.pop("seconds"))
    same = ppo.train(config="run/config.toml", quiet=True)
    assert result.pop("eval_return") == same.eval_return > 0
    assert result == {"run_dir": "run", "steps": 64, "engine": "compiled", "workers": 0}
    flags = "run --trust --json --episodes 8 --seed 1 --stochastic"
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
