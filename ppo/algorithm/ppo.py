"""The PPO update: epochs, schedule and diagnostics."""

import functools
from typing import Any

import numpy as np
import torch

from ppo.algorithm.advantages import compute_gae
from ppo.algorithm.minibatch import in_lockstep, random_sample, rank_rng
from ppo.algorithm.rollout import Rollout
from ppo.config.parsing import real
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.engines.base import METRICS, Batch, Objective
from ppo.engines.select import choose_engine, make_engine
from ppo.errors import InputError, RunError
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.normalizers import Moments
from ppo.utils.process_group import ProcessGroup
from ppo.utils.seeds import derive_seed

# Rows on which the new weights are tried before they are kept.
PROBE_ROWS = 8


class PPO:
    """Clipped PPO with Adam, for an `ActorCritic` or any module with a compatible `act`.

    The keywords mean what the flags of `ppo train` do, and are attributes that may be changed
    between updates. `engine` tells which engine was chosen.
    """

    def __init__(
        self,
        policy: Any,
        *,
        lr: float = DEFAULTS.lr,
        lr_schedule: str = DEFAULTS.lr_schedule,
        epochs: int = DEFAULTS.epochs,
        minibatch_size: int = DEFAULTS.minibatch_size,
        gamma: float = DEFAULTS.gamma,
        gae_lambda: float = DEFAULTS.gae_lambda,
        clip: float = DEFAULTS.clip,
        entropy_coef: float = DEFAULTS.entropy_coef,
        value_coef: float = DEFAULTS.value_coef,
        max_grad_norm: float = DEFAULTS.max_grad_norm,
        target_kl: float | None = DEFAULTS.target_kl,
        engine: str = "auto",
        seed: int | None = None,
    ) -> None:
        self.policy = policy
        self.lr = parse_argument("lr", lr)
        self.lr_schedule = parse_argument("lr_schedule", lr_schedule)
        self.epochs = parse_argument("epochs", epochs)
        self.minibatch_size = parse_argument("minibatch_size", minibatch_size)
        self.gamma = parse_argument("gamma", gamma)
        self.gae_lambda = parse_argument("gae_lambda", gae_lambda)
        self.clip = parse_argument("clip", clip)
        self.entropy_coef = parse_argument("entropy_coef", entropy_coef)
        self.value_coef = parse_argument("value_coef", value_coef)
        self.max_grad_norm = parse_argument("max_grad_norm", max_grad_norm)
        self.target_kl = parse_argument("target_kl", target_kl)
        self.engine = choose_engine(policy, engine)
        self._engine = make_engine(policy, self.engine)
        self._rng = np.random.default_rng(derive_seed(parse_argument("seed", seed), "minibatches"))
        self.ranks = ProcessGroup()

    def update(self, rollout: Rollout, progress: float = 0.0) -> dict[str, float]:
        """Learn from a rollout. `progress`, from 0 to 1, drives the learning-rate schedule.

        Returns the losses, entropy, KL, clip fraction and gradient norm as means over the steps
        taken, with the explained variance and the learning rate. If it diverges, it raises
        `RunError`; after that or an interrupt, the policy and the optimizer are as they were.
        """
        progress = parse_value("progress", progress, real(0, 1))
        lr = self.lr * (1 - progress) if self.lr_schedule == "linear" else self.lr
        advantages, returns = compute_gae(rollout, self.gamma, self.gae_lambda)
        advantages, returns = advantages.ravel(), returns.ravel()
        valid = np.flatnonzero(rollout.valid)
        targets, for_normalizers = self._measure(rollout, advantages, returns, valid)
        if not targets.rows:
            return dict.fromkeys([*METRICS, "explained_variance"], float("nan")) | {"lr": lr}
        sequences = None if rollout.memory is None else rollout.sequences()
        # Over the whole rollout and not each minibatch, where a single row would have no spread.
        advantages = (advantages - targets.mean[0]) / (np.sqrt(targets.var[0]) + 1e-8)
        offset, value_weight = self._value_plan(targets, lr)
        batch = _batch(rollout, advantages.astype(np.float32), returns - offset, sequences)
        order_before = self._rng.bit_generator.state
        try:
            metrics = self._run_epochs(batch, sequences or valid, float(lr), value_weight)
        except BaseException:
            self._rng.bit_generator.state = order_before
            raise
        # Statistics move only now, so that the epochs saw the policy that collected the data.
        if isinstance(self.policy, ActorCritic):
            self.policy._add_to_values(offset)
            self.policy.trained_steps += targets.rows
            self.policy.provenance.needs_mask = rollout.masks is not None
        if for_normalizers:
            self.policy._absorb(for_normalizers)
        elif hasattr(self.policy, "update_normalizers"):
            self.policy.update_normalizers(_valid_states(rollout, valid), returns[valid])
        errors, spread = targets.var.tolist()
        explained = 1 - errors / spread if spread else float("nan")
        return metrics | {"explained_variance": explained, "lr": lr}

    def _measure(
        self, rollout: Rollout, advantages: np.ndarray, returns: np.ndarray, valid: np.ndarray
    ) -> tuple[Moments, list[Moments]]:
        """The moments of (advantages, returns), and in a ranks those for the normalizers too.

        Ranks pool them before the epochs, so that losing a rank never leaves an update half done.
        """
        if not np.isfinite(returns[valid]).all():
            raise InputError(
                "the rollout's rewards or values hold NaN or infinity; nothing was learned."
            )
        moments = [Moments.of(np.stack([advantages[valid], returns[valid]]).T)]
        if self.ranks.size > 1:
            moments += self.policy._measure(_valid_states(rollout, valid), returns[valid])
        each = zip(*self.ranks.gather(moments), strict=True)
        targets, *others = [functools.reduce(Moments.merge, parts) for parts in each]
        return targets, others

    def _value_plan(self, targets: Moments, lr: float) -> tuple[float, float]:
        """What to add to all values in one exact step, and the weight of the loss on the rest.

        Early on, every return is far from its prediction, in one direction. Gradient steps close
        that gap by saturating the trunk, which ruins the policy that shares it.
        """
        if not (isinstance(self.policy, ActorCritic) and lr and self.value_coef):
            return 0.0, self.value_coef
        # Until the policy knows the returns' spread, this rollout's stands in for it.
        variance = 1.0 if self.policy._knows_value_scale() else float(targets.var[1])
        return float(targets.mean[0]), self.value_coef / max(variance, 1.0)

    def _run_epochs(
        self, batch: Batch, rows: Any, lr: float, value_weight: float
    ) -> dict[str, float]:
        engine, steps, kl = self._engine, 0, METRICS.index("kl")
        objective = Objective(self.clip, value_weight, self.entropy_coef, self.max_grad_norm)
        rng = rank_rng(self.ranks, self._rng)
        with engine.updating(batch, objective):
            for _ in range(self.epochs):
                steps_before, kl_before = steps, self._totals()[kl] if self.target_kl else 0
                minibatches = random_sample(rows, self.minibatch_size, rng)
                for indices, pool in in_lockstep(self.ranks, minibatches):
                    engine.step(indices, lr, pool)
                    steps += 1
                limit = self.target_kl and kl_before + self.target_kl * (steps - steps_before)
                if limit and self._totals()[kl] > limit:
                    break
            totals = self._totals()
            healthy = np.isfinite(totals).all() and engine.is_healthy(indices[:PROBE_ROWS])
            if not all(self.ranks.gather(healthy)):
                raise RunError(
                    "the update diverged to NaN or infinity, and the weights from before it "
                    f"are kept.\nLower --lr, which is {self.lr:g}."
                )
        return dict(zip(METRICS, (totals / steps).tolist(), strict=True))

    def _totals(self) -> Any:
        return sum(self.ranks.gather(self._engine.totals())) / self.ranks.size

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self._engine.state(), "order": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._engine.restore(state["adam"])
        self._rng.bit_generator.state = state["order"]


def _batch(rollout: Rollout, advantages: np.ndarray, returns: np.ndarray, sequences: Any) -> Batch:
    starts = None
    if sequences:
        starts = torch.zeros(len(returns), dtype=torch.bool)
        starts[[int(sequence[0]) for sequence in sequences]] = True
    return Batch(
        rollout.states, rollout.actions, rollout.log_probs_old, advantages, returns,
        rollout.masks, rollout.memory, starts,
    )  # fmt: skip


def _valid_states(rollout: Rollout, valid: np.ndarray) -> Any:
    return rollout.states if len(valid) == rollout.valid.size else rollout.states[valid]
