"""Small simulators on tensors, with the habits of real ones."""

from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
import torch
from conftest import box
from gymnasium import spaces
from gymnasium.vector import AutoresetMode


class Walk(gym.Env):
    """Copy i walks until it passes 2, or for 3 + i steps. The same as `Walks`, written plainly."""

    observation_space = box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(3)

    def __init__(self, i):
        self.i = i

    def reset(self, *, seed=None, options=None):
        self.place = self.age = 0
        return self.observe()

    def step(self, action):
        self.place += int(action) - 1
        self.age += 1
        obs, info = self.observe()
        return obs, self.place + 0.5, abs(self.place) >= 2, self.age >= 3 + self.i, info

    def observe(self):
        mask = np.array([self.age % 2 == 0, True, True])
        info = {"action_mask": mask, "cost": self.place**2}
        return np.array([self.place, self.age, self.i], np.float32), info


class Walks:
    """It writes into the same tensors and the same info at every step, and spoils its actions."""

    single_observation_space, single_action_space = Walk.observation_space, Walk.action_space

    def __init__(self, num_envs, device="cpu", last="final_obs", next_step=False, masks=True):
        self.num_envs, self.device, self.last, self.masks = num_envs, device, last, masks
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP} if next_step else {}
        self.obs, self.final = torch.zeros(2, num_envs, 3, device=device)
        self.rewards = torch.zeros(num_envs, device=device)
        self.flags = torch.zeros(2, num_envs, dtype=torch.bool, device=device)
        self.obs[:, 2] = torch.arange(num_envs, device=device)
        self.info, self.seeds, self.closed, self.bonus = {}, [], False, 0.5

    def reset(self, *, seed=None):
        self.seeds.append(seed)
        self.obs[:, :2], self.flags[:] = 0, False
        return self.observe()

    def step(self, actions):
        place, age, i = self.obs.unbind(1)
        place += actions - 1
        age += 1
        actions.zero_()
        self.rewards[:] = place + self.bonus
        if self.metadata:
            self.restart()
        self.flags[0], self.flags[1] = place.abs() >= 2, age >= 3 + i
        if not self.metadata:
            self.info["final_info"] = {"cost": place**2}
            if self.last:
                self.info[self.last] = self.final.copy_(self.obs)
            self.restart()
        obs, info = self.observe()
        return obs, self.rewards, *self.flags, info

    def restart(self):
        self.obs[:, :2] *= ~self.flags.any(0)[:, None]

    def observe(self):
        self.info["cost"] = self.obs[:, 0] ** 2
        if self.masks:
            self.info["action_mask"] = torch.ones(self.num_envs, 3, device=self.device)
            self.info["action_mask"][:, 0] = self.obs[:, 1] % 2 == 0
        return self.obs, self.info

    def close(self):
        self.closed = True


@dataclass
class Box:
    shape: tuple
    dtype: str = "float32"
    low: float = -np.inf
    high: float = np.inf


@dataclass
class Dict:
    spaces: dict = field(default_factory=dict)


class Robots(gym.Env):
    """As Isaac Lab and mjlab: groups, spaces of its own, a log of means, no last observation.

    The best action is the number that the policy sees. Episodes last four steps.
    """

    is_vector_env, max_episode_length = True, 4
    single_observation_space = Dict({"policy": Box((1,)), "critic": Box((2,))})
    single_action_space = Box((1,))

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device, self.generator = num_envs, device, torch.Generator()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.age = torch.zeros(self.num_envs, 1, device=self.device)
        return self.observe(), {}

    def step(self, actions):
        rewards = -(actions - self.goal).square()[:, 0]
        self.age = (self.age + 1) % 4
        over = self.age[:, 0] == 0
        log = {"Episode_Reward/near": rewards.mean(), "Curriculum/level": 3}
        return self.observe(), rewards, torch.zeros_like(over), over, {"log": log}

    def observe(self):
        self.goal = 2 * torch.rand(self.num_envs, 1, generator=self.generator).to(self.device) - 1
        return {"policy": self.goal, "critic": torch.cat([self.goal, self.age], dim=1)}


class Samples:
    """Any spaces. It keeps the actions that it was given."""

    def __init__(self, observations, actions, num_envs=3, device="cpu"):
        self.single_observation_space, self.single_action_space = observations, actions
        self.num_envs, self.device, self.actions = num_envs, device, []
        self.batches = gym.vector.utils.batch_space(observations, num_envs)

    def reset(self, *, seed=None):
        return self.observe(), {}

    def step(self, actions):
        self.actions.append(actions)
        flags = torch.full((self.num_envs,), len(self.actions) % 3 == 0, device=self.device)
        return self.observe(), flags.double(), flags & False, flags, {"final_obs": self.observe()}

    def observe(self):
        from ppo.utils.nested import map_leaves

        return map_leaves(lambda x: torch.as_tensor(x, device=self.device), self.batches.sample())
