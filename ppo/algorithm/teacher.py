"""Distillation: a teacher says what it would do in the student's own states (Ross et al., 2011)."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo.algorithm.checks import log_probs
from ppo.algorithm.minibatch import rank_rng
from ppo.algorithm.rollout import Rollout
from ppo.algorithm.sequences import pieces_of
from ppo.engines.base import Batch
from ppo.errors import InputError, RunError, user_code
from ppo.interfaces import Observation, State, UserCode
from ppo.nn.acting import call_act, eval_mode, method_name
from ppo.nn.batches import actions_tensor, completed, device_of, flat_actions, on_device, to_numpy
from ppo.nn.choosing import Chooser, as_batch, predict
from ppo.nn.imitation import cloning_targets
from ppo.nn.predictor import predicts_by_act
from ppo.nn.provenance import provenance_of, spaces_of
from ppo.nn.views import view_to_teach
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.nested import label, map_leaves, rows, walk
from ppo.utils.process_group import ProcessGroup

ACTIONS, LOG_PROBS = "teacher_actions", "teacher_log_probs"  # keys of a rollout's extras
ROUNDING = 1e-5  # of a log-probability
Memories = dict[tuple[int, int], np.ndarray]  # by stream, in the episodes that go on


class Wave(NamedTuple):
    """Rows on which the teacher acts at once, and with memory, the piece that each lies in."""

    rows: Tensor
    pieces: Tensor | None = None


class Teacher:
    """Its loss is KL(teacher, student), estimated on one action that the teacher has sampled.

    That asks only for `act`, so the two may have any networks and distributions.
    """

    def __init__(self, policy: UserCode, student: UserCode) -> None:
        if not (hasattr(policy, "act") or hasattr(policy, "predict")):
            raise InputError(
                f"the teacher must be a policy, with act() or predict(), not {policy!r:.60}."
            )
        if not (spaces := spaces_of(student) or spaces_of(policy)):
            raise InputError("the teacher or the student must come from train() or ActorCritic.")
        self.policy, self._student = policy, student
        self._view = view_to_teach(policy, *spaces, provenance_of(student).critic_only)
        self._actions = ActionLayout(spaces[1])
        self._chooser = Chooser(policy, self._actions)
        self._size = getattr(policy, "memory_size", 0) if self._has_act else 0
        self.memories: list[Memories] = []  # of each rank

    @property
    def _has_act(self) -> bool:
        return predicts_by_act(self.policy) or hasattr(self.policy, "bind_envs")

    @contextlib.contextmanager
    def labeling(
        self, rollout: Rollout, rng: np.random.Generator, ranks: ProcessGroup, size: int
    ) -> Iterator[None]:
        """Around an update. Its actions are in the extras; its memory moves on if all goes well."""
        before = self.memories[ranks.rank] if ranks.rank < len(self.memories) else {}
        after = ranks.gather(self._label(rollout, rank_rng(ranks, rng), before, size))
        yield
        self.memories = after

    @torch.no_grad()
    def _label(
        self, rollout: Rollout, rng: np.random.Generator, before: Memories, size: int
    ) -> Memories:
        total, device = len(rollout.log_probs_old), rollout.log_probs_old.device
        noise = torch.as_tensor(self._actions.draw_noise(rng, (total,)), device=device)
        actions = flat_actions(self._actions, rollout.actions, total).clone()
        scores = torch.zeros_like(rollout.log_probs_old)
        pieces = pieces_of(rollout.source) if self._size and rollout.source else []
        memory = torch.zeros(len(pieces), self._size, device=device)
        for k, piece in enumerate(pieces):
            if piece.continues and len(kept := before.get(piece.stream, ())) == self._size:
                memory[k] = torch.as_tensor(kept)
        for wave in _waves([piece.rows for piece in pieces], total, size):
            states, mask = rows((rollout.states, rollout.masks), wave.rows)
            own = None if wave.pieces is None else memory[wave.pieces]
            out = self._act(self._view(states), mask, own, noise[wave.rows])
            actions[wave.rows] = flat_actions(self._actions, out["a"], len(wave.rows)).to(actions)
            scores[wave.rows] = out["log_pi_a"].to(scores)
            if wave.pieces is not None:
                memory[wave.pieces] = torch.as_tensor(out["memory"]).to(memory)
        if not (actions.sum() + scores.sum()).isfinite():
            raise RunError("the teacher gave NaN or infinity; nothing was learned.")
        rollout.extras |= {ACTIONS: cloning_targets(self._student, actions), LOG_PROBS: scores}
        if not pieces:
            return {}
        goes_on = ~to_numpy(rollout.dones).ravel()[[piece.rows[-1] for piece in pieces]]
        streams = [piece.stream for piece in pieces]
        return before | dict(zip(streams, to_numpy(memory) * goes_on[:, None], strict=True))

    def loss(self, batch: Batch) -> Tensor:
        inputs = {"mask": batch.masks, "memory": batch.memory, "starts": batch.starts}
        actions = actions_tensor(self._actions, batch.extras[ACTIONS].reshape(len(batch.rows), -1))
        out = call_act(self._student, len(batch.rows), batch.states, actions, **inputs)
        return (batch.extras[LOG_PROBS] - out["log_pi_a"]).mean()

    def _act(
        self, states: Observation, mask: Tensor | None, memory: Tensor | None, noise: Tensor
    ) -> State:
        with user_code("the teacher"):
            if not self._has_act:
                return self._predict(states, mask, len(noise))
            device = device_of(self.policy)
            states, mask, memory = map_leaves(
                lambda x: on_device(x, device), (states, mask, memory)
            )
            return self._chooser.act(states, mask, memory, noise.to(device), deterministic=False)

    def _predict(self, states: Observation, masks: Tensor | None, count: int) -> State:
        """One observation at a time. Its probabilities are unknown, and are taken to be 1."""
        given, each = map_leaves(to_numpy, (states, masks)), []
        for row in range(count):
            obs, mask = rows(given, row)
            each.append(self._actions.flatten(as_batch(predict(self.policy, obs, False, mask)), 1))
        flat = torch.from_numpy(np.concatenate(each))
        return {"a": actions_tensor(self._actions, flat), "log_pi_a": torch.zeros(count)}


def check_unread(policy: UserCode, batch: Batch, probe: np.ndarray) -> None:
    """A user's `act` must not choose by the keys of `critic_only`, since it plays without them."""
    provenance = provenance_of(policy)
    if not (provenance.critic_only and provenance.spaces and len(probe)):
        return
    batch, layout = batch[torch.as_tensor(probe)], ObservationLayout(provenance.spaces[0])
    seen = {path: x for path, x in walk(batch.states) if path not in provenance.critic_only}
    blind, every = replace(batch, states=completed(layout, seen, len(probe))), np.arange(len(probe))
    with eval_mode(policy):
        change = (log_probs(policy, batch, every) - log_probs(policy, blind, every)).abs().max()
    if change > ROUNDING and not getattr(policy, "scores_vary", False):
        names = ", ".join(sorted(label("observation", path) for path in provenance.critic_only))
        raise InputError(
            f"the actions of {method_name(policy, 'act')} depend on {names}, which critic_only "
            "names.\nGive it to the value alone."
        )


def _waves(sequences: list[np.ndarray], total: int, size: int) -> Iterator[Wave]:
    if not sequences:
        yield from map(Wave, torch.arange(total).split(size))
    for step in itertools.zip_longest(*sequences, fillvalue=-1):
        pieces = torch.as_tensor(np.flatnonzero(np.array(step) >= 0))
        yield Wave(torch.tensor(step)[pieces], pieces)
