"""The defaults that follow from the spaces, and the runs that must not get them."""

import shutil
import tomllib
from functools import partial
from pathlib import Path

import pytest
import torch
import toys
from conftest import ROOT, SMALL, box, same_weights
from owncode import Plain

import ppo
from ppo.config.files import record_chosen
from ppo.config.resolve import Task, continuous_defaults, resolve
from ppo.config.settings import DEFAULTS, LEARNING, SETTINGS, parse_settings
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.storage.settings_file import read_settings

pytestmark = pytest.mark.usefixtures("no_curve")
CONTINUOUS = {name: value for name, value in continuous_defaults(1, 1).items() if name not in SMALL}
del CONTINUOUS["target_kl"]  # which gives way to SMALL's epochs
PLAIN = {name: DEFAULTS[name] for name in CONTINUOUS}
FOR_LEARNING = [name for name, about in SETTINGS.items() if about["group"] == LEARNING]
PLAIN_FILE = ROOT / "examples/plain.toml"


class OwnAdvantages(ppo.PPO):
    def advantages(self, rollout):
        return ppo.compute_gae(rollout)


class Noisy(Plain):
    def __init__(self, observation_space, action_space, std=1.0):
        super().__init__(observation_space, action_space)
        self.log_std = torch.nn.Parameter(torch.tensor([std]).log())

    def distribution(self, x):
        normal = torch.distributions.Normal(self.actor(x), self.log_std.exp())
        return torch.distributions.Independent(normal, 1)


def chosen(settings):
    return {name: settings[name] for name in CONTINUOUS}


def train(env="toys:Slide", **settings):
    return ppo.train(env, **{"steps": 64} | SMALL | settings)


def test_continuous_actions_get_their_defaults_and_the_folder_records_them():
    run = train()
    assert chosen(run.config) == chosen(read_settings(run.dir / "config.toml")) == CONTINUOUS
    assert run.engine == "compiled" and len(ppo.load(run.dir).trunks) == 2
    assert same_weights(train(config=PLAIN_FILE, **CONTINUOUS).policy, run.policy)


@pytest.mark.parametrize("settings", [{"env": "toys:Match"}, {"config": PLAIN_FILE}])
def test_other_runs_keep_the_plain_defaults(settings):
    assert chosen(train(**settings).config) == PLAIN


@pytest.mark.parametrize(
    "network", [{"policy": Noisy}, {"recurrent": True}, {"distribution": "beta"}]
)
def test_any_network_learns_with_the_same_settings(network):
    stock, other = (train(pause_at=0, **settings).config for settings in ({}, network))
    assert [other[name] for name in FOR_LEARNING] == [stock[name] for name in FOR_LEARNING]


@pytest.mark.parametrize(
    ("policy", "bound", "floor"),
    [(Noisy, 1, 0.25), (Noisy, 0.1, None), (partial(Noisy, std=0.1), 1, None), (Plain, 1, None)],
)
def test_the_floor_is_only_for_noise_that_it_suits(policy, bound, floor, capsys):
    env = partial(toys.Spaced, box(-1, 1, (3,)), box(-bound, bound, (1,)))
    assert train(env, policy=policy).config.min_std == floor
    assert "min_std" not in capsys.readouterr().err


def test_a_learner_made_by_hand_takes_them_from_its_first_rollout():
    config = ppo.train(toys.Slide, policy=Noisy, pause_at=0, workers=0, quiet=True).config
    with ppo.parallelEnv(toys.Slide, 2, workers=0) as envs:
        learner = ppo.PPO(policy := Noisy(envs.observation_space, envs.action_space), gamma=0.5)
        learner.minibatch_size = 7
        metrics = learner.update(ppo.collect_trajectories(envs, policy, 8))
    assert metrics["lr"] == config.lr
    assert (learner.gamma, learner.gae_lambda, learner.minibatch_size) == (0.5, 0.9, 7)
    for name in ("min_std", "free_std", "muon", "recompute_advantages", "novelty_until_reward"):
        assert getattr(learner, name) == config[name] != DEFAULTS[name]


@pytest.mark.parametrize(
    ("given", "follows"),
    [
        ({"lr": DEFAULTS.lr}, {}),
        ({"gamma": DEFAULTS.gamma}, {}),
        ({"separate_critic": False}, {"critic_hidden": None}),
        ({"hidden": (256,)}, {"critic_hidden": None}),
        ({"hidden": ()}, {"critic_hidden": None, "activation": "tanh", "layer_norm": False}),
        ({"initial_std": 0.01}, {"min_std": None, "free_std": 0}),
        ({"initial_std": 0.3}, {"free_std": 0}),
        ({"initial_std": CONTINUOUS["initial_std"]}, {"free_std": 0}),
        ({"min_std": 0.1}, {"free_std": 0}),
        ({"muon": False}, {}),
        ({"learner": ppo.PPO}, {}),
        ({"learner": OwnAdvantages}, {}),
    ],
)
def test_a_choice_holds_and_no_default_undoes_it(given, follows):
    config, expected = train(pause_at=0, **given).config, CONTINUOUS | given | follows
    assert {name: config[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, 0.04),
        ({"target_kl": None}, None),
        ({"lr_schedule": "adaptive"}, None),
        ({"epochs": 10}, None),
        ({"epochs": 3, "target_kl": 0.1}, 0.1),
    ],
)
def test_the_default_limit_on_the_kl_cuts_no_chosen_epochs_and_steers_no_rate(settings, limit):
    task = Task(ObservationLayout(box(-1, 1, (4,))), ActionLayout(box(-1, 1, (2,))))
    assert resolve(settings, task).target_kl == limit


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, (256, 512, (128, 128), (128, 128))),
        ({"steps": "100k"}, (256, 256, (64, 64), (128, 128))),
        ({"num_envs": 16}, (256, 1024, (128, 128), (128, 128))),
        ({"num_envs": 4}, (512, 512, (128, 128), (128, 128))),
        ({"rollout_length": 16, "hidden": (32,)}, (16, 256, (32,), None)),
    ],
)
def test_a_long_run_gets_larger_sizes_and_many_actions_less_noise(settings, sizes):
    env = partial(toys.Spaced, box(-1, 1, (100,)), box(-1, 1, (16,)))
    config = ppo.train(env, **{"steps": "1M"} | settings, pause_at=0, workers=0, quiet=True).config
    names = "rollout_length", "minibatch_size", "hidden", "critic_hidden"
    assert tuple(config[name] for name in names) == sizes
    assert (config.initial_std, config.min_std) == pytest.approx((0.9 / 4, 0.25 / 4), rel=0.03)


@pytest.mark.parametrize(
    ("settings", "actions", "due"),
    [
        ({"steps": 399_999}, 1, (1e-3, 0.99, 0.9)),
        ({"steps": 400_000}, 1, (2e-3, 0.993, 0.95)),
        ({"steps": 400_000}, 4, (1e-3, 0.993, 0.95)),
        ({"steps": 400_000}, 8, (5e-4, 0.993, 0.9)),
        ({"steps": 400_000, "num_envs": 16}, 16, (5e-4, 0.993, 0.9)),
        ({"steps": 400_000, "num_envs": 1, "gae_lambda": 0.9}, 4, (5e-4, 0.993, 0.9)),
        ({"steps": 400_000, "lr": 3e-4, "gamma": 0.99}, 16, (3e-4, 0.99, 0.9)),
    ],
)
def test_a_long_run_looks_further_ahead_and_its_rate_follows_the_actions(settings, actions, due):
    task = Task(ObservationLayout(box(-1, 1, (4,))), ActionLayout(box(-1, 1, (actions,))))
    config = resolve(settings, task)
    assert (config.lr, config.gamma, config.gae_lambda) == due


@pytest.mark.parametrize("env", ["Pendulum-v1", "toys:Slide"])
def test_a_file_written_before_the_spaces_are_known_resolves_as_its_choices_do(env):
    task = Task(ObservationLayout(box(-1, 1, (4,))), ActionLayout(box(-1, 1, (2,))))
    written = parse_settings(record_chosen({"env": env}))
    assert resolve(written, task) == resolve({"env": env}, task)


def test_the_textbook_gets_nothing_beyond_its_file():
    path = ROOT / "examples/textbook.toml"
    run = ppo.train(toys.Slide, config=path, pause_at=0, workers=0, eval_episodes=0, quiet=True)
    assert chosen(run.config) == chosen(PLAIN | read_settings(path))


def test_a_policy_to_start_from_keeps_its_shape(capsys):
    for config in (PLAIN_FILE, None):
        first = train(config=config)
        second = train(init_from=first.dir)
        assert second.policy.provenance.architecture == first.policy.provenance.architecture
    assert "warning" not in capsys.readouterr().err


def test_a_run_resumes_exactly_and_a_new_gamma_is_not_undone():
    whole, paused = train(steps=256), train(steps=256, pause_at=128)
    shutil.copytree(paused.dir, "other")
    resumed = ppo.train(resume=paused.dir, quiet=True)
    assert resumed.learner.gamma == whole.learner.gamma != DEFAULTS.gamma
    assert same_weights(resumed.policy, whole.policy)
    assert ppo.train(resume="other", gamma=0.5, quiet=True).learner.gamma == 0.5
    train(steps=256, pause_at=0, out="early")
    assert ppo.train(resume="early", gamma=0.5, quiet=True).learner.gamma == 0.5


def test_a_run_that_was_stopped_before_it_saw_its_spaces_still_gets_them(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr("ppo.launch.open_envs", interrupt)
        train(out="run")
    assert "lr" not in tomllib.loads(Path("run/config.toml").read_text())
    assert same_weights(ppo.train(resume="run", quiet=True).policy, train().policy)


@pytest.mark.parametrize("way", ["config", "resume"])
def test_a_released_runs_settings_stay_whole(way):
    """Its config.toml alone, as a run leaves it that is killed before its first save."""
    Path("run").mkdir()
    shutil.copy(ROOT / "tests/fixtures/set-v1/config.toml", "run")
    recorded = tomllib.loads(Path("run/config.toml").read_text())
    place = {"config": "run/config.toml"} if way == "config" else {"resume": "run"}
    config = ppo.train(toys.Slide, quiet=True, **place).config
    assert chosen(config) == {name: recorded.get(name, PLAIN[name]) for name in PLAIN}
    assert config.novelty_until_reward == 0 and not config.stagger


@pytest.mark.slow
def test_seeds_and_trials_get_the_defaults_of_a_single_run():
    seeds = train(seeds=1, steps=128, pause_at=64)
    ppo.train(resume=seeds.dir, quiet=True)
    assert same_weights(ppo.load(seeds.dir / "seed-0"), train(steps=128).policy)
    settings = SMALL | {"steps": 64, "eval_episodes": 1}
    tuned = ppo.tune("toys:Slide", trials=1, check_seeds=1, **settings)
    assert chosen(ppo.train(config=tuned.config, quiet=True).config) == CONTINUOUS


@pytest.mark.parametrize(("text", "is_ours"), [("epochs: 3", True), ("n_epochs: 3", False)])
def test_the_zoos_yaml_keeps_the_plain_defaults_and_our_own_does_not(text, is_ours):
    pytest.importorskip("yaml")
    Path("settings.yml").write_text(text)
    assert train(config="settings.yml").config.recompute_advantages == is_ours


@pytest.mark.parametrize(("numbers", "floor"), [(1, 0.25), (4, 0.125)])
def test_a_lone_action_keeps_more_noise(numbers, floor):
    env = partial(toys.Spaced, box(-1, 1, (3,)), box(-1, 1, (numbers,)))
    assert train(env).config.min_std == floor


def test_every_setting_for_learning_reaches_the_learner():
    given = {
        "minibatch_size": 7, "epochs": 3, "lr": 0.01, "lr_schedule": "cosine", "gamma": 0.5,
        "gae_lambda": 0.6, "muon": True, "free_std": 0.9, "recompute_advantages": True, "clip": 0.3,
        "entropy_coef": 0.4, "min_std": 0.5, "value_coef": 0.6, "max_grad_norm": 0.7,
        "target_kl": 0.8, "teacher_coef": 0.9, "novelty_until_reward": 2.0,
        "free_novelty": 3.0,
    }  # fmt: skip
    for_the_run = {"learner", "learner_kwargs", "rollout_length", "noise_correlation", "teacher"}
    for_the_run |= {"stagger"}
    assert given.keys() == {*FOR_LEARNING} - for_the_run
    teacher = train("toys:Match", pause_at=0).policy
    learner = train("toys:Match", pause_at=0, teacher=teacher, **given).learner
    assert {name: getattr(learner, name) for name in given} == given


def test_a_setting_that_the_kernels_do_not_know_takes_the_torch_engine(monkeypatch):
    monkeypatch.setattr("ppo.accel.numba.recognize.UNKNOWN_SETTINGS", {"target_kl"})
    engines = [train(pause_at=0, target_kl=kl).engine for kl in (None, 0.1)]
    assert engines == ["compiled", "torch"]


def test_a_subclasses_own_attribute_does_not_pass_for_a_setting():
    with ppo.parallelEnv("CartPole-v1", 2, workers=0) as envs:
        learner = OwnAdvantages(policy := Plain(envs.observation_space, envs.action_space))
        learner.teacher = policy
        assert learner.update(ppo.collect_trajectories(envs, policy, 8))["lr"] == DEFAULTS.lr
