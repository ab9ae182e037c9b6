"""Call a policy's `act`, which may be anyone's, and check what comes back."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ppo.errors import InputError
from ppo.interfaces import Policy
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.distributions import ActionHead
from ppo.networks.provenance import provenance_of
from ppo.utils.importing import accepts
from ppo.utils.nested import Nested

RESULTS = "a", "log_pi_a", "ent", "v"


def method_name(owner: object, name: str) -> str:
    return f"{type(owner).__name__}.{name}()"


def call_act(policy: Policy, rows: int, *args: Nested, **inputs: Nested) -> dict[str, Nested]:
    """`policy.act` with the inputs that are in use, and its three numbers as (rows,)."""
    inputs = {name: value for name, value in inputs.items() if value is not None}
    try:
        result = policy.act(*args, **inputs)
    except TypeError:
        if refused := [name for name in inputs if not accepts(policy.act, name)]:
            act = method_name(policy, "act")
            raise InputError(f"{act} must take `{refused[0]}`, which is in use.") from None
        raise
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


def takes_released_masks_only(policy: object) -> bool:
    """A policy from the first release goes on as it did, as does an `act` that takes no mask."""
    if provenance_of(policy).released_masks_only:
        return True
    is_plain = type(policy) is not ActorCritic and hasattr(policy, "act")
    return is_plain and not accepts(policy.act, "mask")  # type: ignore[attr-defined]


def takes_noise(policy: Policy) -> bool:
    """Whether `act` samples from the noise that it is given. Elsewhere the word may mean more."""
    if isinstance(policy, ActorCritic):
        return accepts(policy.act, "noise")
    modules = policy.modules() if isinstance(policy, nn.Module) else ()
    if not (provenance_of(policy).maker or any(isinstance(m, ActionHead) for m in modules)):
        return False
    parameter = inspect.signature(policy.act).parameters.get("noise")
    return parameter is not None and parameter.default is None


def _mean(mean: Nested = 0.0, std: Nested = 1.0, *size: object, **_: object) -> Tensor:
    return mean + torch.zeros(*size) if size else mean + 0 * std  # type: ignore[call-overload]


def _constant(value: float) -> Callable[..., Tensor]:
    return lambda *size, generator=None, **options: torch.zeros(*size, **options) + value


def _without_gumbel(logits: Tensor, tau: float, hard: bool, eps: float, dim: int) -> Tensor:
    soft = (logits / tau).softmax(dim)
    return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1) if hard else soft


# What stands in for each of torch's random draws. Its distributions all come down to these.
CENTERS: dict[str, Callable[..., Tensor]] = {
    "multinomial": lambda p, num_samples=1, *_, **__: p.topk(num_samples).indices,
    "bernoulli": lambda p, **_: (p > 0.5).to(p.dtype),
    "normal": _mean,
    "normal_": lambda x, mean=0.0, *_, **__: x.fill_(mean),
    "randn": _constant(0),
    "randn_like": lambda x, **_: torch.zeros_like(x),
    "rand": _constant(0.5),
    "rand_like": lambda x, **_: torch.full_like(x, 0.5),
    "uniform_": lambda x, low=0.0, high=1.0, **_: x.fill_((low + high) / 2),
    "exponential_": lambda x, lambd=1.0, **_: x.fill_(1 / lambd),
    "gumbel_softmax": _without_gumbel,
    "_sample_dirichlet": lambda alpha, *_, **__: alpha / alpha.sum(-1, keepdim=True),
    "_standard_gamma": lambda alpha, *_, **__: alpha,
}


class WithoutSampling(TorchFunctionMode):
    """Inside, a choice is the likeliest and a number the mean: `act` becomes deterministic."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return CENTERS.get(getattr(func, "__name__", ""), func)(*args, **kwargs or {})
