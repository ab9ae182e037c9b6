"""metrics.csv and the summary say where the time went."""

import shutil
import time

import pytest
import toys
from conftest import ROOT, SMALL
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from owncode import Plain
from sleepers import LENGTH, RESET, STEP, Sleeper, SleepingGame, SleepingSimulator

import ppo

pytestmark = pytest.mark.usefixtures("no_curve")
TRAINING = "environment", "resets", "acting", "learning"
PARTS = *TRAINING, "evaluation", "startup", "other"
PAIR = SMALL | {"num_envs": 2, "rollout_length": 12, "steps": 48}


def split(row):
    return {part: row[f"seconds_{part}"] for part in PARTS}


def assert_slept(measured, slept):
    """A sleep may last longer, on a busy machine."""
    assert 0.75 * slept < measured < 1.7 * slept


def vector(mode):
    return lambda: SyncVectorEnv([Sleeper] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("make", "settings", "in_turn"),
    [
        (lambda: Sleeper, {}, 2),
        (lambda: Sleeper, {"workers": 2, "engine": "torch"}, 1),
        pytest.param(lambda: Sleeper, {"workers": 2}, 1, marks=pytest.mark.slow),
        (vector(AutoresetMode.SAME_STEP), {"workers": None}, 2),
        (vector(AutoresetMode.DISABLED), {"workers": None}, 2),
        (lambda: SleepingSimulator, {"workers": None}, 1),
        (lambda: SleepingGame, {}, 2),
    ],
)
@pytest.mark.slow
def test_steps_and_resets_are_told_apart(make, settings, in_turn):
    run = ppo.train(make(), **PAIR | settings)
    parts = split(run.metrics[-1])
    assert_slept(parts["environment"], in_turn * 24 * STEP)
    assert_slept(parts["resets"], in_turn * 24 // LENGTH * RESET)
    for row in run.metrics:
        assert min(split(row).values()) >= 0
        assert sum(split(row)[part] for part in TRAINING) == pytest.approx(row["seconds"], abs=1e-3)


def test_a_step_that_only_resets_counts_for_what_it_takes_beyond_a_step():
    envs = vector(AutoresetMode.NEXT_STEP)()
    parts = split(ppo.train(envs, **PAIR | {"workers": None}).metrics[-1])
    assert_slept(parts["environment"], 2 * 24 * STEP)
    assert_slept(parts["resets"], 2 * (24 // (LENGTH + 1)) * (RESET - STEP))


class Pondering(Plain):
    def act(self, states, actions=None):
        time.sleep(0.01 if actions is None else 0)
        return super().act(states, actions)


class Studious(ppo.PPO):
    def update(self, *args, **kwargs):
        time.sleep(0.4)
        return super().update(*args, **kwargs)


class Dawdling(ppo.Callback):
    def on_start(self, run):
        time.sleep(0.5)

    def on_rollout(self, run, rollout):
        time.sleep(0.3)


@pytest.mark.slow
def test_each_other_part_is_its_own_and_all_add_up_to_the_wall_clock():
    own = {"policy": Pondering, "learner": Studious, "callback": Dawdling}
    scored = {"eval_env": Sleeper, "eval_every": 48, "eval_episodes": 2}
    ppo.train(toys.Counter, **PAIR | {"engine": "torch"})  # whose imports take seconds
    began = time.perf_counter()
    parts = split(ppo.train(toys.Counter, **PAIR | own | scored).metrics[-1])
    assert sum(parts.values()) == pytest.approx(time.perf_counter() - began, abs=0.2)
    assert_slept(parts["acting"], 26 * 0.01)
    assert_slept(parts["learning"], 0.8)
    assert parts["evaluation"] > 2 * (2 * RESET + LENGTH * (2 * STEP + 0.01))
    assert_slept(parts["startup"], 0.5)
    assert_slept(parts["other"], 0.6)


def test_a_resumed_run_goes_on_counting():
    first = split(ppo.train(Sleeper, out="run", pause_at=24, **PAIR).metrics[-1])
    last = ppo.train(resume="run", quiet=True).metrics[-1]
    assert all(split(last)[part] >= first[part] for part in PARTS)
    assert_slept(last["seconds_resets"], 2 * 24 // LENGTH * RESET)
    assert sum(split(last)[part] for part in TRAINING) == pytest.approx(last["seconds"], abs=1e-3)


def test_the_time_of_a_run_that_had_no_split_is_not_lost():
    shutil.copytree(ROOT / "tests/fixtures/run-v2", "run")
    *_, before, last = ppo.train(resume="run", steps=1000, pause_at=None, quiet=True).metrics[:3]
    assert last["seconds_other"] >= before["seconds"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings", "flag"),
    [
        (toys.Slow, {}, "--workers 2"),
        (toys.Slow, {"num_envs": 1}, None),
        (toys.Slow, {"workers": 2, "policy": Plain}, None),
        (toys.Match, {"engine": "torch", "epochs": 50}, "--engine auto"),
        (toys.Match, {"policy": Plain, "epochs": 50}, None),
        (
            toys.Match,
            {"eval_env": toys.Slow, "eval_episodes": 2, "eval_every": 12},
            "--eval-every 48",
        ),
        (toys.Match, {"eval_env": toys.Slow, "eval_episodes": 4}, None),
    ],
)
def test_a_flag_is_named_only_where_it_would_help(env, settings, flag, capsys, monkeypatch):
    monkeypatch.setattr("ppo.runs.timing.FEW_SECONDS", 0)
    monkeypatch.setattr("ppo.utils.process_group.ProcessGroup.cores", lambda _: 4)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("ppo.report.timing.Clock._unclaimed", lambda _: 0)  # no start-up
    ppo.train(env, **PAIR | {"quiet": False, "rollout_length": 6} | settings)
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("Time:") for line in lines) == 1
    named = [line.split()[1:3] for line in lines if line.startswith("Faster:")]
    assert named == ([flag.split()] if flag else [])
