"""Behavior cloning: fit a policy's actions to demonstrations."""

import itertools
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ppo.algorithm.minibatch import random_sample
from ppo.algorithm.ppo import PPO
from ppo.episodes.storage import convert_trajs, load_episodes
from ppo.episodes.trajectory import Episodes, lay_out
from ppo.errors import InputError
from ppo.interfaces import Observation
from ppo.nn.acting import call_act, eval_mode
from ppo.nn.batches import actions_tensor, device_of, states_tensor
from ppo.nn.imitation import cloning_targets, fix_noise, settle_statistics
from ppo.report.progress import say
from ppo.runs.callbacks import StockCallback
from ppo.runs.learner_setup import share_weights
from ppo.runs.run import Run
from ppo.runs.signals import SignalGuard
from ppo.utils.nested import map_leaves
from ppo.utils.seeds import derive_seed

MINIBATCH, LR = 256, 3e-3
LEAST_STEPS, EPOCHS, MOST_STEPS = 1000, 20, 20_000
# Fitted to an expert that never hesitates, the noise would shrink until PPO couldn't explore.
CLONED_STD = 0.25
WARM_UP_UPDATES = 20


class Cloning(StockCallback):
    """Clones before a new run's first step, and warms the rate up while values mean nothing."""

    def __init__(self, is_new: bool, quiet: bool, guard: SignalGuard) -> None:
        self._is_new, self._quiet, self._guard = is_new, quiet, guard

    def on_start(self, run: Run) -> None:
        if self._is_new:
            with self._guard.interruptible():
                self._clone(run)
        self.on_update(run)

    def on_update(self, run: Run) -> None:
        updates = min(run.steps // run.steps_per_update, WARM_UP_UPDATES)
        cast(PPO, run.learner).warm_up = ((updates + 1) / (WARM_UP_UPDATES + 1)) ** 2

    def _clone(self, run: Run) -> None:
        """On one rank for all."""
        with run.ranks.waiting_for_all():
            if not run.ranks.rank:
                report = pretrain(run)
                if not self._quiet:
                    say(report)
        share_weights(run)


def read_demonstrations(path: str) -> Episodes:
    return convert_trajs(path, None) if Path(path).suffix == ".npz" else load_episodes(path)


def pretrain(run: Run) -> str:
    """Clone the episodes in a file of ours or an .npz. Returns a line that reports on it."""
    policy, path, info = run.policy, str(run.config.pretrain), run.envs.stepper.env_info
    episodes = read_demonstrations(path)
    try:
        laid_out = lay_out(episodes, info.observations, info.actions)
    except InputError as error:
        raise InputError(f"{path} doesn't fit this environment: {error}") from None
    if not laid_out:
        raise InputError(f"{path} holds no episodes.")
    each_leaf = zip(*(leaves for leaves, _ in laid_out), strict=True)
    leaves = [np.concatenate([array[:-1] for array in arrays]) for arrays in each_leaf]
    states = states_tensor(info.observations, leaves)
    flat = info.actions.bound(np.concatenate([flat for _, flat in laid_out]))
    if not policy.trained_steps:  # --init-from has brought statistics that its weights rely on
        settle_statistics(policy, states, len(flat))
    with eval_mode(policy):
        loss = _fit(run, states, torch.from_numpy(flat).float(), list(map(len, episodes)))
    return f"Cloned {len(episodes):,} episodes ({len(flat):,} steps): mean log-prob {-loss:.3g}."


def _fit(run: Run, states: Observation, flat: Tensor, lengths: list[int]) -> float:
    policy, total, seed = run.policy, sum(lengths), run.config.seed
    memory_size, device = getattr(policy, "memory_size", 0), device_of(policy)
    starts = torch.cat([torch.arange(length) == 0 for length in lengths])
    rows = np.split(np.arange(total), np.cumsum(lengths)[:-1]) if memory_size else total
    rng = np.random.default_rng(derive_seed(seed, "cloning"))
    batches = (batch for _ in itertools.count() for batch in random_sample(rows, MINIBATCH, rng))
    steps = min(max(LEAST_STEPS, EPOCHS * total // MINIBATCH), MOST_STEPS)
    weights, info = fix_noise(policy, CLONED_STD), run.envs.stepper.env_info
    actions = actions_tensor(info.actions, cloning_targets(policy, flat))  # which follow the noise
    # Convolutions can't take the rate that small layers can.
    lr = LR / 10 if info.observations.has_image else LR
    optimizer, losses = torch.optim.Adam(weights, foreach=True), []
    for step, batch in zip(range(steps), batches, strict=False):
        given = states[batch], actions[batch], starts[batch] if memory_size else None
        seen, taken, firsts = map_leaves(lambda x: x.to(device), given)
        memory = torch.zeros(len(batch), memory_size, device=device) if memory_size else None
        out = call_act(policy, len(batch), seen, taken, memory=memory, starts=firsts)
        loss = -out["log_pi_a"].mean()
        policy.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimizer.step()
        losses.append(loss.item())
    policy.zero_grad()
    return float(np.mean(losses[-50:]))
