"""A policy, a learner and a callback as users write them, on public names alone."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import ppo


def named(name):
    return f"{Path(__file__).resolve()}:{name}"


class Plain(nn.Module):
    """Has only `act`, and samples with torch's global generator."""

    def __init__(self, observation_space, action_space, widths=(16,)):
        super().__init__()
        assert type(widths) is tuple
        self.is_discrete = hasattr(action_space, "n")
        size = action_space.n if self.is_discrete else action_space.shape[0]
        self.body = nn.Sequential(nn.Linear(observation_space.shape[0], widths[0]), nn.Tanh())
        self.actor, self.critic = nn.Linear(widths[0], size), nn.Linear(widths[0], 1)

    def distribution(self, x):
        if self.is_discrete:
            return torch.distributions.Categorical(logits=self.actor(x))
        return torch.distributions.Independent(torch.distributions.Normal(self.actor(x), 0.5), 1)

    def act(self, states, actions=None):
        x = self.body(states)
        choice = self.distribution(x)
        a = choice.sample() if actions is None else actions
        numbers = {"log_pi_a": choice.log_prob(a), "ent": choice.entropy(), "v": self.critic(x)}
        return {"a": a, "features": x} | numbers


class Normalizing(Plain):
    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.normalizer = ppo.nn.ObservationNormalizer(observation_space)

    def act(self, states, actions=None):
        return super().act(self.normalizer(states), actions)

    def update_normalizers(self, states, returns):
        self.normalizer.update(states)


class Cautious(ppo.PPO):
    """Has a term, an optimizer and a parameter of its own, and never calls the stock state_dict."""

    def __init__(self, policy, weight=0.1, **settings):
        super().__init__(policy, **settings)
        self.weight, self.level = weight, nn.Parameter(torch.randn(()))

    def make_optimizer(self, parameters):
        return torch.optim.RMSprop([*parameters, self.level], lr=self.lr, momentum=0.5)

    def loss(self, batch, out):
        drift = (out["log_pi_a"] - batch.log_probs_old - 0.01 * self.level).square().mean()
        return super().loss(batch, out) | {"drift": self.weight * drift}

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level.data = state["level"]


class Bonus(ppo.Callback):
    """Draws on every global generator, counts, and changes the learner's settings."""

    def __init__(self):
        self.seen = np.zeros(1)

    def on_rollout(self, run, rollout):
        self.seen += rollout.rewards.sum()
        bonus = np.random.random(rollout.rewards.shape) + torch.rand(()).item() + self.seen / 1000
        rollout.rewards += bonus
        run.log("bonus", bonus.mean())

    def on_update(self, run):
        if len(run.metrics) == 1:
            run.learner.clip, run.learner.epochs = 0.01, 3

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Remembering(nn.Module):
    memory_size = 1

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.head, self.value = ppo.nn.ActionHead(1, action_space), nn.Linear(1, 1)
        self.register_buffer("half_precision", torch.ones(1, dtype=torch.bfloat16) / 3)

    def act(self, states, actions=None, *, mask=None, memory=None, starts=None, noise=None):
        seen = states + memory  # the sign shows once, so each row's memory is all that it needs
        out = self.head(seen, actions, mask=mask, noise=noise)
        return out | {"v": self.value(seen), "memory": seen}

    def get_extra_state(self):
        return {"note": ("kept", 1)}

    def set_extra_state(self, state):
        self.note = state["note"]


class Around(nn.Module):
    """Holds a stock network with its default shape."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.inner = ppo.ActorCritic(observation_space, action_space, hidden=[4])

    def act(self, states, actions=None, noise=None):
        return self.inner.act(states, actions, noise=noise)
