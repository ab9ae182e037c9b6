"""Environments of each kind whose steps and resets take known times."""

import time

import games
import toys

STEP, RESET, LENGTH = 0.01, 0.05, 4


class Sleeper(toys.Counter):
    def __init__(self):
        super().__init__(LENGTH)

    def reset(self, **options):
        time.sleep(RESET)
        return super().reset(**options)

    def step(self, action):
        time.sleep(STEP)
        return super().step(action)


class SleepingGame(games.Rounds):
    """A round is two moves."""

    possible_agents, length = ["a", "b"], LENGTH // 2

    def reset(self, seed=None, options=None):
        time.sleep(RESET)
        return super().reset(seed, options)

    def play(self, actions):
        time.sleep(2 * STEP)
        return dict.fromkeys(actions, 1.0)


class SleepingSimulator:
    single_observation_space = Sleeper.observation_space
    single_action_space = Sleeper.action_space

    def __init__(self, num_envs):
        import torch

        self.num_envs, self.obs, self.t = num_envs, torch.zeros(num_envs, 2), 0

    def reset(self, *, seed=None):
        return self.obs, {}

    def step(self, actions):
        self.t += 1
        ended = self.obs[:, 0] < (self.t % LENGTH == 0)
        time.sleep(STEP + RESET * bool(ended[0]))
        return self.obs, actions.float(), ended, ended & False, {}
