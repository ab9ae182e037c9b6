"""Planning, model-based and offline runs, as runs like any other."""

import json

import pytest
from conftest import ROOT, as_a_strangers, finish, same_weights, start
from gymnasium.envs.classic_control import CartPoleEnv
from toys import Slide, named

import ppo
from ppo import InputError, RunError
from ppo.episodes import record, save_episodes
from ppo.world import Ensemble

pytestmark = pytest.mark.usefixtures("no_curve")
TINY = {"model_hidden": (16,), "horizon": 3, "workers": 0, "seed": 0, "quiet": True}
KINDS = {
    "plan": {"planner": "cem", "candidates": 16, "elites": 4, "steps": 75, "rollout_length": 25},
    "model-based": {"model_based": True, "steps": 150, "rollout_length": 50, "model_updates": 4},
    "offline": {"offline": "episodes", "steps": 3840, "penalty": 0.5},
}


@pytest.fixture
def aimless():
    """The mean return of a random policy, whose episodes are put in a file."""
    policy = ppo.ActorCritic(Slide.observation_space, Slide.action_space, seed=0)
    episodes = record(policy, Slide, 30, seed=0, deterministic=False, workers=0)
    save_episodes(episodes, "episodes")
    return sum(episode.rews.sum() for episode in episodes) / 30


def test_a_planner_can_learn_from_recorded_episodes_alone(aimless):
    run = ppo.train(Slide, pretrain="episodes", **TINY | KINDS["plan"] | {"steps": 0})
    assert run.steps == 0 and run.eval_return > max(9, aimless + 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_and_resumes_exactly(kind, aimless, tmp_path):
    settings = TINY | KINDS[kind] | {"eval_episodes": 0}
    whole = ppo.train(Slide, **settings | {"eval_episodes": 10})
    assert whole.steps == settings["steps"] and whole.eval_return > max(9, aimless + 1)
    paused = ppo.train(Slide, pause_at=1, **settings)
    (tmp_path / "episodes").unlink()
    resumed = ppo.train(Slide, resume=paused.dir, quiet=True)
    assert same_weights(resumed.policy, whole.policy)
    assert same_weights(Ensemble.load(resumed.dir), whole.learner.model)
    assert resumed.metrics["episode_return"] == whole.metrics["episode_return"]


@pytest.mark.slow
def test_the_plan_command_has_trains_keys_and_its_run_can_be_watched():
    flags = "--steps 40 --rollout-length 20 --horizon 2 --candidates 12 --model-hidden 8 --json"
    limits = "--max-episode-steps 5 --eval-episodes 1 --workers 0 --out run"
    words = "-m", "ppo", "plan", "CartPole-v1", *flags.split(), *limits.split()
    status, output, errors = finish(start(*words))
    assert status == 0, errors
    keys = "run_dir steps seconds steps_per_second engine workers eval_return"
    keys += " eval_return_margin time advice"
    assert list(json.loads(output)) == keys.split() and json.loads(output)["eval_return"] == 5
    assert ppo.evaluate("run", episodes=1, video="plan.gif").lengths == [5]


def test_a_planner_takes_the_environments_reward_and_code_needs_trust():
    settings = TINY | KINDS["plan"] | {"steps": 25, "eval_episodes": 0}
    run = ppo.train(named("Slide"), reward="env", **settings | {"workers": 1})
    assert ppo.evaluate(run.dir, named("Slide"), 3, seed=0).mean > 9
    run = ppo.train(named("Slide"), reward=named("push"), **settings)
    with pytest.raises(InputError, match="reward is code"):
        ppo.load(received := as_a_strangers(run))
    assert ppo.load(received, trust=True).predict([-0.5])[0] > 0.7
    assert len(ppo.evaluate(ppo.load(run.dir), episodes=1).returns) == 1


def test_offline_takes_no_real_step_and_imports_nothing_that_its_file_names(aimless, monkeypatch):
    monkeypatch.delattr(Slide, "step")
    run = ppo.train(**TINY | KINDS["offline"] | {"steps": 1})
    assert run.config.env is None and run.eval_return is None
    with pytest.raises(InputError, match="observation space"):
        ppo.train("Pendulum-v1", **TINY | KINDS["offline"])


@pytest.mark.slow
def test_offline_finds_a_registered_environment_in_its_file(monkeypatch):
    episodes = record(ROOT / "checkpoints/cartpole.safetensors", None, 2, max_episode_steps=9)
    save_episodes(episodes, "episodes")
    real_steps, step = [], CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda env, a: real_steps.append(a) or step(env, a))
    run = ppo.train(**TINY | KINDS["offline"] | {"steps": 1, "eval_episodes": 1})
    assert run.config.env == "CartPole-v1" and run.eval_return == len(real_steps)


def test_a_failed_model_based_update_counts_for_nothing():
    def ruin(run):
        run.learner.ppo.lr = 1e30

    settings = TINY | KINDS["model-based"] | {"steps": 100, "eval_episodes": 0}
    with pytest.raises(RunError, match="diverged"):
        ppo.train(Slide, out="hurt", callback=ruin, **settings)
    resumed = ppo.train(Slide, resume="hurt", quiet=True)
    assert same_weights(resumed.policy, ppo.train(Slide, **settings).policy)


@pytest.mark.parametrize(
    "env, settings, named",
    [
        ("CartPole-v1", {"planner": "cem", "offline": "x"}, "choose one"),
        ("CartPole-v1", {"penalty": 1}, "--penalty needs a learned model"),
        ("CartPole-v1", {"planner": "cem", "reward": "env"}, "get_reward"),
        ("CartPole-v1", {"planner": "cem", "candidates": 5}, "of only 5 candidates"),
        ("CartPole-v1", {"offline": "missing"}, "missing"),
    ],
)
def test_what_a_model_cannot_do_is_refused_before_any_step(env, settings, named, tmp_path):
    with pytest.raises(InputError, match=named):
        ppo.train(env, out="run", workers=0, **settings)
    assert not (tmp_path / "run").exists()
