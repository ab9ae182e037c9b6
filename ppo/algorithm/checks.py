"""Say what is wrong with what a user's `act`, `advantages` or `loss` has returned."""

import copy
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ppo.algorithm.rollout import PerStep, Rollout
from ppo.engines.base import Batch
from ppo.errors import DivergedError, InputError, notice, notice_once
from ppo.interfaces import UserCode
from ppo.nn.acting import RESULTS, call_act, eval_mode, method_name
from ppo.nn.batches import ArrayLike, device_of, library_of, on_device, placed_like, to_numpy
from ppo.nn.provenance import provenance_of
from ppo.nn.random_state import own_random_state
from ppo.utils.nested import Nested, map_leaves, walk
from ppo.utils.overrides import overridden

STOCK_TERMS = "policy", "value", "entropy"
DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout
PROBE_ROWS = 32
MOST_DRIFT = 0.01  # of a log-probability. Rounding stays far below it.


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


def own_layers(policy: nn.Module) -> list[nn.Module]:
    """The modules that are neither this package's, nor the plain ones that it is built from."""
    plain = nn.Linear, nn.Conv2d, nn.LayerNorm, nn.ReLU, nn.Flatten, nn.Sequential, nn.ModuleList
    return [
        module
        for module in policy.modules()
        if type(module) not in (*plain, nn.LSTM) and not type(module).__module__.startswith("ppo.")
    ]


def check_steady(policy: nn.Module, batch: Batch, rows: np.ndarray) -> None:
    """Refuse an `act` that scores an action differently from call to call, or batch to batch."""
    if any(isinstance(one, DROPOUTS) and one.training and one.p for one in policy.modules()):
        notice_once("note: dropout is off, since it would make PPO's probability ratio random.")
    if len(rows) < 4 or getattr(policy, "scores_vary", False):
        return
    rows = rows[:: math.ceil(len(rows) / PROBE_ROWS)]
    with eval_mode(policy):
        among_all, among_few = (log_probs(policy, batch, r) for r in (rows, rows[: len(rows) // 2]))
    if not (drift := _distance(among_all[: len(among_few)], among_few)) > MOST_DRIFT:
        return
    if (fault := act_fault(policy, batch, rows)) == _ignoring(policy):
        return notice_once(f"warning: {fault}")
    raise InputError(
        f"{method_name(policy, 'act')} scores the same actions differently at each call, by "
        f"{drift:.2g} in log-probability, which PPO would take for a change of the policy.\n"
        "Look for F.dropout without training=self.training, batch norm without running "
        "statistics, or noise. If it is meant, give the policy scores_vary = True."
    )


def act_fault(policy: nn.Module, batch: Batch | Rollout, rows: np.ndarray) -> str | None:
    """Whether `act` scores the actions that it is given, and as it did when it chose them."""
    rows = rows[:: math.ceil(len(rows) / PROBE_ROWS) or 1]
    others = np.roll(rows, 1)
    try:
        own, swapped = (_scored_by_a_copy(policy, batch, rows, chosen) for chosen in (rows, others))
    except Exception:  # a policy need not be copyable, nor take an action that its mask forbids
        return None
    differ = any(not x[rows].equal(x[others]) for _, x in walk(batch.actions))
    if differ and own.equal(swapped) and own.min() < own.max():
        return _ignoring(policy)
    drift = _distance(own, batch.log_probs_old[rows].to(own))
    if drift > 2 * MOST_DRIFT and not getattr(policy, "scores_vary", False):
        return (
            f"{method_name(policy, 'act')} scores its own actions otherwise than when it chose "
            f"them, by {drift:.2g} in log-probability, which PPO takes for a change of the policy. "
            "Look for an action that is clipped or squashed after it is scored."
        )
    return None


def _ignoring(policy: nn.Module) -> str:
    return (
        f"{method_name(policy, 'act')} ignores the actions that it is given: its log_pi_a is the "
        "same whichever they are, so the update learns nothing. Sample only if actions is None."
    )


def _scored_by_a_copy(
    policy: nn.Module, batch: Batch | Rollout, rows: np.ndarray, action_rows: np.ndarray
) -> Tensor:
    """With the same random draws each time, and no trace in the policy or in any generator."""
    twin = copy.deepcopy(policy, {id(weight): weight for weight in policy.parameters()})
    with own_random_state(0), eval_mode(twin):
        return log_probs(twin, batch, rows, action_rows)


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().mean())


@torch.no_grad()
def log_probs(
    policy: UserCode, batch: Batch | Rollout, rows: np.ndarray, action_rows: Nested = None
) -> Tensor:
    given = map_leaves(lambda x: x[rows], (batch.states, batch.masks, batch.memory))
    actions = map_leaves(lambda x: x[rows if action_rows is None else action_rows], batch.actions)
    device = device_of(policy)
    (states, mask, memory), actions = map_leaves(lambda x: on_device(x, device), (given, actions))
    return call_act(policy, len(rows), states, actions, mask=mask, memory=memory)["log_pi_a"]


class GradientChecks:
    """Finds outputs and loss terms from which nothing can be learned. Each is tried once."""

    def __init__(self) -> None:
        self._tried: set[str] = set()

    def outputs(self, policy: nn.Module, out: Mapping[str, Tensor], used: list[str]) -> None:
        for name in used:
            if not out[name].requires_grad and self._is_new(name):
                if not all(parameter.requires_grad for parameter in policy.parameters()):
                    continue  # a frozen head
                fault = f"{method_name(policy, 'act')} returned {name} with no gradient: "
                fault += "look for detach(), no_grad() or a detour through numpy."
                if provenance_of(policy).maker:
                    raise InputError(fault)
                notice(f"warning: {fault}")

    def terms(
        self, learner: object, terms: Mapping[str, Tensor], weights: Sequence[Tensor], frozen: bool
    ) -> None:
        for name, term in terms.items():
            # A term of zero may be switched off for now. A stock one may come from a frozen head.
            is_due = f"term {name}" not in self._tried and not (frozen and name in STOCK_TERMS)
            if is_due and term.isfinite() and term != 0:
                if not any(grad is not None for grad in _gradients(term, weights)):
                    raise InputError(
                        f"{method_name(learner, 'loss')} returned {name!r} with no gradient for "
                        "the optimizer's parameters.\n"
                        "Look for detach(), or add its module in make_optimizer()."
                    )
                self._tried.add(f"term {name}")

    def _is_new(self, name: str) -> bool:
        is_new = name not in self._tried
        self._tried.add(name)
        return is_new


def checked_terms(learner: object, terms: object, like: Tensor) -> dict[str, Tensor]:
    """Each as one number, with the type and device of `like`."""
    method = method_name(learner, "loss")
    if not isinstance(terms, Mapping) or not terms:
        raise InputError(f"{method} must return a dict of named terms, not {terms!r:.60}.")
    checked = {}
    for name, term in terms.items():
        is_number = isinstance(term, Tensor | float | int)
        if not is_number or (term := _as_term(term, like)).numel() != 1:
            found = f"shape {tuple(term.shape)}" if is_number else f"type {type(term).__name__}"
            raise InputError(f"{method} returned {name!r} of {found}, where a mean is due.")
        checked[name] = term.reshape(())
    return checked


def _as_term(term: Tensor | float, like: Tensor) -> Tensor:
    """A number is filled in on the device, since sending it there would wait."""
    return term.to(like) if isinstance(term, Tensor) else like.new_full((), term)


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
