"""Sets of seeds, and tuning."""

import contextlib
import json
import os
import shutil
import signal
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import ROOT, SMALL, finish, is_gone, same_weights, start, wait_until
from scipy import stats
from toys import Match

import ppo
from ppo import InputError
from ppo.config.settings import Config
from ppo.runs.spec import Request
from ppo.storage.settings_file import read_settings
from ppo.studies.jobs import Report
from ppo.studies.study import open_study

UNSEEDED = {name: value for name, value in SMALL.items() if name != "seed"}


@pytest.mark.slow
def test_a_set_outlives_failed_seeds_and_resumes_to_the_runs_of_each_seed_alone(capsys, no_curve):
    def sabotage(run):
        if run.config.seed == 5 and run.steps == 128:
            os._exit(7)
        if run.config.seed == 6 and run.steps == 128:
            raise OSError("the cable came loose")

    settings = UNSEEDED | {"steps": 256, "eval_episodes": 4}
    hurt = ppo.train(Match, seeds=3, seed=5, out="set", callback=sabotage, **settings)
    assert [run.status for run in hurt.runs] == ["failed", "failed", "finished"]
    assert "status 7" in hurt.runs[0].error and "cable" in hurt.runs[1].error
    assert hurt.returns == [hurt.iqm] and "seed 6 failed" in capsys.readouterr().err
    for wrong in ({"hidden": [8]}, {"seed": 1}, {"seeds": 2}):
        with pytest.raises(InputError, match=f"--{next(iter(wrong))}"):
            ppo.train(resume="set", **wrong)

    whole = ppo.train(resume="set", seeds=4)
    alone = [ppo.train(Match, seed=seed, **settings) for seed in range(5, 9)]
    assert whole.returns == [run.eval_return for run in alone]
    assert all(same_weights(ppo.load(f"set/seed-{r.config.seed}"), r.policy) for r in alone)
    assert whole.iqm == np.sort(whole.returns)[1:3].mean()
    printed = capsys.readouterr().out
    assert "Seed 8: return" in printed and "Interquartile mean of 4 seeds" in printed


@pytest.mark.slow
def test_a_signal_saves_every_seed_and_leaves_no_process():
    flags = "--env toys:Slow --seeds 2 --num-envs 1 --rollout-length 8 --out set --eval-episodes 1"
    process = start(ROOT / "train.py", *flags.split())
    wait_until(Path("set/seed-0/metrics.csv").exists)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    status, _, errors = finish(process)
    assert status == 143 and "--resume set" in errors and "Traceback" not in errors
    assert ppo.load("set/seed-0").trained_steps >= 8
    assert family and all(is_gone(child.pid) for child in family)


@pytest.mark.slow
def test_the_stored_set_of_format_1_resumes_from_the_command_line():
    shutil.copytree(ROOT / "tests/fixtures/set-v1", "set")
    status, output, errors = finish(start(ROOT / "train.py", "--resume", "set", "--json"))
    assert status == 0, errors
    result = json.loads(output)
    assert [(run["seed"], run["steps"]) for run in result["runs"]] == [(0, 128), (1, 128)]
    returns = sorted(run["eval_return"] for run in result["runs"])
    assert result["interval"] == pytest.approx(stats.ttest_1samp(returns, 0).confidence_interval())
    assert result["iqm"] == pytest.approx(np.mean(returns))


@pytest.mark.slow
def test_a_finished_set_takes_more_seeds_though_its_steps_were_rounded(capfd):
    ppo.train(Match, steps=100, seeds=1, out="set", **SMALL)
    runs = ppo.train(Match, resume="set", seeds=2, quiet=True).runs
    assert [(run.status, run.steps) for run in runs] == [("finished", 128)] * 2
    assert not capfd.readouterr().err


@pytest.mark.slow
def test_a_wrong_name_is_refused_once_and_leaves_no_folder():
    with pytest.raises(InputError, match="Did you mean CartPole-v1"):
        ppo.train("CartPol-v1", seeds=4, out="set", quiet=True)
    assert not Path("set").exists()


def test_a_trial_is_pruned_once_it_is_behind_the_median():
    with contextlib.ExitStack() as stack:
        study = open_study(Request({"env": "CartPole-v1"}, "study", False, True), stack)

        def verdicts(earned):
            trial, settings = study.ask()
            found = [study.is_behind(trial, Report(steps, 100, earned)) for steps in (30, 40, 100)]
            study.tell(trial, settings, None if any(found) else earned)
            return found

        assert not any(any(verdicts(earned)) for earned in (8, 6, 4, 2))
        assert verdicts(4.5) == [False, True, False]
        assert verdicts(5.5) == [False, False, False]
        assert study.done() == 6


@pytest.mark.slow
def test_tuning_beats_poor_settings_resumes_and_writes_a_config(monkeypatch, no_curve):
    import optuna

    # The untuned rate is too low to learn anything in so few steps.
    monkeypatch.setattr("ppo.runs.spec.preset_for", lambda env: {"lr": 0.0})
    fixed = {"steps": 640, "num_envs": 2, "epochs": 3, "hidden": [4], "eval_episodes": 16}
    first = ppo.tune("toys:Scaled", env_kwargs={"scale": 1}, trials=5, out="study", seed=0, **fixed)
    with pytest.raises(InputError, match="--steps can't change"):
        ppo.tune(resume="study", steps=100)
    result = ppo.tune(resume="study", trials=12)
    trials = optuna.load_study(study_name="ppo", storage="sqlite:///study/study.db").trials
    assert (first.trials, result.trials, len(trials)) == (5, 12, 12)
    assert len({str(trial.params) for trial in trials}) == 12
    assert not any("epochs" in trial.params for trial in trials)
    assert np.mean(result.returns) > np.mean(result.baseline_returns)
    written = tomllib.loads(result.config.read_text())
    assert result.settings.items() <= written.items() and written["seed"] == "none"
    assert ppo.train(config=result.config, seed=1, quiet=True).config.lr == result.settings["lr"]


def test_the_stored_study_resumes_with_its_trials_and_checks():
    shutil.copytree(ROOT / "tests/fixtures/study-v1", "study")
    written = Config(**read_settings("study/tuned.toml"))
    result = ppo.tune(resume="study", check_seeds=1, quiet=True)
    assert (result.trials, result.settings, result.returns) == (3, {}, [93.6])
    assert Config(**read_settings(result.config)) == written


def test_an_unsent_environment_is_refused():
    with ppo.parallelEnv(Match, workers=0) as envs, pytest.raises(InputError, match="of its own"):
        ppo.train(envs, seeds=2)


@pytest.mark.slow
def test_a_planner_is_tuned_by_its_own_settings():
    import optuna

    settings = {"steps": 50, "rollout_length": 50, "max_episode_steps": 10, "eval_episodes": 1}
    result = ppo.tune("Pendulum-v1", planner="cem", trials=2, check_seeds=1, out="a", **settings)
    trials = optuna.load_study(study_name="ppo", storage="sqlite:///a/study.db").trials
    assert set(trials[1].params) == {"horizon", "candidates"} and trials[1].value < 0
    assert read_settings(result.config)["planner"] == "cem"
