"""Callbacks, and evaluating while training."""

import math
import signal

import numpy as np
import pytest
import torch
import toys
from conftest import SMALL, same_weights
from owncode import Bonus, Plain

import ppo
from ppo import Callback, InputError, RunError, train

pytestmark = pytest.mark.usefixtures("no_curve")
SCORED = SMALL | {"eval_episodes": 3, "eval_every": 128}


class Diary(Callback):
    def __init__(self):
        self.entries = []

    def on_start(self, run):
        self.entries.append(("start", run.steps))

    def on_rollout(self, run, rollout):
        self.entries.append(("rollout", run.steps))
        run.log("early", run.steps)

    def on_evaluation(self, run, evaluation):
        self.entries.append(("evaluation", len(evaluation.returns)))

    def on_update(self, run):
        self.entries.append(("update", run.steps))
        run.log("late", torch.tensor(run.steps))

    def on_end(self, run):
        self.entries.append(("end", run.status, run.eval_return))
        run.log("last", 1)


def test_the_moments_come_in_order_and_logs_land_in_their_rows():
    diary, seen = Diary(), []
    run = train(toys.Counter, steps=128, callback=[diary, seen.append], **SCORED)
    assert diary.entries == [
        *[("start", 0), ("rollout", 0), ("update", 64)],
        *[("rollout", 64), ("evaluation", 3), ("update", 128), ("end", "finished", 6)],
    ]
    assert run.metrics["early"] == [0, 64] and run.metrics["late"] == [64, 128] and len(seen) == 2
    table = np.genfromtxt(run.dir / "metrics.csv", delimiter=",", names=True)
    assert np.array_equal(table["last"], [np.nan, 1], equal_nan=True)
    assert np.array_equal(table["eval_return"], [np.nan, 6], equal_nan=True)


def test_on_end_comes_after_a_failure_too():
    with pytest.raises(RunError, match="cable"):
        train(toys.Breaks, callback=(diary := Diary()), **SMALL)
    assert diary.entries[-1] == ("end", "failed", None)


@pytest.mark.parametrize(("name", "value"), [("steps", 1), ("", 1), ("x", [1, 2]), ("x", "a")])
def test_a_bad_log_is_refused(name, value):
    with pytest.raises(InputError, match=r"run.log\("):
        train(toys.Match, callback=lambda run: run.log(name, value), **SMALL)


def test_edited_rewards_are_learned_from_and_the_return_stays_the_environments():
    class Contrary(Callback):
        def on_rollout(self, run, rollout):
            rollout.rewards = torch.tensor(-rollout.rewards).ravel()

    settings = SMALL | {"lr": 0.01, "gamma": 0, "eval_episodes": 8}
    run = train(toys.Match, steps=1500, callback=Contrary, **settings)
    assert run.eval_return == 0 and run.metrics[0]["episode_return"] > 2


@pytest.mark.parametrize("moment", ["on_rollout", "on_update", "on_evaluation"])
def test_a_signal_at_any_moment_changes_nothing(moment):
    class Interrupting(Callback):
        is_armed = False

    def interrupt(self, run, *_):
        if self.is_armed and run.steps == 128:
            signal.raise_signal(signal.SIGINT)

    setattr(Interrupting, moment, interrupt)
    settings = SCORED | {"steps": 320, "policy": Plain}
    whole = train("CartPole-v1", callback=[Interrupting(), Bonus()], **settings)
    (armed := Interrupting()).is_armed = True
    with pytest.raises(KeyboardInterrupt):
        train("CartPole-v1", callback=[armed, Bonus()], out="run", **settings)
    resumed = train(resume="run", callback=[Interrupting(), Bonus()], quiet=True)
    assert same_weights(resumed.policy, whole.policy)
    assert repr(resumed.metrics["eval_return"]) == repr(whole.metrics["eval_return"])


def test_state_that_moved_before_a_failed_update_is_saved_as_it_was():
    class Failing(Bonus):
        fails_at = None

        def on_rollout(self, run, rollout):
            super().on_rollout(run, rollout)
            rollout.rewards[0] = math.nan if run.steps == self.fails_at else 0

    whole = train(toys.Match, steps=256, callback=Failing(), **SMALL)
    (failing := Failing()).fails_at = 128
    with pytest.raises(InputError, match=r"(?s)callback left rewards with NaN.*step 128"):
        train(toys.Match, steps=256, callback=failing, out="run", **SMALL)
    assert same_weights(train(resume="run", callback=Failing(), quiet=True).policy, whole.policy)


def test_state_that_cannot_be_saved_is_refused_before_any_work():
    methods = {"state_dict": lambda _: {"x": object()}, "load_state_dict": print}
    with pytest.raises(InputError, match=r"Odd.state_dict\(\) may hold"):
        train(
            toys.Breaks, env_kwargs={"at": 1}, callback=type("Odd", (Callback,), methods), **SMALL
        )


def test_settings_that_a_function_changed_come_back_unless_they_are_given_anew(capsys):
    def slow_down(run):
        if run.steps == 64:
            run.learner.lr = 1e-4

    settings = SMALL | {"steps": 256, "lr_schedule": "constant", "callback": slow_down}
    whole = train(toys.Match, **settings)
    train(toys.Match, out="run", pause_at=128, **settings)
    assert train(resume="run", pause_at=192, quiet=True).metrics["lr"] == whole.metrics["lr"][:3]
    assert "had a function as its callback" in capsys.readouterr().err
    assert train(resume="run", lr=0.5e-4, quiet=True).metrics[-1]["lr"] == 0.5e-4


def test_a_misspelt_setting_or_moment_gets_a_warning(capsys):
    class Mistaken(Callback):
        def on_step(self, run):
            pass

        def on_update(self, run):
            run.learner.learning_rate = 0.1

    train(toys.Match, steps=128, callback=Mistaken, **SMALL)
    errors = capsys.readouterr().err
    assert errors.count("run.learner.learning_rate") == 1 and "Did you mean lr?" in errors
    assert "Mistaken.on_step() is never called" in errors


def test_the_learner_of_a_model_based_run_takes_settings():
    def freeze(run):
        run.learner.lr = 0.0

    shape = {"members": 1, "model_updates": 1, "horizon": 2, "model_hidden": [4]}
    run = train(toys.Slide, model_based=True, steps=128, callback=freeze, **SMALL | shape)
    assert run.metrics["lr"][0] > 0 == run.metrics["lr"][1]


class AttachesFirst(Callback):
    def on_start(self, run):
        run.policy.tally = torch.nn.Linear(1, 1)

    def on_update(self, run):
        run.policy.tally.bias.data += 1


def attach_late(run):
    if not hasattr(run.policy, "tally"):
        run.policy.tally = torch.nn.BatchNorm1d(1)
    run.policy.tally.bias.data += 1


@pytest.mark.parametrize("policy", [None, Plain])
@pytest.mark.parametrize("callback", [attach_late, AttachesFirst])
def test_a_module_attached_to_the_policy_is_kept_and_the_file_still_loads(callback, policy):
    settings = SMALL | {"steps": 256, "callback": callback, "policy": policy}
    whole = train(toys.Match, **settings)
    paused = train(toys.Match, pause_at=128, **settings)
    assert ppo.load(paused.dir, trust=True).actor.weight.equal(paused.policy.actor.weight)
    assert same_weights(
        train(resume=paused.dir, callback=callback, quiet=True).policy, whole.policy
    )


@pytest.mark.parametrize(
    ("env", "more"),
    [
        ("CartPole-v1", {}),
        (toys.UsesGlobals, {"policy": Plain}),
        (toys.Recall, {"recurrent": True}),
    ],
)
def test_evaluating_never_changes_the_training(env, more):
    plain = train(env, steps=256, **SMALL | more)
    scored = train(env, steps=256, **SCORED | more | {"eval_every": 1})
    assert same_weights(plain.policy, scored.policy)
    assert np.isfinite(scored.metrics["eval_return"]).all()


def test_the_held_out_environment_gives_the_scores():
    run = train(toys.Counter, steps=128, eval_env_kwargs={"length": 4}, **SCORED)
    assert run.metrics[-1]["episode_return"] == 6
    assert run.metrics[-1]["eval_return"] == run.eval_return == 10
    doubled = lambda: toys.Doubled(toys.Counter())  # noqa: E731
    run = train(toys.Counter, env_kwargs={"length": 9}, steps=128, eval_env=doubled, **SCORED)
    assert run.metrics[-1]["eval_return"] == 12


def test_best_patience_and_kept_policies_follow_the_score_through_a_resume():
    scores = iter([1, 5, 3, 5, 2, 9])

    class Scripted(toys.Counter):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, next(scores), *rest

    settings = SCORED | {"eval_episodes": 1, "eval_env": Scripted, "eval_env_kwargs": {"length": 1}}
    settings |= {"patience": 3, "keep_every": 250, "out": "run"}
    run = train(toys.Counter, steps=9999, pause_at=384, **settings)
    assert run.eval_return == 5  # the closing evaluation has taken one
    scores = iter([5, 2, 9])
    run = train(resume="run", eval_env=Scripted, quiet=True)
    assert (run.status, run.steps) == ("stopped", 640)
    assert ppo.load("run", best=True).trained_steps == 256
    kept = sorted(run.dir.glob("step-*"))
    assert [file.name for file in kept] == ["step-256.safetensors", "step-512.safetensors"]
    assert same_weights(ppo.load(kept[0]), ppo.load("run", best=True))
