"""A minibatch's loss on the torch engine: the policy's `act`, then the learner's `loss`."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from ppo.algorithm import checks, losses
from ppo.algorithm.schedules import Scheduled
from ppo.algorithm.statistics import ValueCorrection
from ppo.engines.autograd import AutogradEngine
from ppo.engines.base import Batch
from ppo.errors import DivergedError, InputError
from ppo.interfaces import Engine, Numbers
from ppo.networks.acting import call_act, method_name
from ppo.networks.actor_critic import ActorCritic
from ppo.utils.overrides import overridden


class HasLoss(Protocol):
    policy: Any
    scheduled: Scheduled
    value_coef: float

    def loss(self, batch: Batch, out: Mapping[str, Tensor]) -> dict[str, Tensor]: ...


class MinibatchLoss:
    """Made for one update, whose whole batch is `whole`."""

    def __init__(
        self,
        learner: HasLoss,
        engine: Engine[Batch],
        value: ValueCorrection,
        gradients: checks.GradientChecks,
        whole: Batch,
    ) -> None:
        self._learner, self._value = learner, value
        self._parameters = engine.parameters if isinstance(engine, AutogradEngine) else []
        self._gradients, self._returns = gradients, whole.returns
        self._is_own = bool(overridden(learner, ["loss"]))
        weights = {"log_pi_a": 1, "v": learner.value_coef, "ent": learner.scheduled.entropy_coef}
        self._used = [] if self._is_own else [name for name, weight in weights.items() if weight]
        self._is_frozen = self._is_own and not all(
            p.requires_grad for p in learner.policy.parameters()
        )
        value.is_watched = self._is_own

    def __call__(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The sum of the terms, and the metrics that go with it."""
        out, terms = self._terms(batch)
        loss, *others = terms.values()
        loss = sum(others, loss)
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise InputError(
                f"{method_name(self._learner, 'loss')} returned no term with a gradient."
            )
        with torch.no_grad():
            log_ratio = out["log_pi_a"] - batch.log_probs_old
            metrics = {"policy_loss": terms["policy"].detach()} if "policy" in terms else {}
            metrics |= {
                "value_loss": self._value.loss(self._learner.policy, batch, out),
                "entropy": out["ent"].mean(),
                "kl": losses.approximate_kl(log_ratio),
                "clip_fraction": losses.clip_fraction(log_ratio, self._learner.scheduled.clip),
            }
        further = {k: term for k, term in terms.items() if k not in checks.STOCK_TERMS}
        return loss, metrics | {f"loss_{name}": term.detach() for name, term in further.items()}

    def explain(self, batch: Batch) -> NoReturn:
        policy, culprit = self._learner.policy, None
        if self._is_own or type(policy) is not ActorCritic:
            culprit = checks.nan_culprit(self._learner, policy, *self._terms(batch))
        raise self._diverged(culprit)

    def diverged(self, totals: Numbers) -> DivergedError:
        names = [name for name, total in totals.items() if not math.isfinite(total)]
        if not (self._is_own and names):
            return self._diverged(None)
        term = names[0].removeprefix("loss_").removesuffix("_loss")
        return self._diverged(
            f"{method_name(self._learner, 'loss')} gave NaN or infinity in {term!r}"
        )

    def _terms(self, batch: Batch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        learner, policy = self._learner, self._learner.policy
        inputs = {"mask": batch.masks, "memory": batch.memory, "starts": batch.starts}
        out = call_act(policy, len(batch.rows), batch.states, batch.actions, **inputs)
        self._gradients.outputs(policy, out, self._used)
        terms = learner.loss(batch, out)
        if self._is_own:
            terms = self._gradients.terms(learner, terms, self._parameters, self._is_frozen)
        return out, terms

    def _diverged(self, culprit: str | None) -> DivergedError:
        return checks.diverged(
            culprit, self._learner.scheduled.lr, float(self._returns.abs().max())
        )
