"""The PPO update: advantages, then epochs of minibatches on the clipped loss."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo.algorithm import losses
from ppo.algorithm.advantages import compute_gae
from ppo.algorithm.minibatch import Rows, in_lockstep, make_batch, random_sample, rank_rng
from ppo.algorithm.rollout import Rollout
from ppo.algorithm.statistics import RolloutMoments
from ppo.config.constants import ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON
from ppo.config.parsing import real
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.engines.base import Batch, Objective
from ppo.engines.select import EngineChoice
from ppo.engines.torch_actor import call_act
from ppo.errors import RunError
from ppo.interfaces import Engine, Numbers, Policy, State
from ppo.utils.process_group import ProcessGroup
from ppo.utils.seeds import derive_seed

# Rows on which the new weights are tried before they are kept.
PROBE_ROWS = 8
METRICS = "policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "grad_norm"


class PPO:
    """Clipped PPO with Adam, for an `ActorCritic` or any module with a compatible `act`.

    The keywords mean what the flags of `ppo train` do, and are attributes that may be changed
    between updates. `engine` tells which engine was chosen.
    """

    def __init__(
        self,
        policy: Policy,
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
        self.policy: Any = policy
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
        self.ranks = ProcessGroup()
        self.engine_choice = EngineChoice(engine)
        self.engine_choice.current(policy, self._make_optimizer)
        self._rng = np.random.default_rng(derive_seed(parse_argument("seed", seed), "minibatches"))
        self._value_weight = self.value_coef

    @property
    def engine(self) -> str:
        return self.engine_choice.name

    @engine.setter
    def engine(self, wanted: str) -> None:
        self.engine_choice.wanted = wanted
        self.engine_choice.current(self.policy, self._make_optimizer)

    def update(self, rollout: Rollout, progress: float = 0.0) -> Numbers:
        """Learn from a rollout. `progress`, from 0 to 1, drives the learning-rate schedule.

        Returns the losses, entropy, KL, clip fraction and gradient norm as means over the steps
        taken, with the explained variance and the learning rate. If it diverges, it raises
        `RunError`; after that or an interrupt, the policy and the optimizer are as they were.
        """
        progress = parse_value("progress", progress, real(0, 1))
        lr = self.lr * (1 - progress) if self.lr_schedule == "linear" else self.lr
        engine = self.engine_choice.current(self.policy, self._make_optimizer)
        advantages, returns = compute_gae(rollout, self.gamma, self.gae_lambda)
        moments = RolloutMoments(self.policy, rollout, advantages, returns, self.ranks)
        if not moments.rows:
            return dict.fromkeys([*METRICS, "explained_variance"], math.nan) | {"lr": lr}
        offset, spread = moments.value_correction(self.engine) if lr and self.value_coef else (0, 1)
        self._value_weight = self.value_coef / spread
        batch, rows = make_batch(rollout, moments.standardized(advantages), returns - offset)
        order_before = self._rng.bit_generator.state
        try:
            metrics = self._run_epochs(engine, batch, rows, float(lr))
        except BaseException:
            self._rng.bit_generator.state = order_before
            raise
        # Statistics move only now, so that the epochs saw the policy that collected the data.
        moments.update_policy(offset)
        return metrics | {"explained_variance": moments.explained_variance, "lr": lr}

    def state_dict(self) -> State:
        """The optimizer and the order of minibatches. The policy has its own `state_dict`."""
        adam = self.engine_choice.engine.state_dict()
        return {"adam": adam, "order": self._rng.bit_generator.state}

    def load_state_dict(self, state: State) -> None:
        self.engine_choice.current(self.policy, self._make_optimizer).load_state_dict(state["adam"])
        self._rng.bit_generator.state = state["order"]

    def _make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        can_fuse = all(
            p.is_cpu and p.dtype == torch.float32 and p.is_contiguous() for p in parameters
        )
        way = {"fused" if can_fuse else "foreach": True}
        return torch.optim.Adam(parameters, self.lr, (ADAM_BETA1, ADAM_BETA2), ADAM_EPSILON, **way)

    def _loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """A minibatch's loss on the torch engine, and the metrics that go with it."""
        inputs = {"mask": batch.masks, "memory": batch.memory, "starts": batch.starts}
        out = call_act(self.policy, len(batch.returns), batch.states, batch.actions, **inputs)
        log_ratio = out["log_pi_a"] - batch.log_probs_old
        policy_loss = -losses.clipped_objective(log_ratio, batch.advantages, self.clip)
        value_loss = getattr(self.policy, "value_loss", losses.value_error)(out["v"], batch.returns)
        entropy = out["ent"].mean()
        loss = policy_loss + self._value_weight * value_loss - self.entropy_coef * entropy
        with torch.no_grad():
            kl, clipped = (
                losses.approximate_kl(log_ratio),
                losses.clip_fraction(log_ratio, self.clip),
            )
        metrics = policy_loss, value_loss, entropy, kl, clipped
        return loss, {name: value.detach() for name, value in zip(METRICS, metrics, strict=False)}

    def _run_epochs(self, engine: Engine[Batch], batch: Batch, rows: Rows, lr: float) -> Numbers:
        weights = self.clip, self._value_weight, self.entropy_coef, self.max_grad_norm
        rng, steps, kl = rank_rng(self.ranks, self._rng), 0, 0.0
        with engine.updating(batch, Objective(self._loss, *weights)):
            for _ in range(self.epochs):
                steps_before, kl_before = steps, kl
                minibatches = random_sample(rows, self.minibatch_size, rng)
                for indices, pool in in_lockstep(self.ranks, minibatches):
                    engine.step(indices, lr, pool)
                    steps += 1
                if self.target_kl:
                    kl = self._pooled(engine.totals())["kl"]
                    if kl > kl_before + self.target_kl * (steps - steps_before):
                        break
            totals = self._pooled(engine.totals())
            healthy = all(map(math.isfinite, totals.values())) and engine.is_healthy(
                indices[:PROBE_ROWS]
            )
            if not all(self.ranks.gather(healthy)):
                raise RunError(
                    "the update diverged to NaN or infinity, and the weights from before it "
                    f"are kept.\nLower --lr, which is {self.lr:g}."
                )
        return {name: total / steps for name, total in totals.items()}

    def _pooled(self, totals: Numbers) -> Numbers:
        each = self.ranks.gather(totals)
        return {name: sum(one[name] for one in each) / len(each) for name in totals}
