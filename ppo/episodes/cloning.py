"""Behavior cloning: fit a policy's actions to demonstrations."""

import itertools
import math
from pathlib import Path
from typing import cast

import numpy as np
import torch

from ppo.algorithm.minibatch import random_sample
from ppo.algorithm.ppo import PPO
from ppo.episodes.arrays import convert_trajs
from ppo.episodes.storage import load_episodes
from ppo.episodes.trajectory import lay_out
from ppo.errors import InputError
from ppo.interfaces import Action, Observation
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.batches import actions_tensor, flat_actions, states_tensor
from ppo.networks.bounded import BoundedHead
from ppo.runs.callbacks import Callback
from ppo.runs.method import Method
from ppo.runs.run import Run
from ppo.utils.seeds import derive_seed

MINIBATCH, LR = 256, 3e-3
LEAST_STEPS, EPOCHS, MOST_STEPS = 1000, 20, 20_000
# Fitted to an expert that never hesitates, the spread would shrink until PPO couldn't explore.
CLONED_STD = 0.25
# So many rows that the run's own hardly move the statistics under the cloned weights.
SETTLED_COUNT = 10**9
WARM_UP_UPDATES = 20


class Pretraining(Method):
    def prepare(self, run: Run) -> str:
        if not isinstance(run.policy, ActorCritic):
            raise InputError("--pretrain needs an ActorCritic, or a subclass of it.")
        return pretrain(run.policy, str(run.config.pretrain), run.config.seed)

    def callbacks(self) -> list[Callback]:
        return [WarmUp()]


class WarmUp(Callback):
    """Raises the learning rate gently on a cloned policy, whose values still mean nothing."""

    def on_update(self, run: Run) -> None:
        updates = min(run.steps // run.steps_per_update, WARM_UP_UPDATES)
        cast(PPO, run.learner).warm_up = ((updates + 1) / (WARM_UP_UPDATES + 1)) ** 2

    on_start = on_update


def pretrain(policy: ActorCritic, path: str, seed: int | None) -> str:
    """Clone the episodes in a file of ours or an .npz. Returns a line that reports on it."""
    episodes = convert_trajs(path, None) if Path(path).suffix == ".npz" else load_episodes(path)
    try:
        laid_out = lay_out(episodes, policy.observation_layout, policy.action_layout)
    except InputError as error:
        raise InputError(f"{path} doesn't fit this environment: {error}") from None
    if not laid_out:
        raise InputError(f"{path} holds no episodes.")
    each_leaf = zip(*(leaves for leaves, _ in laid_out), strict=True)
    leaves = [np.concatenate([array[:-1] for array in arrays]) for arrays in each_leaf]
    states = states_tensor(policy.observation_layout, leaves)
    flat = policy.action_layout.bound(np.concatenate([flat for _, flat in laid_out]))
    actions = actions_tensor(policy.action_layout, torch.from_numpy(flat).float())
    if not policy.trained_steps:  # --init-from has brought statistics that its weights rely on
        policy.inputs.update(policy.inputs.measure(states))
        for normalizer in (policy.inputs.vector, *policy.inputs.images):
            normalizer.get_buffer("count").fill_(SETTLED_COUNT)
    loss = _fit(policy, states, actions, [len(episode) for episode in episodes], seed)
    return f"Cloned {len(episodes):,} episodes ({len(flat):,} steps): mean log-prob {-loss:.3g}."


def _fit(
    policy: ActorCritic, states: Observation, actions: Action, lengths: list[int], seed: int | None
) -> float:
    total = sum(lengths)
    starts = torch.cat([torch.arange(length) == 0 for length in lengths])
    rows = np.split(np.arange(total), np.cumsum(lengths)[:-1]) if policy.memory_size else total
    rng = np.random.default_rng(derive_seed(seed, "cloning"))
    batches = (batch for _ in itertools.count() for batch in random_sample(rows, MINIBATCH, rng))
    steps = min(max(LEAST_STEPS, EPOCHS * total // MINIBATCH), MOST_STEPS)
    policy.head.log_std.data.fill_(math.log(CLONED_STD))
    if isinstance(policy.head, BoundedHead):
        flat = flat_actions(policy.action_layout, actions, total)
        actions = actions_tensor(policy.action_layout, policy.head.cloning_targets(flat))
    weights = [p for p in policy.parameters() if p.requires_grad and p is not policy.head.log_std]
    # Convolutions can't take the rate that small layers can.
    lr = LR / 10 if policy.observation_layout.has_image else LR
    optimizer, losses = torch.optim.Adam(weights, foreach=True), []
    for step, batch in zip(range(steps), batches, strict=False):
        extras = {"starts": starts[batch]} if policy.memory_size else {}
        loss = -policy.act(states[batch], actions[batch], **extras)["log_pi_a"].mean()
        policy.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimizer.step()
        losses.append(loss.item())
    policy.zero_grad()
    return float(np.mean(losses[-50:]))
