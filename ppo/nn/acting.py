"""The one way in which a policy is called: through its `act`, whoever wrote it."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ppo.errors import InputError, RunError, blame
from ppo.interfaces import Observation, Policy
from ppo.nn.distributions import ActionDistribution
from ppo.nn.inputs import ObservationNormalizer
from ppo.nn.provenance import provenance_of
from ppo.utils.importing import accepts
from ppo.utils.nested import Nested, map_leaves, walk
from ppo.vector.masks import MASK_KEYS

RESULTS = "a", "log_pi_a", "ent", "v"
IDS_NOTE = (
    "Its observations are standardized. If some are ids, name their keys in raw_observations, or "
    "in a policy of your own in ObservationNormalizer(space, raw=...)."
)


def call_act(policy: Policy, rows: int, *args: Nested, **inputs: Nested) -> dict[str, Nested]:
    """`policy.act` with the inputs that are in use, and its three numbers as (rows,).

    It gets copies, since an `act` that edits its inputs in place would rewrite the rollout.
    """
    args = tuple(map_leaves(_copied, value) for value in args)
    inputs = {name: _copied(value) for name, value in inputs.items() if value is not None}
    if "mask" in inputs and provenance_of(policy).ignores_masks:
        del inputs["mask"]
    try:
        result = policy.act(*args, **inputs)
    except (TypeError, IndexError, RuntimeError) as error:
        refused = [name for name in inputs if not accepts(policy.act, name)]
        if "mask" in refused and _holds_mask(args[0], inputs.pop("mask")):
            return call_act(policy, rows, *args, **inputs)  # it may well read that one itself
        _explain(policy, error, refused)
        raise
    return _checked(policy, rows, result)


def takes_noise(policy: Policy) -> bool:
    """Whether `act` samples from the noise that it is given. Elsewhere the word may mean more."""
    if not (provenance_of(policy).maker or parts_in(policy, ActionDistribution)):
        return False
    # One with `**inputs` is taken to pass them on to the `act` that it overrides.
    inherited = [vars(base)["act"] for base in type(policy).__mro__ if "act" in vars(base)]
    for act in filter(callable, [policy.act, *inherited]):
        if parameter := inspect.signature(act).parameters.get("noise"):
            return parameter.default is None
        if not accepts(act, "noise"):
            break
    return False


@contextlib.contextmanager
def eval_mode(policy: object) -> Iterator[None]:
    """In which a policy acts and learns, or dropout and batch statistics would spoil the ratio.

    Each module gets its own mode back afterwards.
    """
    training = [one for one in parts_in(policy) if one.training and not _is_plain_rnn(one)]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def parts_in(policy: object, kind: type = nn.Module) -> list[Nested]:
    """Its modules of that kind. A policy that only plays need not be a module."""
    modules = policy.modules() if isinstance(policy, nn.Module) else ()
    return [module for module in modules if isinstance(module, kind)]


def method_name(owner: object, name: str) -> str:
    return f"{type(owner).__name__}.{name}()"


def _checked(policy: Policy, rows: int, result: Nested) -> dict[str, Nested]:
    if isinstance(result, tuple):
        result = dict(zip(getattr(result, "_fields", RESULTS), result, strict=False))
    elif not isinstance(result, Mapping):
        result = {k: getattr(result, k) for k in (*RESULTS, "memory") if hasattr(result, k)}
    if missing := [name for name in RESULTS if result.get(name) is None]:
        act = method_name(policy, "act")
        raise InputError(f"{act} must return {', '.join(RESULTS)}; {missing[0]} is missing.")
    numbers = {name: torch.as_tensor(result[name]) for name in RESULTS[1:]}
    for name, values in numbers.items():
        if values.shape not in ((rows,), (rows, 1)):
            raise InputError(
                f"{method_name(policy, 'act')} returned {name} of shape {tuple(values.shape)}, "
                f"where ({rows},) is due. Sum over the action's dimensions."
            )
    return {**result, **{name: values.reshape(rows) for name, values in numbers.items()}}


def _explain(policy: Policy, error: Exception, refused: list[str]) -> None:
    """Raise a clearer error, if there is one."""
    act = method_name(policy, "act")
    if refused:
        raise InputError(f"{act} must take `{refused[0]}`, which is in use.") from None
    # An embedding's complaints: of an id out of range, and of one that is no integer.
    is_lookup = isinstance(error, IndexError) or "'indices'" in str(error)
    normalizers = parts_in(policy, ObservationNormalizer)
    leaves = [x for one in normalizers for x in one.layout.leaves if x.path not in one.raw_paths]
    if is_lookup and not isinstance(error, RunError) and not all(x.is_categorical for x in leaves):
        raise RunError(f"{blame(error, f'{act} raised')}\n{IDS_NOTE}") from error


def _holds_mask(states: Observation, mask: Tensor) -> bool:
    named = [leaf for path, leaf in walk(states) if path and path[-1] in MASK_KEYS]
    return any(leaf.numel() == mask.numel() for leaf in named)


def _copied(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else value


def _is_plain_rnn(module: nn.Module) -> bool:
    """cuDNN has no backward pass in eval mode. With no dropout, the modes are alike."""
    return isinstance(module, nn.RNNBase) and not module.dropout
