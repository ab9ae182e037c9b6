"""Long episodes that all end together are cut once, so that each rollout holds all their parts."""

import os
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from conftest import same_weights
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from test_combinations import Game, Walk
from toys import Counter

import ppo
from ppo.episodes import TrajectoryAccumulator

pytestmark = pytest.mark.usefixtures("no_curve")
LONG = partial(Counter, 12, "truncated")


def collected(envs, length, count, **keywords):
    policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
    keywords = {"stagger": True} | keywords
    return [ppo.collect_trajectories(envs, policy, length, **keywords) for _ in range(count)]


def times_in(rollout):
    return rollout.states[:, 0].reshape(rollout.valid.shape).numpy()


def vector(mode):
    return SyncVectorEnv([LONG] * 4, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("source", "keywords"),
    [
        (lambda: LONG, {"workers": 0}),
        (lambda: LONG, {"workers": 2}),
        (partial(vector, AutoresetMode.SAME_STEP), {}),
        (partial(vector, AutoresetMode.DISABLED), {}),
    ],
)
@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_each_later_rollout_holds_every_step_of_an_episode_once(source, keywords, engine):
    with ppo.parallelEnv(source(), 4, seed=0, **keywords) as envs:
        rollouts = collected(envs, 3, 12, engine=engine)
    valid = np.concatenate([rollout.valid for rollout in rollouts])
    assert np.argwhere(~valid).tolist() == [[14, 1], [17, 2], [20, 3]]
    for rollout in rollouts[7:]:
        assert sorted(times_in(rollout).ravel()) == list(range(12))
    # A cut episode is no score, and no trajectory.
    assert {earned for r in rollouts for earned in r.episode_returns} == {sum(range(13))}
    episodes = TrajectoryAccumulator()
    assert {len(whole) for r in rollouts for whole in episodes.add_rollout(r)} == {12}


def test_the_step_before_a_cut_bootstraps_from_the_state_that_it_led_to():
    with ppo.parallelEnv(LONG, 4, seed=0, workers=0) as envs:
        cut = collected(envs, 3, 5)[-1]
    _, returns = ppo.compute_gae(cut, 0.5, 1.0)
    assert times_in(cut)[:, 1].tolist() == [0, 1, 2] and cut.dones[2, 1]
    assert returns[1, 1] == pytest.approx(2 + 0.5 * cut.values[2, 1])


@pytest.mark.parametrize(
    ("source", "length", "stagger"),
    [
        (LONG, 3, False),
        (LONG, 12, True),
        (LONG, 17, True),
        ([partial(Counter, 11), LONG, LONG, LONG], 3, True),
        (partial(Counter, 99), 3, True),
    ],
)
def test_other_episodes_are_left_alone(source, length, stagger):
    with ppo.parallelEnv(source, 4, seed=0, workers=0) as envs:
        assert all(r.valid.all() for r in collected(envs, length, 12, stagger=stagger))


def test_a_reset_forgets_the_cuts_that_were_due():
    with ppo.parallelEnv(LONG, 4, seed=0, workers=0) as envs:
        collected(envs, 3, 4)
        envs.reset()
        assert all(rollout.valid.all() for rollout in collected(envs, 3, 4))


def test_envpool_restarts_the_very_copies_that_are_cut():
    pytest.importorskip("envpool")
    keywords = {"backend": "envpool", "max_episode_steps": 12}
    with ppo.parallelEnv("MountainCar-v0", 4, seed=0, **keywords) as envs:
        rollouts = collected(envs, 3, 16)
    assert {length for r in rollouts for length in r.episode_lengths} == {12}
    assert [len(r.episode_lengths) for r in rollouts[9:]].count(1) > 3
    # Only a car that has just been reset stands still.
    speeds = np.concatenate([r.states[:, 1].reshape(3, 4) for r in rollouts])
    valid = np.concatenate([r.valid for r in rollouts])
    assert np.array_equal(speeds[1:] == 0, ~valid[:-1])


def test_copies_that_only_restart_together_are_no_default_and_a_warning(capsys):
    train = partial(ppo.train, "CartPole-v1", backend="native", steps=16, rollout_length=2)
    assert not train(quiet=True).config.stagger and "stagger" not in capsys.readouterr().err
    train(quiet=True, stagger=True)
    assert "stagger has no effect" in capsys.readouterr().err


@pytest.mark.parametrize("env", [Walk, Game])
@pytest.mark.parametrize("recurrent", [False, True])
def test_a_run_that_resumes_between_cuts_equals_an_unbroken_one(env, recurrent):
    settings = {"num_envs": 4, "rollout_length": 2, "steps": 80, "seed": 0, "quiet": True}
    train = partial(ppo.train, env, recurrent=recurrent, workers=0, eval_episodes=0, **settings)
    whole = train(out="whole")
    assert whole.envs.tracker.lockstep and not same_weights(
        train(stagger=False).policy, whole.policy
    )
    paused = train(out="resumed", pause_at=whole.envs.tracker.lockstep.ended_at * 4)
    assert paused.envs.tracker.lockstep
    assert same_weights(train(resume="resumed").policy, whole.policy)


class FailsWhenCut(gym.Wrapper):
    def __init__(self, how, once):
        super().__init__(LONG())
        self.how, self.once = how, Path(once)

    def reset(self, **keywords):
        if 0 < getattr(self.env, "t", 0) < 12 and not self.once.exists():
            self.once.touch()
            if self.how == "dies":
                os._exit(1)
            raise OSError("the cable came loose")
        return super().reset(**keywords)


@pytest.mark.parametrize(("how", "workers"), [("raises", 0), ("raises", 2), ("dies", 2)])
def test_a_copy_that_fails_as_it_is_cut_is_rebuilt(how, workers, tmp_path, capfd):
    env = partial(FailsWhenCut, how, tmp_path / "once")
    with ppo.parallelEnv(env, 4, seed=0, workers=workers, max_restarts=1) as envs:
        rollouts = collected(envs, 3, 12)
    assert "rebuilding" in capfd.readouterr().err
    assert {earned for r in rollouts for earned in r.episode_returns} == {sum(range(13))}
