"""Tiny environments whose right answers are known."""

import ctypes
import os
import random
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

HERE = Path(__file__).resolve()


def named(name):
    return f"{HERE}:{name}"


class Counter(gym.Env):
    """Observes [step, action] and earns the step's number. Its array is changed in place."""

    observation_space = spaces.Box(-100, 100, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, ending="terminated"):
        self.length, self.ending = length, ending
        self.array = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.array[:] = 0
        return self.array, {}

    def step(self, action):
        self.t += 1
        self.array[:] = self.t, action
        end = self.t == self.length
        flags = (end and self.ending in (kind, "both") for kind in ("terminated", "truncated"))
        return self.array, float(self.t), *flags, {"t": self.t}

    def pid(self):
        return os.getpid()

    def modules(self):
        import sys

        return set(sys.modules)


class Match(gym.Env):
    """Shows one of two signs, and pays 1 for naming it. An episode has five steps."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        reward = float(action == self.sign)
        self.t += 1
        return self.show(), reward, self.t == 5, False, {"is_success": bool(reward)}

    def draw(self):
        return int(self.np_random.integers(2))

    def show(self):
        self.sign = self.draw()
        return np.array([2 * self.sign - 1], np.float32)


class Service(Match):
    def __init__(self, **options):
        super().__init__()
        self.options = options


class Scaled(Match):
    def __init__(self, scale):
        self.scale = scale

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * self.scale, *rest


class Recall(Match):
    """The sign shows only at the first step."""

    def show(self):
        if self.t == 0:
            return super().show()
        return np.zeros(1, np.float32)


class MaskedRecall(Recall):
    """A third action is forbidden, except at the first step."""

    action_space = spaces.Discrete(3)

    def action_masks(self):
        return [True, True, self.t == 0]

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class Picture(Match):
    """The sign is which half of an image is lit."""

    def __init__(self, shape=(10, 12, 3), dtype="uint8"):
        self.top = 255 if dtype == "uint8" else 1
        self.observation_space = spaces.Box(0, self.top, shape, np.dtype(dtype))

    def show(self):
        super().show()
        image = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        axis = int(np.argmax(image.shape))
        np.array_split(image, 2, axis)[self.sign][:] = self.top
        return image


class UsesGlobals(Match):
    def draw(self):
        return (int(np.random.randint(2)) + random.randrange(2) + (random.gauss() > 0)) % 2


class OwnGenerator(Match):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.RandomState(seed)
        return super().reset()

    def draw(self):
        return int(self.rng.randint(2))


class Unrepeatable(Counter):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = int.from_bytes(os.urandom(2)) / 1000
        return self.array + self.offset, {}

    def step(self, action):
        obs, *rest = super().step(action)
        return obs + self.offset, *rest


class OldStyle:
    """No base class, `seed()`, a bare observation from `reset()` and four values from `step()`."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def seed(self, seed):
        self.rng = random.Random(seed)

    def reset(self):
        self.t = 0
        return [self.rng.random()]

    def step(self, action):
        self.t += 1
        return [self.rng.random()], 1, self.t == 2, {"TimeLimit.truncated": action == 1}


class Spaced(gym.Env):
    """Any pair of spaces. Observations are random, and an action outside the space raises."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return self.observation_space.sample(), self.np_random.random(), False, self.t == 3, {}


class Untidy(Match):
    """Prints, returns loose types, and puts a lock in its info."""

    def step(self, action):
        print("stepping")
        os.write(1, b"stepped\n")
        obs, reward, terminated, _, _ = super().step(action)
        info = {"lock": threading.Lock(), "fine": 1}
        return float(obs[0]), np.array([reward]), int(terminated), np.array([0]), info


class Breaks(Match):
    """Goes wrong at its `at`-th step: always, or only in the first copy to claim `once`."""

    def __init__(self, how="raise", at=20, once=None):
        self.how, self.at, self.once, self.count = how, at, once, 0

    def action_masks(self):
        return np.full(2, not (self.how == "mask" and self.count >= self.at))

    def step(self, action):
        self.count += 1
        obs, reward, *rest = super().step(action)
        if self.count != self.at or not self.claim():
            return obs, reward, *rest
        match self.how:
            case "raise":
                raise OSError("the cable came loose")
            case "exit":
                raise SystemExit(3)
            case "segfault":
                ctypes.string_at(0)
            case "hang":
                time.sleep(60)
            case "hang in C":
                ctypes.PyDLL(None).sleep(60)  # with the GIL held
            case "none":
                return None
        obs = {"nan": obs * np.nan, "shape": np.zeros(2), "huge": [1e300]}.get(self.how, obs)
        return obs, {"inf": np.inf, "rewards": [1, 2], "text": "1"}.get(self.how, reward), *rest

    def claim(self):
        try:
            return not (self.once and Path(self.once).touch(exist_ok=False))
        except FileExistsError:
            return False


class Slow(Match):
    def __init__(self, seconds=0.01):
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Doubled(gym.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return reward * self.factor


class Slide(gym.Env):
    """A push moves a point. It is paid for being near 0, and falls off beyond 1."""

    observation_space = spaces.Box(-2, 2, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    @staticmethod
    def dynamics(obs, actions):
        after = obs + 0.2 * actions
        return after, 1 - after[:, 0] ** 2, np.abs(after[:, 0]) > 1

    @staticmethod
    def get_reward(obs, actions):
        return Slide.dynamics(obs, actions)[1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.place = 0, self.np_random.uniform(-0.9, 0.9, 1).astype(np.float32)
        return self.place, {}

    def step(self, action):
        (self.place,), (reward,), (end,) = self.dynamics(self.place[None], action[None])
        self.t += 1
        return self.place, float(reward), bool(end), self.t == 10, {}


def push(obs, actions):
    return actions[:, 0]


class Waiting(gym.Wrapper):
    """It waits in its first steps, which are all that is watched."""

    def __init__(self, ignores_seeds=False, is_busy=False, has_one_seat=False):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=3))
        self.ignores_seeds, self.is_busy, self.steps, self.pay = ignores_seeds, is_busy, 0, 1.0
        self.seat = Path(f"seat-{os.getpid()}")
        if has_one_seat:
            self.seat.touch()
            if len(list(Path().glob("seat-*"))) > 1:
                self.close()
                raise OSError("the licence has one seat")

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=os.getpid() + self.steps if self.ignores_seeds else seed)

    def step(self, action):
        self.steps += 1
        until = time.perf_counter() + 0.025 * (self.steps < 8)
        while time.perf_counter() < until:
            if not self.is_busy:
                time.sleep(0.005)
        obs, _, *rest = super().step(action)
        return obs, self.pay, *rest

    def close(self):
        self.seat.unlink(missing_ok=True)


class Fragile(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.is_doomed = False

    def step(self, action):
        return os._exit(1) if self.is_doomed else super().step(action)
