"""The PPO update: advantages, then epochs of minibatches on the clipped loss."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ppo.algorithm import checks, losses, novelty, schedules, statistics, values
from ppo.algorithm.defaults import learner_config
from ppo.algorithm.gae import accelerated_gae
from ppo.algorithm.minibatch import (
    Rows,
    as_column,
    in_lockstep,
    make_batch,
    placed_for_shuffling,
    random_sample,
    rank_rng,
)
from ppo.algorithm.noise import keep_noise_up, punishes
from ppo.algorithm.objective import Objective
from ppo.algorithm.rollout import PerStep, Rollout
from ppo.algorithm.teacher import Teacher, check_unread
from ppo.config.constants import ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON, UPDATE_METRICS
from ppo.config.parsing import count, real
from ppo.config.resolve import AUTO, chosen_keywords
from ppo.config.settings import DEFAULTS, parse_argument, parse_value
from ppo.engines.autograd import AutogradEngine, can_fuse
from ppo.engines.base import Batch
from ppo.engines.compiler import Compiler
from ppo.engines.muon import Muon
from ppo.engines.select import EngineChoice
from ppo.errors import InputError, notice_once
from ppo.interfaces import Engine, Numbers, Policy, Schedule, Settings, State, UserCode
from ppo.nn.acting import eval_mode, method_name
from ppo.nn.batches import ArrayLike, device_of, library_of, placed_like
from ppo.utils.overrides import overridden
from ppo.utils.process_group import ProcessGroup
from ppo.utils.seeds import derive_seed, restored_on_error

# Rows on which the new weights are tried before they are kept.
PROBE_ROWS = 8


class PPO:
    """Clipped PPO, for an `ActorCritic` or any module with a compatible `act`.

    The keywords and their defaults are those of `train`. They are attributes that may be changed
    between updates. `lr`, `clip`, `entropy_coef` and `teacher_coef` may be functions of progress;
    `scheduled` has their present values, and `steps` is the total that they run over. `teacher` is
    a policy. `engine` tells which engine was chosen.
    A subclass may override `advantages`, `loss` and `make_optimizer`.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        lr: Schedule = AUTO,
        lr_schedule: str = DEFAULTS.lr_schedule,
        epochs: int = AUTO,
        minibatch_size: int = AUTO,
        gamma: float = AUTO,
        gae_lambda: float = AUTO,
        clip: Schedule = DEFAULTS.clip,
        entropy_coef: Schedule = DEFAULTS.entropy_coef,
        value_coef: float = DEFAULTS.value_coef,
        max_grad_norm: float = DEFAULTS.max_grad_norm,
        target_kl: float | None = AUTO,
        engine: str = "auto",
        seed: int | None = None,
        compile: str | bool = DEFAULTS.compile,
        recompute_advantages: bool = AUTO,
        min_std: float | None = AUTO,
        steps: int | str = DEFAULTS.steps,
        teacher: UserCode = None,
        teacher_coef: Schedule = DEFAULTS.teacher_coef,
        novelty_until_reward: float = AUTO,
        muon: bool = AUTO,
        free_std: float = AUTO,
        free_novelty: float = AUTO,
    ) -> None:
        self.policy: Any = policy
        if not (isinstance(policy, nn.Module) and hasattr(policy, "act")):
            raise InputError("PPO needs a torch.nn.Module with parameters and an act() method.")
        chosen = chosen_keywords(
            lr=lr, lr_schedule=lr_schedule, epochs=epochs, minibatch_size=minibatch_size,
            gamma=gamma, gae_lambda=gae_lambda, clip=clip, entropy_coef=entropy_coef,
            value_coef=value_coef, max_grad_norm=max_grad_norm, target_kl=target_kl,
            recompute_advantages=recompute_advantages, min_std=min_std,
            teacher=teacher, teacher_coef=teacher_coef, novelty_until_reward=novelty_until_reward,
            muon=muon, free_std=free_std, free_novelty=free_novelty,
        )  # fmt: skip
        config, self._open_defaults = learner_config(chosen, policy)
        self.lr, self.lr_schedule = config.lr, config.lr_schedule
        self.epochs, self.minibatch_size = config.epochs, config.minibatch_size
        self.gamma, self.gae_lambda = config.gamma, config.gae_lambda
        self.clip, self.target_kl = config.clip, config.target_kl
        self.entropy_coef, self.value_coef = config.entropy_coef, config.value_coef
        self.max_grad_norm, self.min_std = config.max_grad_norm, config.min_std
        self.muon, self.free_std = config.muon, config.free_std
        self.recompute_advantages = config.recompute_advantages
        self.novelty_until_reward = config.novelty_until_reward
        self.free_novelty = config.free_novelty
        self.teacher_coef = config.teacher_coef
        self.teaching = None if teacher is None else Teacher(teacher, policy)
        if teacher is None and self.teacher_coef != DEFAULTS.teacher_coef:
            raise InputError("teacher_coef needs a teacher.")
        self.ranks, self.engine_choice = ProcessGroup(), EngineChoice(engine)
        self.compiler = Compiler(compile)
        self.warm_up = 1.0  # a share of the learning rate, for a cloned policy's first updates
        self._lr_factor = 1.0  # of the adaptive schedule
        self._clock = schedules.Clock(parse_value("steps", steps, count(1)))
        self._checks = checks.GradientChecks()
        self._value = values.ValueFit()
        self._signals_found, self._was_punished = 0, False
        self._bonus = novelty.Bonus()
        self._rng = np.random.default_rng(derive_seed(parse_argument("seed", seed), "minibatches"))
        self.scheduled = schedules.scheduled(self, 0.0, self._lr_factor)
        self.engine = engine
        # A subclass's optimizer may need what its own __init__ has yet to set.
        if not overridden(self, ["make_optimizer"]):
            self._current_engine()

    def advantages(self, rollout: Rollout) -> tuple[ArrayLike, ArrayLike]:
        """(advantages, returns), each (T, n). `update` standardizes the first."""
        return accelerated_gae(rollout, self.gamma, self.gae_lambda, self.compiler)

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
        """For the policy's trainable parameters. Its rates are those at the peak of `lr`."""
        if self.muon:
            return Muon(parameters, cast(float, self.lr))
        way: Settings = {"fused" if can_fuse(parameters) else "foreach": True}
        betas = ADAM_BETA1, ADAM_BETA2
        return torch.optim.Adam(parameters, cast(float, self.lr), betas, ADAM_EPSILON, **way)

    def update(self, rollout: Rollout, progress: float | None = None) -> Numbers:
        """Learn from a rollout. `progress`, from 0 to 1, drives the schedules.

        It defaults to the share of `steps` that earlier updates have taken, as in `train`.
        Returns the losses, entropy, KL, clip fraction and gradient norm as means over the steps
        taken, with the explained variance and the learning rate. If it diverges, it raises
        `RunError`; after that or an interrupt, the policy and the optimizer are as they were.
        """
        size = sum(self.ranks.gather(math.prod(rollout.valid.shape)))
        progress = self._clock.progress(size) if progress is None else progress
        progress = parse_value("progress", progress, real(0, 1))
        self._open_defaults.settle(self, rollout)
        self.scheduled = schedules.scheduled(self, progress, self._lr_factor)
        with restored_on_error(self._rng), self._labeled(rollout):
            metrics = self._learn(rollout, progress)
        self._clock.steps += size
        return metrics

    def _labeled(self, rollout: Rollout) -> contextlib.AbstractContextManager[None]:
        if self.teaching is None:
            return contextlib.nullcontext()
        return self.teaching.labeling(rollout, self._rng, self.ranks, self.minibatch_size)

    def _learn(self, rollout: Rollout, progress: float) -> Numbers:
        policy, ranks, engine = self.policy, self.ranks, self._current_engine()
        rollout.gamma, rollout.gae_lambda = self.gamma, self.gae_lambda
        valid = statistics.valid_rows(rollout)
        weight, found, punished = self._novelty(rollout, valid, progress)
        self._bonus = novelty.Bonus.of(rollout, valid, weight)
        targets = self._targets(rollout, valid)
        if not targets.is_finite:
            raise InputError(
                "the rollout's rewards or values hold NaN or infinity; nothing was learned."
            )
        lr = self.scheduled.lr
        if isinstance(engine, AutogradEngine):
            lr = engine.groups.follow(lr)[0]  # a subclass's optimizer may have a rate of its own
        if not targets.rows:
            return dict.fromkeys([*UPDATE_METRICS, "explained_variance"], math.nan) | {"lr": lr}

        self._value = value = values.value_fit(policy, rollout, self.engine_choice.is_recognized)
        if lr and self.value_coef:
            value.aim(targets.mean_error, targets.return_variance)
        normalize = statistics.normalizer_update(
            policy, value, rollout, valid, targets.returns, ranks
        )
        batch, rows = make_batch(rollout, targets.advantages, targets.returns, valid)
        if has_own_layers := self.engine == "torch" and checks.own_layers(policy):
            checks.check_steady(policy, batch, valid)
            check_unread(policy, batch, valid[:: 1 + len(valid) // PROBE_ROWS])

        metrics = self._run_epochs(engine, rollout, valid, batch, rows)

        self._signals_found, self._was_punished = found, punished
        keep_noise_up(self, punished, progress)
        value.add_offset()
        statistics.note_training(policy, rollout, targets.rows)
        # Statistics move only now, so that the epochs saw the policy that collected the data.
        normalize()
        if has_own_layers:
            statistics.update_running_statistics(policy, batch, valid, self.minibatch_size, ranks)
        if self.lr_schedule == "adaptive":
            goal = self.target_kl or schedules.KL_GOAL
            self._lr_factor = schedules.adapted(self._lr_factor, metrics["kl"], goal)
        return metrics | {"explained_variance": targets.explained_variance, "lr": lr}

    def _novelty(
        self, rollout: Rollout, valid: np.ndarray, progress: float
    ) -> tuple[float, int, bool]:
        """The bonus's weight, the episodes with a signal so far, and whether the task punishes."""
        search = parse_argument("novelty_until_reward", self.novelty_until_reward)
        free = parse_argument("free_novelty", self.free_novelty)
        found, punished = self._signals_found, self._was_punished
        if search and found < novelty.ENOUGH_EPISODES:
            found += sum(self.ranks.gather(novelty.episodes_with_signal(rollout, valid)))
        if (free or self.free_std) and not punished:
            punished = punishes(rollout, self.ranks)
        weight = 0.0 if punished else novelty.free_weight(rollout, valid, free, progress)
        return weight + search * novelty.search_weight(found), found, punished

    def _run_epochs(
        self, engine: Engine[Batch], rollout: Rollout, valid: np.ndarray, batch: Batch, rows: Rows
    ) -> Numbers:
        objective = Objective(self, self._value, self._checks, batch)
        rng, steps, kl = rank_rng(self.ranks, self._rng), 0, 0.0
        placed = placed_for_shuffling(rows, device_of(self.policy))
        with engine.updating(batch, objective):
            first_values = _values(engine, rollout) if self.recompute_advantages else None
            for epoch in range(self.epochs):
                if epoch and first_values is not None:
                    self._recompute(engine, rollout, valid, first_values)
                steps_before, kl_before = steps, kl
                minibatches = random_sample(placed, self.minibatch_size, rng)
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
                raise objective.diverged(totals)
        return {name: total / steps for name, total in totals.items()}

    def _targets(self, rollout: Rollout, valid: np.ndarray) -> statistics.Targets:
        with eval_mode(self.policy if overridden(self, ["advantages"]) else None):
            advantages, returns = checks.checked_targets(self, self.advantages(rollout), rollout)
        targets = statistics.Targets(rollout, valid, advantages, returns, self.ranks)
        targets.advantages = self._bonus.added_to(targets.advantages)
        return targets

    def _recompute(
        self, engine: Engine[Batch], rollout: Rollout, valid: np.ndarray, first_values: PerStep
    ) -> None:
        """Advantages and returns that follow the critic (Andrychowicz et al., 2021).

        Only the values' change is taken, so that what a callback made of them stays.
        """
        value = self._value
        change = _values(engine, rollout) - first_values + value.due_offset
        targets = self._targets(values.with_moved_values(rollout, change), valid)
        if value.due_offset:  # the mean error is again made up in one exact step
            value.offset += targets.mean_error
        engine.retarget(as_column(targets.advantages), as_column(targets.returns), value.offset)

    @property
    def engine(self) -> str:
        return self.engine_choice.name

    @engine.setter
    def engine(self, wanted: str) -> None:
        self.engine_choice.wanted = wanted
        self.engine_choice.choose(self)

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
        state = {"adam": adam, "order": order, "steering": self._lr_factor}
        state["steps_learned"], state["signals_found"] = self._clock.steps, self._signals_found
        state["teacher_memories"] = self.teaching.memories if self.teaching else []
        return state | {"was_punished": self._was_punished, "compiler": self.compiler.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._current_engine().load_state_dict(state["adam"])
        self._rng.bit_generator.state, self._lr_factor = state["order"], state.get("steering", 1.0)
        self.compiler.load_state_dict(state.get("compiler", {}))
        self._clock.steps = state.get("steps_learned", 0)
        self._signals_found = state.get("signals_found", 0)
        self._was_punished = state.get("was_punished", False)
        if self.teaching:
            self.teaching.memories = state.get("teacher_memories", [])

    def _current_engine(self) -> Engine[Batch]:
        self.engine = self.engine_choice.wanted
        made = self.engine_choice.engine
        if isinstance(made, AutogradEngine) and not made.groups.base and self.scheduled.lr:
            self.engine_choice.renew()  # at a rate of zero, its groups showed no ratios
        muon = parse_argument("muon", self.muon)
        return self.engine_choice.current(self.policy, muon, self._make_autograd)

    def _make_autograd(self, parameters: list[nn.Parameter]) -> AutogradEngine:
        # So that a subclass can pass `self.lr` on, even where it is a function.
        given, scheduled = self.lr, self.scheduled
        peak = schedules.peak("lr", given) or scheduled.lr
        self.lr, self.scheduled = peak, scheduled._replace(lr=peak)
        try:
            optimizer = self.make_optimizer(parameters)
        finally:
            self.lr, self.scheduled = given, scheduled
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"{method_name(self, 'make_optimizer')} must return a torch optimizer."
            )
        if self.muon and not isinstance(optimizer, Muon):
            notice_once(f"note: {method_name(self, 'make_optimizer')} takes the place of Muon.")
        return AutogradEngine(self.policy, optimizer, peak, self.compiler)


def _values(engine: Engine[Batch], rollout: Rollout) -> PerStep:
    """(T, n), under the weights as they are now."""
    now = placed_like(rollout.valid, engine.values()).reshape(rollout.valid.shape)
    return library_of(now).where(rollout.valid, now, 0)
