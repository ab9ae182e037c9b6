"""The PPO update: advantages, then epochs of minibatches on the clipped loss."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ppo.algorithm import checks, losses, schedules
from ppo.algorithm.advantages import replayed_gae
from ppo.algorithm.horizon import measured_horizon
from ppo.algorithm.known_loss import edited_loss
from ppo.algorithm.minibatch import Rows, in_lockstep, make_batch, random_sample, rank_rng
from ppo.algorithm.objective import MinibatchLoss
from ppo.algorithm.recomputing import Recomputation
from ppo.algorithm.rollout import PerStep, Rollout
from ppo.algorithm.statistics import RolloutMoments, ValueCorrection
from ppo.algorithm.variables import as_tensors
from ppo.config.constants import ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON, UPDATE_METRICS
from ppo.config.parsing import real
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.engines.autograd import AutogradEngine
from ppo.engines.base import Batch, Objective
from ppo.engines.compiler import Compiler
from ppo.engines.compiling import CompilingEngine
from ppo.engines.select import EngineChoice
from ppo.errors import InputError
from ppo.interfaces import Engine, Numbers, Policy, Schedule, Settings, State
from ppo.networks.acting import method_name
from ppo.networks.batches import ArrayLike
from ppo.networks.distributions import raise_noise
from ppo.utils.overrides import overridden
from ppo.utils.process_group import ProcessGroup
from ppo.utils.seeds import derive_seed, restored_on_error

# Rows on which the new weights are tried before they are kept.
PROBE_ROWS = 8


class PPO:
    """Clipped PPO with Adam, for an `ActorCritic` or any module with a compatible `act`.

    The keywords mean what the flags of `ppo train` do, and are attributes that may be changed
    between updates. `lr`, `clip` and `entropy_coef` may be functions of progress; `scheduled` has
    their present values. `engine` tells which engine was chosen. A subclass may override
    `advantages`, `loss` and `make_optimizer`.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        lr: Schedule = DEFAULTS.lr,
        lr_schedule: str = DEFAULTS.lr_schedule,
        epochs: int = DEFAULTS.epochs,
        minibatch_size: int = DEFAULTS.minibatch_size,
        gamma: float = DEFAULTS.gamma,
        gae_lambda: float = DEFAULTS.gae_lambda,
        clip: Schedule = DEFAULTS.clip,
        entropy_coef: Schedule = DEFAULTS.entropy_coef,
        value_coef: float = DEFAULTS.value_coef,
        max_grad_norm: float = DEFAULTS.max_grad_norm,
        target_kl: float | None = DEFAULTS.target_kl,
        engine: str = "auto",
        seed: int | None = None,
        compile: str | bool = DEFAULTS.compile,
        auto_horizon: bool = DEFAULTS.auto_horizon,
        recompute_advantages: bool = DEFAULTS.recompute_advantages,
        min_std: float | None = DEFAULTS.min_std,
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
        self.auto_horizon = parse_argument("auto_horizon", auto_horizon)
        self.recompute_advantages = parse_argument("recompute_advantages", recompute_advantages)
        self.min_std = parse_argument("min_std", min_std)
        if not (isinstance(policy, nn.Module) and hasattr(policy, "act")):
            raise InputError("PPO needs a torch.nn.Module with parameters and an act() method.")
        self.ranks, self.engine_choice = ProcessGroup(), EngineChoice(engine)
        self.compiler = Compiler(compile)
        self.warm_up = 1.0  # a share of the learning rate, for a cloned policy's first updates
        self._steering = 1.0  # the adaptive schedule's factor on the learning rate
        self._checks = checks.GradientChecks()
        self._value = ValueCorrection()
        self._rng = np.random.default_rng(derive_seed(parse_argument("seed", seed), "minibatches"))
        self.scheduled = self._schedule(0.0)
        self.engine = engine
        # A subclass's optimizer may need what its own __init__ has yet to set.
        if not overridden(self, ["make_optimizer"]):
            self._current_engine()

    def advantages(self, rollout: Rollout) -> tuple[ArrayLike, ArrayLike]:
        """(advantages, returns), each (T, n). `update` standardizes the first."""
        return replayed_gae(rollout, self.gamma, self.gae_lambda, self.compiler)

    def loss(self, batch: Batch, out: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The terms to minimize, weighted already. `out` is the policy's `act` on the batch."""
        log_ratio = out["log_pi_a"] - batch.log_probs_old
        value_loss = self._value.loss(self.policy, batch, out)
        return {
            "policy": -losses.clipped_objective(log_ratio, batch.advantages, self.scheduled.clip),
            "value": self.value_coef / self._value.variance * value_loss,
            "entropy": -self.scheduled.entropy_coef * out["ent"].mean(),
        }

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        """For the policy's trainable parameters. Its rates then follow the schedule of `lr`."""
        can_fuse = all(
            (p.is_cpu or p.is_cuda) and p.dtype == torch.float32 and p.is_contiguous()
            for p in parameters
        )
        way: Settings = {"fused" if can_fuse else "foreach": True}
        betas = ADAM_BETA1, ADAM_BETA2
        return torch.optim.Adam(parameters, cast(float, self.lr), betas, ADAM_EPSILON, **way)

    def update(self, rollout: Rollout, progress: float = 0.0) -> Numbers:
        """Learn from a rollout. `progress`, from 0 to 1, drives the schedules.

        Returns the losses, entropy, KL, clip fraction and gradient norm as means over the steps
        taken, with the explained variance and the learning rate. If it diverges, it raises
        `RunError`; after that or an interrupt, the policy and the optimizer are as they were.
        """
        self.scheduled = self._schedule(parse_value("progress", progress, real(0, 1)))
        engine = self._current_engine()
        if self.auto_horizon:
            self._choose_horizon(rollout)
        advantages, returns = self._targets(rollout)
        is_gae = not overridden(self, ["advantages"])
        moments = RolloutMoments(self.policy, rollout, advantages, returns, self.ranks, is_gae)
        lr = self.scheduled.lr
        if isinstance(engine, AutogradEngine):
            lr = engine.groups.follow(lr)[0]  # a subclass's optimizer may have a rate of its own
        if not moments.rows:
            return dict.fromkeys([*UPDATE_METRICS, "explained_variance"], math.nan) | {"lr": lr}
        learns_values = lr and self.value_coef
        self._value = moments.value_correction(self.engine) if learns_values else ValueCorrection()
        batch, rows = make_batch(rollout, moments.standardized(advantages), returns, moments.valid)
        recomputation = partial(Recomputation, rollout, self._targets, moments, engine, self.ranks)
        with restored_on_error(self._rng):
            metrics = self._run_epochs(engine, batch, rows, recomputation)
        if self.min_std:
            raise_noise(self.policy, parse_argument("min_std", self.min_std))
        # Statistics move only now, so that the epochs saw the policy that collected the data.
        moments.update_policy(self._value)
        if self.lr_schedule == "adaptive":
            goal = self.target_kl or schedules.KL_GOAL
            self._steering = schedules.steered(self._steering, metrics["kl"], goal)
        return metrics | {"explained_variance": moments.explained_variance, "lr": lr}

    @property
    def engine(self) -> str:
        return self.engine_choice.name

    @engine.setter
    def engine(self, wanted: str) -> None:
        self.engine_choice.wanted = wanted
        seam = overridden(self, ["loss", "make_optimizer"])
        own = seam and f"{method_name(self, seam)} is your own"
        self.engine_choice.choose(self.policy, own or edited_loss(type(self).loss))

    @property
    def compile(self) -> str:
        return self.compiler.wanted

    @compile.setter
    def compile(self, wanted: str | bool) -> None:
        self.compiler.wanted = parse_argument("compile", wanted)

    def state_dict(self) -> State:
        """The optimizer and the order of minibatches. A subclass adds state of its own."""
        engine = self.engine_choice.engine
        order, adam = self._rng.bit_generator.state, engine.state_dict() if engine else {}
        state = {"adam": adam, "order": order, "steering": self._steering}
        return state | {"compiler": self.compiler.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._current_engine().load_state_dict(state["adam"])
        self._rng.bit_generator.state, self._steering = state["order"], state.get("steering", 1.0)
        self.compiler.load_state_dict(state.get("compiler", {}))

    def _choose_horizon(self, rollout: Rollout) -> None:
        """Once, and only in the place of a default."""
        self.auto_horizon, horizon = False, measured_horizon(rollout, self.ranks)
        for name, value in horizon._asdict().items() if horizon else ():
            if getattr(self, name) == DEFAULTS[name]:
                setattr(self, name, value)

    def _targets(self, rollout: Rollout) -> list[PerStep]:
        return checks.checked_targets(self, self.advantages(rollout), rollout)

    def _schedule(self, progress: float) -> schedules.Scheduled:
        kind = parse_argument("lr_schedule", self.lr_schedule)
        lr = schedules.value_at("lr", self.lr, progress) * self.warm_up
        if not callable(self.lr):
            lr *= self._steering if kind == "adaptive" else schedules.decay(kind, progress)
        elif kind in ("cosine", "adaptive"):
            raise InputError(f"lr is a function, and so can't also have the schedule {kind}.")
        clip = schedules.value_at("clip", self.clip, progress)
        bonus = schedules.value_at("entropy_coef", self.entropy_coef, progress)
        return schedules.Scheduled(float(lr), clip, bonus)

    def _unscheduled_lr(self) -> float:
        return schedules.value_at("lr", self.lr, 0.0)

    def _current_engine(self) -> Engine[Batch]:
        self.engine = self.engine_choice.wanted
        return self.engine_choice.current(self.policy, self._make_autograd)

    def _make_autograd(self, parameters: list[nn.Parameter]) -> AutogradEngine:
        # So that a subclass can pass `self.lr` on, even where it is a function.
        given, self.lr = self.lr, self._unscheduled_lr()
        try:
            optimizer = self.make_optimizer(parameters)
        finally:
            self.lr = given
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"{method_name(self, 'make_optimizer')} must return a torch optimizer."
            )
        return CompilingEngine(self.policy, optimizer, self._unscheduled_lr(), self.compiler)

    def _run_epochs(
        self,
        engine: Engine[Batch],
        batch: Batch,
        rows: Rows,
        recomputation: Callable[[], Recomputation],
    ) -> Numbers:
        loss = MinibatchLoss(self, engine, self._value, self._checks, batch)
        rng, steps, kl = rank_rng(self.ranks, self._rng), 0, 0.0
        with engine.updating(batch, self._objective(loss)):
            targets = recomputation() if self.recompute_advantages else None
            for epoch in range(self.epochs):
                if epoch and targets:
                    targets.apply(self._value)
                steps_before, kl_before = steps, kl
                minibatches = random_sample(rows, self.minibatch_size, rng)
                for indices, pool in in_lockstep(self.ranks, minibatches):
                    engine.step(indices, self.scheduled.lr, pool)
                    steps += 1
                if self.target_kl:
                    kl = self.ranks.mean(engine.totals())["kl"]
                    if kl > kl_before + self.target_kl * (steps - steps_before):
                        break
            totals = self.ranks.mean(engine.totals())
            is_finite = all(map(math.isfinite, totals.values()))
            if not all(self.ranks.gather(is_finite and engine.is_healthy(indices[:PROBE_ROWS]))):
                raise loss.diverged(totals)
        return {name: total / steps for name, total in totals.items()}

    def _objective(self, loss: MinibatchLoss) -> Objective:
        return Objective(
            loss=loss,
            explain=loss.explain,
            clip=self.scheduled.clip,
            value_coef=self.value_coef / self._value.variance,
            entropy_coef=self.scheduled.entropy_coef,
            max_grad_norm=self.max_grad_norm,
            minibatch_size=self.minibatch_size,
            traceable=partial(as_tensors, self, self._value, self.compiler.first_seen),
            learner=self,
            value_offset=self._value.offset,
        )
