"""What an update minimizes: the policy's `act` on a minibatch, then the learner's `loss`."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from ppo.algorithm import checks, losses
from ppo.algorithm.values import ValueFit
from ppo.engines.base import Batch
from ppo.errors import DivergedError, InputError
from ppo.interfaces import Numbers
from ppo.nn.acting import call_act, method_name
from ppo.utils.overrides import overridden


class Objective:
    """Made for one update, whose whole batch is `whole`. See `ppo.engines.base.Objective`."""

    def __init__(
        self, learner: Any, value: ValueFit, gradients: checks.GradientChecks, whole: Batch
    ) -> None:
        self.learner, self.value = learner, value
        self.clip, self.entropy_coef = learner.scheduled.clip, learner.scheduled.entropy_coef
        self.value_coef, self.value_offset = learner.value_coef / value.variance, value.offset
        self.max_grad_norm, self.minibatch_size = learner.max_grad_norm, learner.minibatch_size
        self._parameters = getattr(learner.engine_choice.engine, "parameters", [])
        self._gradients, self._returns = gradients, whole.returns
        self._is_own = value.is_watched = bool(overridden(learner, ["loss"]))
        weights = {"log_pi_a": 1, "v": self.value_coef, "ent": self.entropy_coef}
        self._used = [] if self._is_own else [name for name, weight in weights.items() if weight]
        self._is_frozen = self._is_own and not all(
            p.requires_grad for p in learner.policy.parameters()
        )

    def loss(self, batch: Batch, checked: bool = True) -> tuple[Tensor, dict[str, Tensor]]:
        """The sum of the terms, and the metrics that go with it."""
        out, terms = self._terms(batch, checked and torch.is_grad_enabled())
        loss, *others = terms.values()
        loss = sum(others, loss)
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise InputError(
                f"{method_name(self.learner, 'loss')} returned no term with a gradient."
            )
        with torch.no_grad():
            log_ratio = out["log_pi_a"] - batch.log_probs_old
            metrics = {"policy_loss": terms["policy"].detach()} if "policy" in terms else {}
            metrics |= {
                "value_loss": self.value.loss(self.learner.policy, batch, out),
                "entropy": out["ent"].mean(),
                "kl": losses.approximate_kl(log_ratio),
                "clip_fraction": losses.clip_fraction(log_ratio, self.learner.scheduled.clip),
            }
        further = {k: term for k, term in terms.items() if k not in checks.STOCK_TERMS}
        return loss, metrics | {f"loss_{name}": term.detach() for name, term in further.items()}

    def explain(self, batch: Batch) -> NoReturn:
        policy, culprit = self.learner.policy, None
        if self._is_own or checks.own_layers(policy):
            culprit = checks.nan_culprit(self.learner, policy, *self._terms(batch, False))
        raise self._diverged(culprit)

    def diverged(self, totals: Numbers) -> DivergedError:
        names = [name for name, total in totals.items() if not math.isfinite(total)]
        if not (self._is_own and names):
            return self._diverged(None)
        term = names[0].removeprefix("loss_").removesuffix("_loss")
        return self._diverged(
            f"{method_name(self.learner, 'loss')} gave NaN or infinity in {term!r}"
        )

    def _terms(self, batch: Batch, checked: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        learner, policy = self.learner, self.learner.policy
        inputs = {"mask": batch.masks, "memory": batch.memory, "starts": batch.starts}
        out = call_act(policy, len(batch.rows), batch.states, batch.actions, **inputs)
        if checked:
            self._gradients.outputs(policy, out, self._used)
        terms = learner.loss(batch, out)
        if self._is_own:
            terms = checks.checked_terms(learner, terms, self._parameters[0])
            if checked:
                self._gradients.terms(learner, terms, self._parameters, self._is_frozen)
        if learner.teaching:
            terms |= {"teacher": learner.scheduled.teacher_coef * learner.teaching.loss(batch)}
        return out, terms

    def _diverged(self, culprit: str | None) -> DivergedError:
        return checks.diverged(culprit, self.learner.scheduled.lr, float(self._returns.abs().max()))
