import math
from pathlib import Path

import numpy as np
import pytest
from conftest import SMALL, same_weights

import ppo
from ppo.config.settings import Config
from ppo.storage.settings_file import read_settings

pytest.importorskip("yaml")

FILE = """
CartPole-v1: &small
  n_envs: 2
  n_timesteps: !!float 1.28e2
  policy: 'MlpPolicy'
  n_steps: 16
  batch_size: 32
  n_epochs: 2
  learning_rate: lin_2e-3
  clip_range: lin_0.3
  ent_coef: 1e-3

Hopper-v3:
  <<: *small
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  learning_rate: 5e-5
  use_sde: False
  frame_stack: 3
  env_wrapper: nowhere.Wrapper
  policy_kwargs: "dict(log_std_init=-1.5, ortho_init=False, activation_fn=nn.ReLU,
                       net_arch=dict(pi=[32, 16], vf=[48]))"

atari:
  policy: CnnPolicy
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
"""


def read(text, env=None, **given):
    Path("ppo.yml").write_text(text, encoding="utf-8")
    return Config(**read_settings("ppo.yml", {"env": env, **given} if env else given))


def test_an_entry_becomes_settings_and_the_rest_is_listed(capsys):
    config = read(FILE, "Hopper-v5")
    assert (config.steps, config.num_envs, config.rollout_length) == (128, 2, 16)
    assert (config.lr, config.lr_schedule, config.entropy_coef) == (5e-5, "constant", 1e-3)
    assert (config.hidden, config.critic_hidden, config.activation) == ((32, 16), (48,), "relu")
    assert config.initial_std == math.exp(-1.5) and not config.raw_observations
    assert config.gamma == 0.99 and config.clip(0.5) == 0.15
    errors = capsys.readouterr().err
    assert "its entry Hopper-v3 is used" in errors
    assert "honored: env_wrapper, normalize.norm_reward, policy_kwargs.ortho_init.\n" in errors
    with ppo.parallelEnv("Pendulum-v1", 1, workers=0, wrappers=config.wrapper) as envs:
        assert envs.observation_space.shape == (3, 3)


def test_atari_has_its_entry_and_its_preprocessing_already(capsys):
    config = read(FILE, "ALE/Pong-v5")
    assert (config.hidden, config.separate_critic, config.wrapper) == ((), False, ())
    assert config.raw_observations is True
    (note,) = capsys.readouterr().err.splitlines()
    assert "rewards aren't clipped" in note


@pytest.mark.parametrize(("env", "frames"), [("PongNoFrameskip-v4", {4}), ("Pong-v4", {2, 3, 4})])
def test_older_atari_ids_are_preprocessed_and_skip_frames_once(env, frames, capsys):
    pytest.importorskip("ale_py")
    config = read(f"{FILE.replace('atari:', 'atari: &atari')}\nPong-v4: *atari", env)
    assert "not honored" not in capsys.readouterr().err
    with ppo.parallelEnv(env, 1, 0, workers=0, wrappers=config.wrapper) as envs:
        numbers = [envs.step([0])[3][0]["frame_number"] for _ in range(30)]
    assert envs.observation_space.shape == (4, 84, 84) and set(np.diff(numbers)) == frames


RECURRENT = """
atari:
  policy: CnnLstmPolicy
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper:
        {terminal_on_life_loss: False, screen_size: 64, action_repeat_probability: 0.25}
CartPole-v1:
  policy: MlpLstmPolicy
  policy_kwargs: "dict(lstm_hidden_size=32, enable_critic_lstm=True, net_arch=[32])"
Acrobot-v1:
  policy: MlpLstmPolicy
  policy_kwargs: "dict(lstm_hidden_size=48, n_lstm_layers=2, net_arch=[dict(pi=[], vf=[])])"
"""


def test_a_recurrent_entry_gives_a_policy_with_memory(capsys, no_curve):
    config = read(RECURRENT, "CartPole-v1")
    assert (config.rollout_length, config.minibatch_size) == (128, 128)
    run = ppo.train("CartPole-v1", config="ppo.yml", steps=64, **SMALL)
    assert run.policy.memory_size == 2 * 2 * 32 and not capsys.readouterr().err
    assert read(RECURRENT, "Acrobot-v1").hidden == (48,)
    assert capsys.readouterr().err.endswith("honored: policy_kwargs.n_lstm_layers.\n")
    config = read(RECURRENT, "PongNoFrameskip-v4")
    assert config.recurrent and config.hidden == () and "screen_size=64" in config.wrapper[0]
    assert capsys.readouterr().err.endswith("honored: env_wrapper.action_repeat_probability.\n")


def test_a_network_given_otherwise_goes_before_the_files(capsys):
    assert read(FILE, "Hopper-v3", init_from="run").hidden == Config().hidden
    assert "normalize, env_wrapper, policy_kwargs." in capsys.readouterr().err.replace(
        "policy, ", ""
    )


def test_linear_schedules_run_and_resume_without_the_file(no_curve):
    Path("ppo.yml").write_text(FILE)
    small = {"config": "ppo.yml", "seed": 0, "workers": 0, "eval_episodes": 0, "quiet": True}
    whole = ppo.train("CartPole-v1", **small)
    assert whole.metrics["lr"] == pytest.approx([2e-3, 1.5e-3, 1e-3, 0.5e-3])
    by_hand = ppo.train("CartPole-v1", clip=lambda progress: 0.3 * (1 - progress), **small)
    ppo.train("CartPole-v1", pause_at=64, out="paused", **small)
    Path("ppo.yml").unlink()
    resumed = ppo.train(resume="paused", quiet=True)
    assert same_weights(resumed.policy, whole.policy) and same_weights(by_hand.policy, whole.policy)


def test_a_schedule_as_runs_record_it_is_read():
    Path("config.toml").write_text('clip = "<python linear from 0.3>"')
    assert read_settings("config.toml")["clip"](0.5) == 0.15


def test_a_lone_entry_a_saved_config_and_our_own_words_are_read():
    assert read("Acrobot-v1: {n_envs: 3}").env == "Acrobot-v1"
    saved = "!!python/object/apply:collections.OrderedDict\n- - - n_envs\n    - 5\n"
    assert read(saved).num_envs == 5
    ours = read("env: Acrobot-v1\nsteps: 5k\nenv_kwargs: {a: 1}")
    assert (ours.steps, ours.env_kwargs, ours.gamma) == (5000, {"a": 1}, Config().gamma)


@pytest.mark.parametrize(
    ("text", "env", "message"),
    [
        (FILE, None, "name one with --env"),
        (FILE, "CartPol-v1", "no entry for CartPol-v1. Did you mean CartPole-v1"),
        ("n_steps: lin_5", None, "n_steps must be a whole number"),
        ("learning_rate: lin_x", None, "learning_rate must be"),
        ("- 1", None, "an entry for each environment"),
        ("a: [", None, "not plain YAML"),
        ("n_envs: !!python/object/apply:os.mkdir [ran]", None, "not plain YAML"),
        ("n_envs: 1\npolicy_kwargs: __import__('os').mkdir('ran')", None, "must be a dict"),
        ("n_envs: 1\nnormalize: open('ran', 'w')", None, "normalize must be true or false"),
        ("n_envs: 1\npolicy_kwargs: dict(net_arch=[open('ran', 'w')])", None, "net_arch must"),
    ],
)
def test_a_wrong_file_is_explained_and_nothing_in_it_is_run(text, env, message):
    with pytest.raises(ppo.InputError, match=f"ppo.yml: .*{message}"):
        read(text, env)
    assert not Path("ran").exists()
