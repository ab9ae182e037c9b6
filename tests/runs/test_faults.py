"""Whatever goes wrong, the user gets the cause and keeps the work."""

import errno
import itertools
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import toys
from conftest import SMALL, same_weights

import ppo
from ppo import ActorCritic, RunError, collect_trajectories, compute_gae, parallelEnv, train
from ppo.studies.job_pool import JobPool

pytestmark = pytest.mark.usefixtures("no_curve")

BAD_DATA = {
    "nan": r"returned NaN in observation\[0\]",
    "huge": r"returned inf in observation\[0\]",
    "inf": "returned inf in the reward",
    "shape": r"returned observation of shape \(2,\), where \(1,\) is due",
    "rewards": r"returned a reward of shape \(2,\)",
    "text": "returned '1' as a reward",
    "none": r"returned None from step\(\)",
    "mask": "returned an action mask that allows no action",
}
CRASHES = {
    "raise": "failed at step 76 .*OSError: the cable came loose",
    "exit": "failed at step 76 .*SystemExit: 3",
    "segfault": "crashed at step 76 .*SIGSEGV",
    "hang": "timed out at step 76 .*--step-timeout",
    "hang in C": "timed out at step 76 .*--step-timeout",
}


def fails(how, **settings):
    """The message of a run whose copies break at their 19th step, in the second rollout."""
    with pytest.raises(RunError) as raised:
        train(toys.Breaks, out="run", env_kwargs={"how": how, "at": 19}, **SMALL | settings)
    assert str(raised.value).endswith("--resume run") and "saved up to step 64" in str(raised.value)
    alike = {name: settings.get(name, "auto") for name in ("engine", "compile")}
    sound = train(toys.Breaks, env_kwargs={"at": -1}, pause_at=64, **alike, **SMALL)
    assert same_weights(ppo.load("run"), sound.policy)
    return str(raised.value)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("how", "engine", "compile_"),
    [
        *itertools.product(BAD_DATA, ["compiled", "torch"], ["off"]),
        *(
            pytest.param(how, "torch", "auto", marks=pytest.mark.slow)
            for how in ("nan", "huge", "mask")
        ),
    ],
)
def test_bad_data_stops_the_run_before_it_is_learned(how, engine, compile_, monkeypatch):
    monkeypatch.setattr("ppo.runs.learner_setup.repays_exporting", lambda _: True)
    message = fails(how, engine=engine, compile=compile_, max_restarts=9)
    assert re.match(
        rf"environment 0 {BAD_DATA[how]}.* at step 76 \(its own step 19, action", message
    )


@pytest.mark.parametrize("how", CRASHES)
@pytest.mark.slow
def test_a_crash_names_the_environment_the_step_and_the_cause(how):
    assert re.search(f"environment 0 {CRASHES[how]}", fails(how, workers=1, step_timeout=0.5))


def test_a_last_observation_and_a_lossy_one_are_checked_too():
    class Fractional(toys.Picture):
        def show(self):
            return super().show() / 2

    with pytest.raises(RunError, match=r"NaN in observation\[0\] at step 20"):
        train(toys.Breaks, env_kwargs={"how": "nan", "at": 5}, **SMALL)
    with pytest.raises(RunError, match=r"127.5 in observation.*uint8 can't hold from reset"):
        train(Fractional, **SMALL)


@pytest.mark.parametrize(
    ("how", "workers", "engine", "lost"),
    [
        ("raise", 0, "compiled", 1),
        ("raise", 2, "torch", 1),
        ("segfault", 2, "torch", 2),
        ("segfault", 2, "compiled", 24),
        pytest.param("hang", 2, "compiled", 24, marks=pytest.mark.slow),
    ],
)
def test_a_restart_leaves_no_false_transition(how, workers, engine, lost, tmp_path, capfd):
    arguments = {"how": how, "at": 3, "once": str(tmp_path / "once")}
    limits = {"max_restarts": 1, "step_timeout": 0.5 if workers else None}
    with parallelEnv(toys.Breaks, 4, 0, workers=workers, env_kwargs=arguments, **limits) as envs:
        envs.set_attr("mark", [0, 1, 2, 3])
        policy = ActorCritic(envs.observation_space, envs.action_space, seed=0)
        rollouts = [collect_trajectories(envs, policy, 12, engine=engine) for _ in range(2)]
        assert envs.get_attr("mark") == [0, 1, 2, 3]
    assert "warning: rebuilding" in capfd.readouterr().err
    assert [(~rollout.valid).sum() for rollout in rollouts] == [lost, 0]
    for rollout in rollouts:
        earned = (rollout.states[:, 0] > 0) == rollout.actions
        assert np.array_equal(rollout.rewards[rollout.valid], earned[rollout.valid.ravel()])
        assert not compute_gae(rollout)[0][~rollout.valid].any()
        assert set(rollout.episode_lengths) == {5}


@pytest.mark.parametrize("workers", [0, 2])
def test_the_run_saves_and_stops_once_its_restarts_are_used_up(workers):
    settings = SMALL | {"workers": workers, "max_restarts": 8, "env_kwargs": {"at": 20}}
    with pytest.raises(RunError, match=r"(?s)cable came loose.*saved up to step 192"):
        train(toys.Breaks, out="run", **settings)
    assert ppo.load("run").trained_steps == 192 - 8


def test_a_restart_in_the_closing_evaluation_does_not_fail_the_run(capsys):
    class PaysOne(toys.Breaks):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, 1.0, *rest

    # Training takes 16 steps of each copy, so all four break in the evaluation's second.
    settings = SMALL | {"max_restarts": 4, "eval_episodes": 4, "steps": 64}
    run = train(PaysOne, env_kwargs={"at": 18}, **settings)
    assert capsys.readouterr().err.count("warning: rebuilding") == 4
    assert run.status == "finished" and run.eval_return == 5


def test_a_long_silence_says_who_is_waited_for(monkeypatch, capsys):
    monkeypatch.setattr("ppo.vector.workers.waiting.SILENCE_SECONDS", 0.3)
    with parallelEnv(toys.Slow, 2, workers=1) as envs:
        envs.set_attr("seconds", [0, 0.8])
        envs.step([0, 0])
    assert "environment 1 has been silent" in capsys.readouterr().err


def test_after_divergence_the_run_resumes_as_if_nothing_had_happened():
    def wreck(run):
        run.learner.lr = 1e30

    whole = train("Pendulum-v1", steps=192, **SMALL)
    with pytest.raises(RunError, match=r"(?s)diverged.*saved up to step 64"):
        train("Pendulum-v1", steps=192, out="run", callback=wreck, **SMALL)
    assert same_weights(train(resume="run", quiet=True).policy, whole.policy)


def test_a_full_disk_harms_no_checkpoint_and_the_run_is_rescued(monkeypatch, tmp_path, capsys):
    write_bytes = Path.write_bytes

    def write_half(path, data):
        if path.parent.name != "run":
            return write_bytes(path, data)
        write_bytes(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(run):
        monkeypatch.setattr(Path, "write_bytes", write_half)

    whole = train(toys.Match, steps=256, **SMALL)
    train(toys.Match, steps=256, out="run", pause_at=64, **SMALL)
    monkeypatch.setattr("ppo.runs.checkpointer.SAVE_SECONDS", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(RunError, match="No space left"):
        train(resume="run", pause_at=192, callback=fill_disk, quiet=True)
    assert capsys.readouterr().err.count("Training goes on") == 1
    assert ppo.load("run").trained_steps == 64 and not list(Path("run").glob("*.partial"))
    (rescued,) = tmp_path.glob("ppo-rescued-*")
    assert same_weights(train(resume=rescued, quiet=True).policy, whole.policy)


def test_a_failed_plot_does_not_end_the_run(monkeypatch, capsys):
    monkeypatch.setattr("ppo.runs.checkpointer.draw_curve", ppo.report.curve.draw_curve)
    monkeypatch.setattr("ppo.report.chart.draw_series", lambda *_: 1 / 0)
    assert train(toys.Match, steps=64, **SMALL).status == "finished"
    assert "curve.png could not be drawn" in capsys.readouterr().err


def test_a_jobs_error_or_death_is_named_and_the_pool_goes_on(capfd):
    def talks(report):
        print("not a message")
        return report(bytes(10**6)) + 1

    with JobPool(1) as pool:
        with pytest.raises(RunError, match=r"(?s)<lambda>.*it raised ZeroDivisionError"):
            pool.run(lambda _: 1 / 0, len)
        with pytest.raises(RunError, match=r"killed by SIGKILL.*memory runs out"):
            pool.run(lambda _: os.kill(os.getpid(), signal.SIGKILL), len)
        assert pool.run(talks, len) == 10**6 + 1
    assert capfd.readouterr() == ("", "not a message\n")
