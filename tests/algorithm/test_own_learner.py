"""Subclasses of PPO, schedules, and what a rollout offers them."""

import copy
import math

import numpy as np
import pytest
import torch
import toys
from conftest import SMALL, same_weights
from owncode import Plain

import ppo
from ppo import PPO, ActorCritic, InputError, RunError, collect_trajectories, parallelEnv, train
from ppo.algorithm.values import ValueFit

pytestmark = pytest.mark.usefixtures("no_curve")


@pytest.fixture
def pair():
    with parallelEnv(toys.Slide, 4, 0, workers=0) as envs:
        policy = ActorCritic(envs.observation_space, envs.action_space, seed=0)
        return policy, collect_trajectories(envs, policy, 16)


def with_loss(change):
    class Mine(PPO):
        def loss(self, batch, out):
            return change(super().loss(batch, out), batch, out)

    return Mine


def test_a_subclass_that_changes_nothing_is_stock_ppo_on_the_torch_engine():
    stock = train(toys.Slide, steps=192, engine="torch", **SMALL)
    kind = with_loss(lambda terms, *_: terms)
    same = train(toys.Slide, steps=192, learner=kind, engine="torch", **SMALL)
    assert same_weights(stock.policy, same.policy) and stock.metrics["kl"] == same.metrics["kl"]
    assert train(toys.Slide, steps=64, learner=kind, **SMALL).engine == "torch"
    with pytest.raises(InputError, match=r"Mine.loss\(\) is your own"):
        train(toys.Slide, learner=kind, engine="compiled", **SMALL)


def test_a_loss_assigned_later_is_the_one_that_is_used(pair):
    policy, rollout = pair
    learner = PPO(policy)
    learner.loss = lambda batch, out: {"calm": out["ent"].mean()}
    before = copy.deepcopy(policy)
    assert "loss_calm" in learner.update(rollout) and learner.engine == "torch"
    assert policy.head.log_std < before.head.log_std
    assert policy.actor.weight.equal(before.actor.weight)


def test_a_batch_holds_its_rows_of_the_rollout(pair):
    policy, rollout = pair
    rollout.extras |= {"flat": torch.arange(64.0), "square": np.arange(64.0).reshape(16, 4)}
    advantages, returns = (torch.tensor(a).ravel() for a in ppo.compute_gae(rollout, 0.9, 0.9))
    advantages, seen = (advantages - advantages.mean()) / advantages.std(correction=0), []

    def look(terms, batch, out):
        rows = batch.rows
        assert batch.states.equal(rollout.states[rows]) and batch.returns.equal(returns[rows])
        assert batch.values_old.equal(torch.tensor(rollout.values).ravel()[rows])
        assert batch.extras["flat"].equal(rows) and batch.extras["square"].equal(rows)
        assert torch.allclose(batch.advantages, advantages[rows], atol=1e-5)
        seen.extend(rows.tolist() * torch.is_grad_enabled())
        return terms

    with_loss(look)(policy, gamma=0.9, epochs=1, minibatch_size=24).update(rollout)
    assert sorted(seen) == list(range(64))


def test_a_value_loss_of_ones_own_fits_the_returns_themselves(pair):
    policy, rollout = pair
    kind = with_loss(lambda _, batch, out: {"value": (out["v"] - batch.returns).square().mean()})
    policy.update_normalizers(rollout.states, rollout.rewards + 5)
    kind(policy, gamma=0, lr=0.01, epochs=150).update(rollout)
    values = policy.act(rollout.states)["v"]
    assert values.mean().item() == pytest.approx(rollout.rewards.mean(), abs=0.1)


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_own_advantages_steer_the_policy_and_leave_the_values_right(engine):
    class Contrary(PPO):
        def advantages(self, rollout):
            advantages, returns = super().advantages(rollout)
            return torch.tensor(100 - advantages).ravel(), returns

    settings = SMALL | {"lr": 0.01, "gamma": 0, "eval_episodes": 8, "engine": engine}
    run = train(toys.Match, steps=1500, learner=Contrary, **settings)
    assert run.eval_return == 0 and abs(run.policy.act(torch.ones(1, 1))["v"]) < 0.2


def test_an_own_optimizer_keeps_its_rates_and_follows_the_schedule(pair):
    class Descent(PPO):
        def make_optimizer(self, parameters):
            groups = [{"params": [self.policy.head.log_std], "lr": 0.5}]
            return torch.optim.SGD(groups, lr=self.lr)

        def loss(self, batch, out):
            return {"slope": 0.25 * out["ent"].mean()}

    policy, rollout = pair
    before = policy.head.log_std.item()
    assert Descent(policy, epochs=1).update(rollout, progress=0.5)["lr"] == 0.25
    assert policy.head.log_std.item() == pytest.approx(before - 0.25 * 0.25)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (lambda out: out["v"], r"Mine.loss\(\) returned 'odd' of shape \(32,\)"),
        (lambda out: "1", r"Mine.loss\(\) returned 'odd' of type str"),
        (lambda out: out["ent"].mean() * math.nan, r"Mine.loss\(\) returned NaN .* in 'odd'"),
        (lambda out: torch.tensor(math.nan), r"Mine.loss\(\) gave NaN .* in 'odd'"),
        (lambda out: (0 * out["ent"].mean()).sqrt(), r"'odd', whose gradient is NaN"),
        (lambda out: out["ent"].mean().detach(), r"Mine.loss\(\) returned 'odd' with no gradient"),
        (lambda out: torch.ones((), requires_grad=True), "'odd' with no gradient"),
        (lambda out: 1 / 0, r"(?s)test_own_learner.py.*ZeroDivisionError"),
    ],
)
def test_a_faulty_term_is_named_and_the_run_is_saved(term, message):
    def change(terms, batch, out):
        return terms | ({"odd": term(out)} if steps else {"odd": 0.0})

    steps = []
    with pytest.raises((InputError, RunError), match=message) as raised:
        train(toys.Slide, learner=with_loss(change), callback=steps.append, out="run", **SMALL)
    assert "saved up to step 64" in str(raised.value) and ppo.load("run").trained_steps == 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, r: a, "must return the pair"),
        (lambda a, r: (a.T, r), r"returned advantages of shape \(4, 16\)"),
        (lambda a, r: (a, r * np.nan), "returned returns with NaN"),
    ],
)
def test_faulty_advantages_are_named(pair, change, message):
    kind = type("Mine", (PPO,), {"advantages": lambda _, r: change(*ppo.compute_gae(r))})
    with pytest.raises(InputError, match=rf"Mine.advantages\(\) {message}"):
        kind(pair[0]).update(pair[1])


def test_huge_rewards_are_blamed_and_not_the_learning_rate():
    with pytest.raises(RunError, match="Scale the rewards down"):
        train(toys.Scaled, env_kwargs={"scale": 1e30}, steps=640, **SMALL)


def test_cosine_and_functions_of_progress():
    settings = SMALL | {"steps": 256, "lr": 0.004}
    rates = train(toys.Match, lr_schedule="cosine", **settings).metrics["lr"]
    assert rates == pytest.approx(
        [0.004, 0.002 + 0.002 * 0.5**0.5, 0.002, 0.002 - 0.002 * 0.5**0.5]
    )
    functions = {"lr": lambda p: 0.01 * (1 + p), "clip": lambda p: 1e-9 if p else 1e9}
    run = train(toys.Match, **settings | functions | {"entropy_coef": lambda p: p})
    assert run.metrics["lr"] == pytest.approx([0.01, 0.0125, 0.015, 0.0175])
    assert run.metrics["clip_fraction"][0] == 0 and run.metrics["clip_fraction"][1] > 0.5
    assert run.learner.scheduled.entropy_coef == 0.75
    with pytest.raises(InputError, match="lr is a function"):
        train(toys.Match, lr_schedule="linear", **settings | functions)
    with pytest.raises(InputError, match=r"lr\(0\) must be at least 0"):
        train(toys.Match, **settings | {"lr": lambda p: -1})
    paused = train(toys.Match, pause_at=64, **settings | functions | {"entropy_coef": abs})
    with pytest.raises(InputError, match="Pass it again as `lr`"):
        train(resume=paused.dir)
    resumed = train(resume=paused.dir, entropy_coef=abs, quiet=True, **functions)
    assert same_weights(resumed.policy, run.policy)


@pytest.mark.parametrize("lr", [0.0003, 0.1])
def test_the_adaptive_rate_brings_the_kl_towards_its_goal_and_resumes(lr):
    settings = SMALL | {"steps": 1280, "lr": lr, "lr_schedule": "adaptive"}
    run = train(toys.Slide, **settings)
    rates, kls = run.metrics["lr"], run.metrics["kl"]
    for before, after, kl in zip(rates, rates[1:4], kls, strict=False):
        assert after == pytest.approx(before * (1.5 if kl < 0.005 else 1 / 1.5 if kl > 0.02 else 1))
    assert abs(math.log(np.median(kls[-8:]) / 0.01)) < abs(math.log(np.median(kls[:2]) / 0.01))
    paused = train(toys.Slide, pause_at=320, **settings)
    assert same_weights(train(resume=paused.dir, quiet=True).policy, run.policy)


def test_a_misspelt_schedule_set_later_is_refused(pair):
    learner = PPO(pair[0])
    learner.lr_schedule = "cosin"
    with pytest.raises(InputError, match="Did you mean cosine"):
        learner.update(pair[1])


class Sparse(toys.Counter):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"cost": [self.t, -self.t]} if self.t == 2 else {}


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_a_rollout_has_infos_and_true_next_observations(engine, workers, capsys):
    with parallelEnv(Sparse, 2, 0, workers=workers) as envs:
        policy = ActorCritic(envs.observation_space, envs.action_space, seed=0)
        rollout = collect_trajectories(envs, policy, 7, engine=engine, info_keys=["cost", "cots"])
    steps = [t for t in (1, 2, 3, 1, 2, 3, 1) for _ in range(2)]
    assert rollout.extras["cost"].tolist() == [[2, -2] if t == 2 else [0, 0] for t in steps]
    assert rollout.next_states.tolist() == [[t, a] for t, a in zip(steps, rollout.actions)]  # noqa: B905
    assert rollout.final_rows.tolist() == [4, 5, 10, 11]
    assert rollout.final_states.equal(rollout.next_states[rollout.final_rows])


def test_further_outputs_of_act_are_extras():
    with parallelEnv(toys.Match, 3, 0, workers=0) as envs:
        policy = Plain(envs.observation_space, envs.action_space)
        rollout = collect_trajectories(envs, policy, 4)
    assert list(rollout.extras) == ["features"]
    assert torch.allclose(rollout.extras["features"], policy.body(rollout.states))


@pytest.mark.parametrize(
    ("name", "edited"),
    [
        ("clipped_objective", lambda log_ratio, gains, clip: (log_ratio.exp() * gains).mean()),
        (
            "value_error",
            lambda values, returns, std=1: ((values - returns) / std).abs().mean(),
        ),
    ],
)
def test_an_edit_to_the_stock_loss_is_learned_from(pair, monkeypatch, name, edited):
    policy, rollout = pair
    stock = PPO(copy.deepcopy(policy), seed=0, lr=0.05, engine="torch")
    assert PPO(policy).engine == "compiled"
    stock.update(rollout)
    monkeypatch.setattr(f"ppo.algorithm.losses.{name}", edited)
    learner = PPO(policy, seed=0, lr=0.05)
    learner.update(rollout)
    assert learner.engine == "torch" and not same_weights(policy, stock.policy)
    with pytest.raises(InputError, match="its loss has been edited"):
        PPO(policy, engine="compiled")


def clipped_values(batch, out, limit):
    return {**out, "v": batch.values_old + (out["v"] - batch.values_old).clamp(-limit, limit)}


def with_decay(learner, terms):
    return terms | {"policy": terms["policy"] + learner.policy.actor.weight.square().sum()}


EDITS = {
    "a wide clip": lambda stock: lambda self, b, out: stock(self, b, clipped_values(b, out, 500)),
    "detach": lambda stock: lambda self, b, out: stock(self, b, out | {"v": out["v"].detach()}),
    "weight decay": lambda stock: lambda self, b, out: with_decay(self, stock(self, b, out)),
    "a log": lambda stock: lambda self, b, out: stock(self, b, out) | {"z": out["v"][0] * 0},
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_that_seldom_show_in_the_losss_value_are_noticed(pair, monkeypatch, edit):
    stock = PPO.loss
    for loss, engine in [(lambda *args: stock(*args), "compiled"), (EDITS[edit](stock), "torch")]:
        loss.__module__ = stock.__module__  # as after an edit to the source
        monkeypatch.setattr(PPO, "loss", loss)
        assert PPO(pair[0]).engine == engine


def test_an_edit_to_the_value_correction_is_noticed(pair, monkeypatch):
    stock = ValueFit.loss

    def clipped(self, policy, batch, out):
        return stock(self, policy, batch, clipped_values(batch, out, 0.2))

    monkeypatch.setattr(ValueFit, "loss", clipped)
    assert PPO(pair[0]).engine == "torch"
