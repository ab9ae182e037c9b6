"""Whether the kernels compute exactly what a network and a loss would. It needs no numba.

Whatever is not as it was made, however harmless, is left to the torch engine.
"""

import functools
import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_hooks

from ppo.algorithm import checks, losses
from ppo.algorithm.ppo import PPO
from ppo.algorithm.schedules import Scheduled
from ppo.algorithm.values import ValueFit
from ppo.config.settings import DEFAULTS
from ppo.engines.base import Batch
from ppo.engines.select import ON_A_GPU
from ppo.nn.actor_critic import ActorCritic
from ppo.nn.normalizers import ValueNormalizer
from ppo.nn.threads import torch_threads
from ppo.utils.overrides import overridden

Loss = Callable[..., dict[str, Tensor]]
# The methods that the kernels stand in for.
METHODS = (
    *("__call__", "forward", "act", "value_loss", "loss"),
    *("_choose", "_score", "_sample_numbers", "_add_scores"),
)
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# Those of `PPO`'s settings that the kernels heed, or that play no part in a gradient step.
KNOWN_SETTINGS = {
    *("policy", "steps", "seed", "engine", "compile", "epochs", "minibatch_size", "target_kl"),
    *("lr", "lr_schedule", "clip", "entropy_coef", "value_coef", "max_grad_norm", "min_std"),
    *("gamma", "gae_lambda", "recompute_advantages", "novelty_until_reward"),
    *("muon", "free_std", "free_novelty"),
}
UNKNOWN_SETTINGS = DEFAULTS.keys() & inspect.signature(PPO).parameters.keys() - KNOWN_SETTINGS
# Of the made-up rows on which the loss is tried.
ROWS, CLIP, VALUE_COEF, ENTROPY_COEF, STD, OFFSET = 512, 0.2, 0.5, 0.01, 2.0, 0.25


def unsupported_reason(policy: object, learner: PPO | None = None) -> str | None:
    """Why the compiled engine can't run this policy, and learn as `learner` would if given."""
    if not isinstance(policy, ActorCritic):
        return "it is a custom policy"
    provenance, distribution = policy.provenance, policy.provenance.architecture["distribution"]
    reasons = {
        "it has a module attached": provenance.attached,
        "it has memory": policy.memory_size,
        "it takes images": policy.observation_layout.has_image,
        "it takes a Sequence or Graph": policy.observation_layout.sets,
        "its masks are over pairs": policy.action_layout.paired,
        "it has a custom encoder": provenance.architecture["encoder"],
        "it ignores the mask in its observation": provenance.ignores_masks,
        f"its distribution is {distribution}": distribution != "normal",
        "NUMBA_DISABLE_JIT is set": os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"),
        # Torch has no public way to ask for hooks.
        "all modules have hooks": any(getattr(torch_hooks, f"_global{name}") for name in HOOKS),
    }
    reason = next((reason for reason, holds in reasons.items() if holds), None)
    reason = reason or _changed_module(policy) or _changed_weights(policy) or _edited(learner)
    return reason or (ON_A_GPU if policy.critic.weight.is_cuda else None)


def _changed_module(policy: ActorCritic) -> str | None:
    as_made, modules = policy.provenance.made_modules, dict(policy.named_modules(prefix="policy"))
    for path, module in modules.items():
        kind, attributes = as_made.get(path, (None, {}))
        if module is not policy and type(module) is not kind:
            return f"{path} is a {type(module).__name__} of your own"
        if name := overridden(module, _methods(kind or ActorCritic)):
            return f"{path}.{name} is overridden"
        if any(map(vars(module).__getitem__, HOOKS)):
            return f"{path} has hooks"
        if not attributes.items() <= vars(module).items():
            name = next(k for k, value in attributes.items() if vars(module).get(k) != value)
            return f"{path}.{name} was changed after it was made"
    return next((f"{path} is gone" for path in as_made if path not in modules), None)


@functools.cache
def _methods(kind: type) -> list[str]:
    return [name for name in METHODS if hasattr(kind, name)]


def _changed_weights(policy: ActorCritic) -> str | None:
    weights: dict[str, nn.Parameter] = dict(policy.named_parameters())
    if {name: p.shape for name, p in weights.items()} != policy.provenance.made_weights:
        return "its layers have other weights than usual"
    home = policy.critic.weight.device if policy.critic.weight.is_cuda else torch.device("cpu")
    if any(p.dtype != torch.float32 or p.device != home for p in weights.values()):
        return "it is not in float32 on the CPU"
    if any(not p.requires_grad or p._backward_hooks for p in weights.values()):  # noqa: SLF001
        return "some of its weights are frozen or hooked"
    return None


def _edited(learner: PPO | None) -> str | None:
    """The kernels hold the loss's gradient, and would know nothing of an edit to its source."""
    if learner is None:
        return None
    for name in UNKNOWN_SETTINGS:
        if getattr(learner, name, DEFAULTS[name]) != DEFAULTS[name]:
            return f"the kernels know nothing of {name}"
    parts = type(learner).loss, losses.clipped_objective, losses.value_error, ValueFit.loss
    return None if _has_known_gradient(*parts) else "its loss has been edited"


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
    """By each row's log-probability, value and entropy. A loss that needs the policy raises."""
    scheduled, value = Scheduled(0, CLIP, ENTROPY_COEF), ValueFit(ValueNormalizer(), offset=OFFSET)
    value.normalizer.scale.fill_(STD)  # type: ignore[union-attr]
    own = {"scheduled": scheduled, "value_coef": VALUE_COEF, "_value": value}
    learner = SimpleNamespace(**dict(DEFAULTS) | own)
    inputs = torch.stack(list(out.values())).requires_grad_()
    terms = loss(learner, batch, dict(zip(out, inputs, strict=True)))
    (found,) = torch.autograd.grad(torch.stack(list(terms.values())).sum(), inputs)
    return found if set(terms) == set(checks.STOCK_TERMS) else found * torch.nan


def _known_gradient(batch: Batch, out: dict[str, Tensor]) -> Tensor:
    ratio = (out["log_pi_a"] - batch.log_probs_old).exp()
    is_clipped = torch.where(batch.advantages > 0, ratio > 1 + CLIP, ratio < 1 - CLIP)
    by_log_prob = -ratio * batch.advantages * ~is_clipped
    by_value = 2 * VALUE_COEF * (out["v"] - (batch.returns - OFFSET)) / STD**2
    return torch.stack([by_log_prob, by_value, torch.full_like(ratio, -ENTROPY_COEF)]) / ROWS
