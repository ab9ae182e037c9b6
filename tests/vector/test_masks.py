"""Action masks are found wherever an environment, or a vector environment, keeps them."""

import numpy as np
import pytest
import toys
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from ppo import ActorCritic, ProcessVectorEnv, collect_trajectories, parallelEnv


class Alternates(toys.Counter):
    """Allows only the parity of its step. Its infos say so from step `since`."""

    def __init__(self, key=None, since=0):
        super().__init__()
        self.key, self.since = key, since
        if key is None:
            self.action_masks = self.mask

    def mask(self):
        return np.arange(2) == self.t % 2

    def info(self):
        return {"t": self.t} | (
            {self.key: self.mask()} if self.key and self.t >= self.since else {}
        )

    def reset(self, **options):
        return super().reset(**options)[0].copy(), self.info()

    def step(self, action):
        obs, *outcome, _ = super().step(action)
        return obs.copy(), *outcome, self.info()


class WithMethod(SyncVectorEnv):
    def action_masks(self):
        return np.stack(self.call("mask"))


def sync(key, kind=SyncVectorEnv, **options):
    return kind([lambda: Alternates(key)] * 2, **options)


def ours(key):
    return ProcessVectorEnv(Alternates, 2, workers=0, env_kwargs={"key": key})


def rollout_in(envs):
    policy = ActorCritic(envs.observation_space, envs.action_space, seed=0)
    return collect_trajectories(envs, policy, 12, engine="torch")


def is_obeyed(rollout):
    valid = rollout.valid.ravel()
    parity = rollout.states[:, 0].long() % 2
    return rollout.masks is not None and bool((rollout.actions.ravel() == parity)[valid].all())


PLACES = {
    "singular": lambda: ours("action_mask"),
    "method": lambda: ours(None),
    "vector, singular": lambda: sync("action_mask"),
    "vector's method": lambda: sync("other", WithMethod),
    "wrapped, copies' method": lambda: DictInfoToList(sync(None)),
    "plural": lambda: ours("action_masks"),
    "plural, in a worker": lambda: ProcessVectorEnv([lambda: Alternates("action_masks")] * 2),
    "vector, plural": lambda: sync("action_masks"),
    "list": lambda: DictInfoToList(sync("action_mask")),
    "list, same step": lambda: DictInfoToList(
        sync("action_masks", autoreset_mode=AutoresetMode.SAME_STEP)
    ),
    "list, ours": lambda: DictInfoToList(ours("action_mask")),
    "wrapped vector's method": lambda: RecordEpisodeStatistics(sync("other", WithMethod)),
    "wrapped ours, method": lambda: VectorWrapper(VectorWrapper(ours(None))),
}


@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=[pytest.mark.slow] * ("worker" in k)) for k in PLACES]
)
def test_masks_are_obeyed(name):
    with parallelEnv(PLACES[name](), seed=0) as envs:
        assert is_obeyed(rollout_in(envs))


@pytest.mark.parametrize("key", ["action_mask", "action_masks"])
def test_a_mask_may_first_come_in_mid_episode(key):
    envs = parallelEnv(Alternates, 1, workers=0, env_kwargs={"key": key, "since": 1})
    assert envs.action_masks() is None
    envs.step([0])
    assert envs.action_masks().tolist() == [[False, True]]
