"""Notice an edit to the stock loss, of which the compiled engine's kernels would know nothing."""

import functools
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from ppo.algorithm import checks, losses
from ppo.algorithm.schedules import Scheduled
from ppo.algorithm.statistics import ValueCorrection
from ppo.engines.base import Batch
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.threads import torch_threads

Loss = Callable[..., dict[str, Tensor]]
ROWS, CLIP, VALUE_COEF, ENTROPY_COEF, SPREAD, OFFSET = 512, 0.2, 0.5, 0.01, 2.0, 0.25


def edited_loss(loss: Loss) -> str | None:
    """A reason for the torch engine, if `PPO.loss` no longer has the kernels' gradient."""
    parts = losses.clipped_objective, losses.value_error, ValueCorrection.loss
    return None if _has_known_gradient(loss, *parts) else "its loss has been edited"


@functools.cache  # by the parts as well, which a notebook may replace at any time
def _has_known_gradient(loss: Loss, *_parts: object) -> bool:
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"), torch_threads(1):
        batch, out = _trial_rows()
        try:
            found = _gradient(loss, batch, out)
        except Exception:  # it needs more than the stock loss does
            return False
        return torch.allclose(found, _known_gradient(batch, out), rtol=1e-6, atol=0)


def _trial_rows() -> tuple[Batch, dict[str, Tensor]]:
    """Of either sign and all sizes, so that any clip or threshold comes into play."""
    signs, powers = np.random.default_rng(0).uniform(-1, 1, (2, 7, ROWS))
    numbers, rows = torch.from_numpy(signs * 1e4**powers), torch.arange(ROWS)
    old, values, old_values, advantages, returns, entropy, change = numbers
    out = {"log_pi_a": old + change.clamp(-9, 9), "v": values, "ent": entropy}
    return Batch(None, None, old, old_values, advantages, returns, rows, {}), out


def _gradient(loss: Loss, batch: Batch, out: dict[str, Tensor]) -> Tensor:
    """By each row's log-probability, value and entropy. NaN if anything else has a part in it."""
    policy = ActorCritic(Discrete(2), Discrete(2), hidden=(1,), seed=0)
    policy.value_normalizer.scale.fill_(SPREAD)
    scheduled, value = Scheduled(0, CLIP, ENTROPY_COEF), ValueCorrection(OFFSET)
    learner = SimpleNamespace(
        policy=policy, scheduled=scheduled, value_coef=VALUE_COEF, _value=value
    )
    inputs = torch.stack(list(out.values())).requires_grad_()
    terms = loss(learner, batch, dict(zip(out, inputs, strict=True)))
    total = torch.stack(list(terms.values())).sum()
    found, *others = torch.autograd.grad(total, [inputs, *policy.parameters()], allow_unused=True)
    is_all = set(terms) == set(checks.STOCK_TERMS) and all(other is None for other in others)
    return found if is_all else found * torch.nan


def _known_gradient(batch: Batch, out: dict[str, Tensor]) -> Tensor:
    ratio = (out["log_pi_a"] - batch.log_probs_old).exp()
    is_clipped = torch.where(batch.advantages > 0, ratio > 1 + CLIP, ratio < 1 - CLIP)
    by_log_prob = -ratio * batch.advantages * ~is_clipped
    by_value = 2 * VALUE_COEF * (out["v"] - (batch.returns - OFFSET)) / SPREAD**2
    return torch.stack([by_log_prob, by_value, torch.full_like(ratio, -ENTROPY_COEF)]) / ROWS
