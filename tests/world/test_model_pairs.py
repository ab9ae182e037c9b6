"""Learned models with the other features."""

import games
import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import box, same_weights
from gymnasium import spaces
from toys import Slide

import ppo
from ppo.episodes import record, save_episodes
from ppo.world import ReplayBuffer

pytestmark = pytest.mark.usefixtures("no_curve")
TINY = {"model_hidden": [16], "members": 2, "horizon": 2, "seed": 0, "quiet": True}
PLAN = {"planner": "cem", "candidates": 16, "elites": 4}
BRANCH = {"model_based": True, "model_updates": 4, "hidden": [16], "lr": 0.01}


class Doors(gym.Env):
    """Door k pays k, but the one after the room's own is locked."""

    observation_space = spaces.Dict(room=spaces.Discrete(3), light=box(0, 1, (1,)))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.time = int(self.np_random.integers(3)), 0
        return {"room": self.room, "light": np.float32([0.5])}, {}

    def action_masks(self):
        return np.arange(3) != (self.room + 1) % 3

    def step(self, action):
        assert self.action_masks()[action]
        self.room, self.time = (self.room + 1) % 3, self.time + 1
        obs = {"room": self.room, "light": np.float32([0.5])}
        return obs, float(action), False, self.time == 6, {}


class Heap(gym.Env):
    observation_space, action_space = spaces.Sequence(spaces.Discrete(3)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.items = ()
        return self.items, {}

    def step(self, action):
        self.items += (int(action),)
        return self.items, float(action), len(self.items) == 3, False, {}


class Slides:
    """A point that is paid for being near 0. Only if frank does it say what a limit led to."""

    single_observation_space = single_action_space = box(-1, 1, (1,))

    def __init__(self, num_envs, is_frank=True):
        self.num_envs, self.is_frank = num_envs, is_frank

    def reset(self, *, seed=None):
        self.place, self.time = torch.full((self.num_envs, 1), 0.9), 0
        return self.place, {}

    def step(self, actions):
        last, self.time = (self.place + actions / 2).clamp(-1, 1), (self.time + 1) % 5
        self.place = last if self.time else torch.full_like(last, 0.9)
        cut = torch.full((self.num_envs,), not self.time)
        info = {"final_obs": last} if self.is_frank else {}
        return self.place, 1 - last[:, 0].abs(), cut & False, cut, info


@pytest.mark.parametrize("is_frank", [True, False])
def test_a_simulators_transitions_never_lead_into_the_next_episode(is_frank):
    envs, buffer = ppo.parallelEnv(Slides(2, is_frank)), ReplayBuffer()
    policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
    buffer.push_rollout(ppo.collect_trajectories(envs, policy, 10))
    obs, actions, _, following, _ = buffer.all()
    assert len(obs) == (20 if is_frank else 16)
    assert np.allclose(following, (obs + actions / 2).clip(-1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("method", [PLAN, BRANCH], ids=["plan", "branch"])
@pytest.mark.parametrize(
    ("env", "settings", "goal"),
    [
        (Doors, {"workers": 0}, 10),
        (Slides, {"num_envs": 2, "rollout_length": 30, "model_updates": 8}, 3.5),
    ],
    ids=["a Dict and masks", "simulator"],
)
def test_it_learns_and_resumes_exactly(env, settings, goal, method):
    settings = TINY | method | {"steps": 180, "rollout_length": 60, "eval_episodes": 3} | settings
    if method is PLAN:
        settings.pop("model_updates", None)
    whole, paused = (ppo.train(env, pause_at=at, **settings) for at in (None, 120))
    assert whole.eval_return >= goal
    resumed = ppo.train(env, resume=paused.dir, quiet=True)
    assert same_weights(ppo.load(resumed.dir), whole.policy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (games.Nim, BRANCH | {"self_play": True, "eval_games": 2, "recurrent": True}),
        (games.Nim, PLAN | {"self_play": True, "eval_games": 2}),
        (games.Signal, BRANCH),
        (games.Nim, {"offline": "episodes", "num_envs": 20}),
        (Heap, BRANCH),
        (Slide, BRANCH | {"pretrain": "episodes", "info_keys": "any"}),
    ],
)
def test_a_model_goes_with(env, settings):
    with ppo.parallelEnv(env, 1, workers=0) as envs:
        aimless = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
    save_episodes(record(aimless, env, 5, seed=0, deterministic=False, workers=0), "episodes")
    given = TINY | settings | {"steps": 80, "eval_episodes": 2, "workers": 0}
    given |= {} if "offline" in settings else {"rollout_length": 40}
    whole, paused = (ppo.train(env, pause_at=at, **given) for at in (None, 1))
    assert np.isfinite(whole.eval_return) and whole.learner.model.fits
    assert same_weights(ppo.train(env, resume=paused.dir, quiet=True).policy, whole.policy)
