import gymnasium as gym
import numpy as np
import pytest
from conftest import ROOT
from gymnasium import spaces

import ppo
from ppo.errors import InputError

MissionSpace = pytest.importorskip("minigrid.core.mission").MissionSpace
WORDS = ["left", "right", "ahead"]
QUICK = {"workers": 0, "quiet": True, "seed": 0, "rollout_length": 32}


class Told(gym.Env):
    """Only the mission says which action pays."""

    action_space = spaces.Discrete(len(WORDS))

    def __init__(self, words=WORDS):
        mission = MissionSpace(lambda word: f"go {word}", [words])
        self.observation_space = spaces.Dict({"direction": spaces.Discrete(4), "mission": mission})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = self.np_random.integers(len(WORDS))
        return {"direction": 0, "mission": f"go {WORDS[self.wanted]}"}, {}

    def step(self, action):
        return {"direction": 0, "mission": "go left"}, float(action == self.wanted), True, False, {}


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_saved_policy_follows_its_mission(is_vector, tmp_path):
    env = gym.vector.SyncVectorEnv([Told] * 8) if is_vector else Told
    policy = ppo.load(ppo.train(env, steps=2048, out=tmp_path / "run", **QUICK).dir)
    said = [f"go {word}" for word in WORDS]
    assert [policy.predict({"direction": 0, "mission": one}) for one in said] == [0, 1, 2]
    assert policy.predict({"direction": np.zeros(3, int), "mission": said}).tolist() == [0, 1, 2]
    assert ppo.evaluate(policy, env=Told, episodes=20).returns == [1] * 20
    with pytest.raises(InputError, match=r"'go back' as observation\['mission'\], which is none"):
        policy.predict({"direction": 0, "mission": "go back"})
    with pytest.raises(InputError, match="such as 'go down'"):
        ppo.evaluate(policy, env=Told, env_kwargs={"words": ["left", "right", "down"]})


def test_a_policy_without_the_mission_resumes_and_plays(tmp_path):
    without = {"max_elements": 0, "ignore_unsupported_keys": True}
    first = ppo.train("MiniGrid-Fetch-5x5-N2-v0", steps=256, out=tmp_path / "a", **without, **QUICK)
    run = ppo.train(resume=first.dir, steps=512, quiet=True)
    assert "mission" not in run.policy.observation_space.spaces
    assert len(ppo.evaluate(run.dir, episodes=2).returns) == 2


@pytest.mark.parametrize("task", ["KeyCorridorS3R1", "GoToDoor-5x5", "LockedRoom"])
def test_a_rollout_holds_the_mission_that_the_environment_gave(task):
    with ppo.parallelEnv(f"MiniGrid-{task}-v0", 4, seed=0, workers=0) as envs:
        policy = ppo.ActorCritic(envs.observation_space, envs.action_space, seed=0)
        indices = ppo.collect_trajectories(envs, policy, 1).source.buffer.obs[-1][-1]
        sentences = envs.observation_space["mission"].sentences
        assert [sentences[i] for i in indices] == list(envs.get_attr("mission"))


def test_stored_missions_open():
    policy = ppo.load(ROOT / "tests/fixtures/missions-v3.safetensors")
    assert policy.observation_space["mission"].sentences[0] == "go to the blue door"
    assert ppo.evaluate(policy, episodes=3, seed=0).lengths == [1, 100, 100]
