"""Environments that are already vectorized, and suites that need an extra."""

import gymnasium as gym
import numpy as np
import pytest
import toys
from conftest import SMALL, finish, start
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import ppo
from ppo import PPO, ActorCritic, ProcessVectorEnv, collect_trajectories, compute_gae, parallelEnv

pytestmark = pytest.mark.usefixtures("no_curve")


class Leaning:
    """Depends on the state alone, so that an inserted reset step changes no later action."""

    def act(self, states, actions=None):
        a = (states[:, 0] * 1e4).long() % 2
        return {"a": a, "log_pi_a": a * 0.0, "ent": a * 0.0, "v": states.sum(1)}


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=14)


def transitions(envs, count):
    rollout = collect_trajectories(envs, Leaning(), 100)
    advantages, _ = compute_gae(rollout)
    assert not advantages[~rollout.valid].any()
    columns = [rollout.states.reshape(100, 3, 4).numpy(), rollout.rewards, rollout.terminations]
    columns += [rollout.truncations, rollout.final_values, compute_gae(rollout, 0.9, 0)[0]]
    kept = [[c[rollout.valid[:, i], i][:count].tolist() for c in columns] for i in range(3)]
    return kept, rollout


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_every_autoreset_mode_gives_the_same_transitions(mode):
    expected, plain = transitions(parallelEnv(cartpole, 3, 5, workers=0), 80)
    with parallelEnv(SyncVectorEnv([cartpole] * 3, autoreset_mode=mode), seed=5) as envs:
        found, rollout = transitions(envs, 80)
    assert found == expected and plain.terminations.any() and plain.final_values.any()
    assert rollout.valid.all() == (mode != AutoresetMode.NEXT_STEP)
    assert rollout.episode_returns == rollout.episode_lengths  # CartPole pays 1 a step


def test_our_vector_env_works_under_gymnasiums_wrappers():
    expected, _ = transitions(parallelEnv(cartpole, 3, 5, workers=0), 100)
    wrapped = gym.wrappers.vector.ClipReward(ProcessVectorEnv(cartpole, 3, workers=0), 0, 9)
    assert transitions(parallelEnv(wrapped, seed=5), 100)[0] == expected


def test_a_reset_step_is_never_learned_from():
    envs = parallelEnv(SyncVectorEnv([toys.Counter] * 2))
    policy = ActorCritic(envs.observation_space, envs.action_space)
    rollout = collect_trajectories(envs, policy, 8)
    rollout.log_probs_old[~rollout.valid.ravel()] = np.nan
    PPO(policy).update(rollout)
    assert policy.trained_steps == 12
    assert policy.inputs.vector.mean[0] == 1  # of steps 0, 1 and 2, and not of the last state, 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_train_takes_a_vector_env_with_masks_and_leaves_it_open(kind):
    envs = kind([lambda: gym.wrappers.TransformReward(toys.MaskedRecall(), lambda _: 1.0)] * 4)
    run = ppo.train(envs, steps=200, recurrent=True, **SMALL | {"eval_episodes": 5})
    assert run.policy.provenance.needs_mask and run.eval_return == 5 and not envs.closed
    assert "info_is_success" in run.metrics.columns
    envs.close()


@pytest.mark.parametrize("backend", ["native", pytest.param("envpool", marks=pytest.mark.slow)])
def test_backends_train_repeatably_and_evaluate(backend):
    if backend == "envpool":
        pytest.importorskip("envpool")
    settings = SMALL | {"backend": backend, "steps": 600, "max_episode_steps": 12}
    first, second = (ppo.train("CartPole-v1", **settings) for _ in range(2))
    assert first.metrics["kl"] == second.metrics["kl"]
    assert first.policy.trained_steps < first.steps and "info_env_id" not in first.metrics.columns
    result = ppo.evaluate(first.dir, episodes=7, seed=0)
    assert result.returns == result.lengths and len(result.returns) == 7
    assert max(result.lengths) <= 12 and not result.capped


@pytest.mark.parametrize("backend", ["subprocess", "native", "envpool"])
def test_atari_is_preprocessed_and_keeps_its_scores(backend):
    pytest.importorskip("ale_py")
    pytest.importorskip("envpool" if backend == "envpool" else "cv2")
    with parallelEnv("ALE/MsPacman-v5", 1, 0, workers=0, backend=backend) as envs:
        assert envs.observation_space == gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        rollout = collect_trajectories(
            envs, ActorCritic(envs.observation_space, envs.action_space, seed=0), 110
        )
    assert rollout.rewards.max() >= 10


@pytest.mark.slow
def test_ales_own_vector_class_leaves_no_report_of_leaks(tmp_path):
    pytest.importorskip("ale_py")
    flags = "--env ALE/Pong-v5 --backend native --num-envs 2 --steps 64 --eval-episodes 0"
    status, _, errors = finish(start("-m", "ppo", "train", *flags.split(), "--out", tmp_path))
    assert status == 0 and "leaked" not in errors


@pytest.mark.parametrize(
    ("module", "env"),
    [("minigrid", "MiniGrid-Empty-5x5-v0"), ("Box2D", "LunarLander-v3"), ("mujoco", "Hopper-v5")],
)
def test_installed_suites_train_on_the_compiled_engine(module, env):
    pytest.importorskip(module)
    run = ppo.train(env, steps=128, **SMALL | {"workers": 1})
    assert run.engine == "compiled" and run.policy.trained_steps == 128
