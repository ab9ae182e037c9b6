"""Faults to plant in an environment or a policy, for benchmarks/diagnosis.py and the tests."""

from collections import deque
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import ppo

Step = tuple[Any, Any, bool, bool, dict[str, Any]]


class Tampered(gym.Wrapper):
    """Passes actions, observations and rewards through functions of (this wrapper, the value)."""

    def __init__(self, env: gym.Env, **functions: Callable[[Any, Any], Any]) -> None:
        super().__init__(env)
        self.functions = functions

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        self.seen, self.owed, self.is_over = deque([obs], 3), 0.0, False
        self.first = obs
        return self._passed("obs", obs), info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(self._passed("action", action))
        self.seen.append(obs)
        self.is_over = terminated or truncated
        flags = self._passed("terminated", terminated), self._passed("truncated", truncated)
        return self._passed("obs", obs), self._passed("reward", reward), *flags, info

    def _passed(self, name: str, value: Any) -> Any:
        return self.functions[name](self, value) if name in self.functions else value


def tampered(**functions: Callable[[Any, Any], Any]) -> dict[str, Any]:
    return {"wrapper": [lambda env: Tampered(env, **functions)]}


def stale(steps: int) -> dict[str, Any]:
    return tampered(obs=lambda env, _: env.seen[max(0, len(env.seen) - 1 - steps)])


def spikes(size: float, chance: float, index: int) -> dict[str, Any]:
    def spiked(env: Tampered, obs: np.ndarray) -> np.ndarray:
        is_hit = (np.arange(len(obs)) == index) & (env.np_random.random() < chance)
        return np.where(is_hit, size, obs).astype(obs.dtype)

    return tampered(obs=spiked)


def without_last_number(env: gym.Env) -> gym.Env:
    space: Any = env.observation_space
    kept = gym.spaces.Box(space.low[:-1], space.high[:-1])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[:-1], kept)


def paid_at_the_end(env: Tampered, reward: float) -> float:
    env.owed += reward
    return env.owed * env.is_over


class Net(nn.Module):
    """A healthy policy, which the others each break in one way."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__()
        self.normalizer = ppo.nn.ObservationNormalizer(observation_space)
        self.encoder = ppo.nn.Encoder(observation_space)
        self.trunk = nn.Sequential(nn.Linear(self.encoder.size, 32), nn.Tanh())
        self.actor, self.critic = ppo.nn.ActionHead(32, action_space), ppo.nn.ValueHead(32)

    def features(self, states: Tensor) -> Tensor:
        return self.trunk(self.encoder(self.normalizer(states)))

    def act(self, states: Tensor, actions: Any = None, mask: Any = None) -> dict[str, Tensor]:
        x = self.features(states)
        return self.actor(x, actions, mask=mask) | {"v": self.critic(x)}

    def update_normalizers(self, states: Tensor, returns: np.ndarray) -> None:
        self.normalizer.update(states)
        self.critic.update(returns)


class Resamples(Net):
    def act(self, states: Tensor, actions: Any = None, mask: Any = None) -> dict[str, Tensor]:
        return super().act(states, None, mask)


class Clips(Net):
    def act(self, states: Tensor, actions: Any = None, mask: Any = None) -> dict[str, Tensor]:
        out = super().act(states, actions, mask)
        return out | {"a": out["a"].clamp(-0.5, 0.5)}


class Detached(Net):
    def features(self, states: Tensor) -> Tensor:
        return super().features(states).detach()


class Rounds(Net):
    def features(self, states: Tensor) -> Tensor:
        return super().features(states).round()


class Forgets(Net):
    def update_normalizers(self, states: Tensor, returns: np.ndarray) -> None:
        self.critic.update(returns)


class Frozen(Net):
    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__(observation_space, action_space)
        self.trunk.requires_grad_(False)


class Unused(Net):
    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        super().__init__(observation_space, action_space)
        self.second = nn.Linear(32, 32)


class NeverUpdates(ppo.ActorCritic):
    def update_normalizers(self, states: Any, returns: Any) -> None:
        pass


class Plain(nn.Module):
    """In plain torch, for a vector of observations and a Gaussian action."""

    def __init__(self, observation_space: Any, action_space: Any, fault: str = "") -> None:
        super().__init__()
        size, actions = observation_space.shape[0], action_space.shape[0]
        self.fault, self.log_std = fault, nn.Parameter(torch.full((actions,), -0.5))
        self.actor = nn.Sequential(nn.Linear(size, 32), nn.Tanh(), nn.Linear(32, actions))
        self.critic = nn.Sequential(nn.Linear(size, 32), nn.Tanh(), nn.Linear(32, 1))
        if fault == "statistics":
            self.register_buffer("obs_mean", torch.zeros(size))
            self.register_buffer("obs_var", torch.ones(size))

    def act(self, states: Tensor, actions: Any = None) -> dict[str, Tensor]:
        if self.fault == "statistics":
            states = (states - self.get_buffer("obs_mean")) / self.get_buffer("obs_var").sqrt()
        std = self.log_std.exp()
        normal = torch.distributions.Normal(
            self.actor(states), std.detach() if self.fault == "std" else std
        )
        if actions is None or self.fault == "samples":
            actions = normal.sample()
        numbers = {"log_pi_a": normal.log_prob(actions).sum(1), "ent": normal.entropy().sum(1)}
        return numbers | {"a": actions, "v": self.critic(states)}


class Bandit(gym.Env):
    """Healthy: `pulls` of an arm an episode. The best arm is the `context`'s largest number."""

    def __init__(self, pulls: int = 1, context: int = 0, arms: int = 3) -> None:
        self.pulls, self.context = pulls, context
        self.observation_space = gym.spaces.Box(0, 1, (max(context, 2),))
        self.action_space = gym.spaces.Discrete(arms)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.left = self.pulls
        self.obs = np.zeros(self.observation_space.shape or (), np.float32)
        self.obs[: self.context] = self.np_random.random(self.context)
        return self.obs, {}

    def step(self, action: int) -> Step:
        self.left -= 1
        reward = (action == self.obs.argmax()) + self.np_random.normal(0, 0.5)
        return self.obs, reward, not self.left, False, {}


class Delayed(gym.Env):
    """Healthy: the first action earns its reward `delay` steps later. Only a clock is seen."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, delay: int = 30, shows_choice: bool = False) -> None:
        self.delay, self.shows_choice = delay, shows_choice

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.time, self.choice = 0, 0
        return np.zeros(2, np.float32), {}

    def step(self, action: int) -> Step:
        self.choice, self.time = self.choice if self.time else int(action), self.time + 1
        obs = np.array([self.time / self.delay, self.choice * self.shows_choice], np.float32)
        is_over = self.time == self.delay
        return obs, float(is_over * self.choice), is_over, False, {}
