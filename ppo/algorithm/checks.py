"""Say what is wrong with what a user's `act`, `advantages` or `loss` has returned."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ppo.algorithm.rollout import PerStep, Rollout
from ppo.engines.rehearsal import is_traced
from ppo.errors import DivergedError, InputError, notice
from ppo.networks.acting import RESULTS, method_name
from ppo.networks.batches import ArrayLike, library_of, placed_like, to_numpy
from ppo.networks.provenance import provenance_of
from ppo.utils.overrides import overridden

STOCK_TERMS = "policy", "value", "entropy"


def per_step(values: object, rollout: Rollout, what: str) -> PerStep:
    """One finite number for each step of a rollout, given as (T, n) or as its T * n rows."""
    array = values if isinstance(values, Tensor) else to_numpy(values)
    shape, xp = tuple(rollout.valid.shape), library_of(rollout.valid)
    is_numeric = isinstance(array, Tensor) or array.dtype.kind in "biuf"
    if array.shape not in (shape, (shape[0] * shape[1],)) or not is_numeric:
        raise InputError(f"{what} of shape {tuple(array.shape)}, where {shape} is due.")
    array = placed_like(rollout.valid, array).reshape(shape)
    if not xp.isfinite(array).all():
        raise InputError(f"{what} with NaN or infinity; nothing was learned.")
    return xp.asarray(array, dtype=xp.float32)


def checked_targets(
    learner: object, result: Sequence[ArrayLike], rollout: Rollout
) -> list[PerStep]:
    if not overridden(learner, ["advantages"]):
        return [placed_like(rollout.valid, values) for values in result]
    method = method_name(learner, "advantages")
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(f"{method} must return the pair (advantages, returns).")
    named = zip(("advantages", "returns"), result, strict=True)
    return [per_step(values, rollout, f"{method} returned {name}") for name, values in named]


class GradientChecks:
    """Finds outputs and loss terms from which nothing can be learned. Each is tried once."""

    def __init__(self) -> None:
        self._tried: set[str] = set()

    def outputs(self, policy: nn.Module, out: Mapping[str, Tensor], used: list[str]) -> None:
        for name in used if _can_try() else ():
            if not out[name].requires_grad and self._is_new(name):
                if not all(parameter.requires_grad for parameter in policy.parameters()):
                    continue  # a frozen head
                fault = f"{method_name(policy, 'act')} returned {name} with no gradient: "
                fault += "look for detach(), no_grad() or a detour through numpy."
                if provenance_of(policy).maker:
                    raise InputError(fault)
                notice(f"warning: {fault}")

    def terms(
        self, learner: object, terms: object, parameters: Sequence[Tensor], is_frozen: bool
    ) -> dict[str, Tensor]:
        method = method_name(learner, "loss")
        if not isinstance(terms, Mapping) or not terms:
            raise InputError(f"{method} must return a dict of named terms, not {terms!r:.60}.")
        checked = {}
        for name, term in terms.items():
            is_number = isinstance(term, Tensor | float | int)
            if not is_number or (term := _as_term(term, parameters[0])).numel() != 1:
                found = f"shape {tuple(term.shape)}" if is_number else f"type {type(term).__name__}"
                raise InputError(f"{method} returned {name!r} of {found}, where a mean is due.")
            checked[name] = term.reshape(())
            # A term of zero may be switched off for now. A stock one may come from a frozen head.
            is_due = _can_try() and f"term {name}" not in self._tried
            if is_due and term.isfinite() and term != 0 and not (is_frozen and name in STOCK_TERMS):
                if not any(grad is not None for grad in _gradients(term, parameters)):
                    raise InputError(
                        f"{method} returned {name!r} with no gradient for the optimizer's "
                        "parameters.\nLook for detach(), or add its module in make_optimizer()."
                    )
                self._tried.add(f"term {name}")
        return checked

    def _is_new(self, name: str) -> bool:
        is_new = name not in self._tried
        self._tried.add(name)
        return is_new


def _as_term(term: Tensor | float, like: Tensor) -> Tensor:
    """A number is filled in on the device, since sending it there would wait."""
    return term.to(like) if isinstance(term, Tensor) else like.new_full((), term)


def _can_try() -> bool:
    """A compiled step leaves the checks to the eager one that opens each update."""
    return torch.is_grad_enabled() and not is_traced()


def nan_culprit(
    learner: object, policy: nn.Module, out: Mapping[str, Tensor], terms: Mapping[str, Tensor]
) -> str | None:
    """Where a NaN first shows: in an output, in a term, or in a term's gradient."""
    for name in RESULTS[1:]:
        if not out[name].isfinite().all():
            return f"{method_name(policy, 'act')} returned NaN or infinity in {name}"
    method, trained = method_name(learner, "loss"), list(policy.parameters())
    for name, term in terms.items():
        if not term.isfinite():
            return f"{method} returned NaN or infinity in {name!r}"
    for name, term in terms.items():
        if not all(grad is None or grad.isfinite().all() for grad in _gradients(term, trained)):
            return f"{method} returned {name!r}, whose gradient is NaN or infinite"
    return None


def diverged(culprit: str | None, lr: float, largest_return: float) -> DivergedError:
    cure = f"Lower --lr, which is {lr:g}."
    if largest_return > 1e15:
        cure = f"Scale the rewards down: returns of {largest_return:.0e} overflow when squared."
    elif culprit:
        cure = f"{culprit}. Mend that, or lower --lr, which is {lr:g}."
    return DivergedError(
        f"the update diverged to NaN or infinity, and the weights from before it are kept.\n{cure}"
    )


def _gradients(term: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    if not term.requires_grad:
        return ()
    wanted = [parameter for parameter in parameters if parameter.requires_grad]
    return torch.autograd.grad(term, wanted, retain_graph=True, allow_unused=True)
