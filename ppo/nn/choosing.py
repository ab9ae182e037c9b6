"""A policy's choices, sampled or likeliest, for all that plays it: `predict`, scores and export."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions

from ppo.errors import RunError
from ppo.interfaces import Action, Observation, Policy, UserCode
from ppo.nn.acting import call_act, eval_mode, method_name, takes_noise
from ppo.nn.batches import device_of, flat_actions, on_device, to_numpy
from ppo.nn.distributions import ActionDistribution
from ppo.spaces.actions import ActionLayout
from ppo.utils.importing import accepts
from ppo.utils.nested import Nested, map_leaves, walk
from ppo.utils.overrides import overridden

REPEATS = 8  # of a call that must give the same actions each time


class SamplingError(RunError):
    """A policy was asked for its deterministic action, and went on sampling."""


class Chooser:
    """Wraps a policy once, to ask its `act` for actions with the keywords that it takes."""

    def __init__(self, policy: Policy, actions: ActionLayout) -> None:
        self.policy, self.actions = policy, actions
        self._has_repeated = False

    @torch.no_grad()
    def choose(
        self,
        states: Observation,
        mask: np.ndarray | None,
        memory: Tensor | None,
        noise: np.ndarray,
        deterministic: bool,
    ) -> tuple[np.ndarray, Tensor | None]:
        """Flat actions, which are NaN if the weights have diverged, and the next memory."""
        here = partial(on_device, device=device_of(self.policy))
        out = self.act(
            map_leaves(here, states), here(mask), here(memory), here(noise), deterministic
        )
        actions = map_leaves(to_numpy, out["a"])
        is_nan = self.actions.mask_size and out["log_pi_a"].isnan().any()  # a choice can't show it
        if is_nan or not all(np.isfinite(leaf).all() for _, leaf in walk(actions)):
            return np.full(noise.shape, np.nan), out.get("memory")
        return self.actions.flatten(actions, len(noise)), out.get("memory")

    def act(
        self,
        states: Observation,
        mask: Tensor | None,
        memory: Tensor | None,
        noise: Tensor,
        deterministic: bool,
    ) -> dict[str, Nested]:
        """`noise` is `ActionLayout.no_noise` if it is to be deterministic."""
        policy, rows = self.policy, noise.shape[0]
        if (size := getattr(policy, "memory_size", 0)) and memory is None:
            memory = torch.zeros(rows, size, device=noise.device)
        offered = {"noise": noise, "deterministic": deterministic}
        inputs = {name: offered[name] for name in self._keywords}
        call = partial(call_act, policy, rows, states, mask=mask, memory=memory if size else None)
        with eval_mode(policy):
            if not deterministic or not overridden(policy, ["act"]):  # ours goes by the noise alone
                return call(**inputs)
            with _samples_at_their_centers():
                if "deterministic" in inputs or torch.compiler.is_compiling():
                    return call(**inputs)
                return self._steady(partial(call, **inputs), rows)

    @cached_property
    def _keywords(self) -> list[str]:
        has_switch = "deterministic" in inspect.signature(self.policy.act).parameters
        return ["noise"] * takes_noise(self.policy) + ["deterministic"] * has_switch

    def _steady(self, call: Callable[[], dict[str, Nested]], rows: int) -> dict[str, Nested]:
        """The first call is repeated, and any that has drawn from torch's generator."""
        before = torch.get_rng_state()
        out = call()
        if self._has_repeated and torch.get_rng_state().equal(before):
            return out
        first = flat_actions(self.actions, out["a"], rows)
        for _ in range(REPEATS):
            again = flat_actions(self.actions, call()["a"], rows)
            if not torch.allclose(again, first, atol=1e-4, equal_nan=True):
                raise SamplingError(
                    f"{method_name(self.policy, 'act')} gives other actions at each call, so it "
                    "has no deterministic one.\nSample with torch.distributions or "
                    "ppo.nn.ActionHead. Or let it take `deterministic=False`, and choose the "
                    "likeliest action when that is True."
                )
        self._has_repeated = True
        return out


def _center(kind: Any, distribution: object, sample_shape: tuple[int, ...] = ()) -> Tensor:
    """The likeliest choice, or the mean. As `kind` has them: subclasses reuse those names."""
    if kind in (distributions.Categorical, distributions.Bernoulli):
        center = kind.mode.fget(distribution).nan_to_num()  # an even coin has none
    else:
        center = kind.mean.fget(distribution)
    return center.expand((*sample_shape, *center.shape)).clone()


# Others, such as `Beta`, `Independent` and `TransformedDistribution`, sample through one of these.
BASIC_DISTRIBUTIONS = (
    *(distributions.Categorical, distributions.Bernoulli, distributions.Dirichlet),
    *(distributions.Normal, distributions.MultivariateNormal, distributions.Laplace),
    *(distributions.LowRankMultivariateNormal, distributions.Gamma, distributions.Uniform),
)
STAND_INS: dict[tuple[type, str], Callable[..., Tensor]] = {
    (kind, name): partial(_center, kind)
    for kind in BASIC_DISTRIBUTIONS
    for name in ("sample", "rsample")
    if name in vars(kind)
} | {(ActionDistribution, "_noise"): ActionDistribution._no_noise}  # noqa: SLF001
_SWAPPING = threading.RLock()


@contextlib.contextmanager
def _samples_at_their_centers() -> Iterator[None]:
    """For this thread alone. An `act` that samples in any other way is not affected."""
    thread = threading.get_ident()

    def swapped(own: Callable[..., Tensor], stand_in: Callable[..., Tensor]) -> object:
        return lambda *a, **k: (stand_in if threading.get_ident() == thread else own)(*a, **k)

    with _SWAPPING:
        methods = {(kind, name): vars(kind)[name] for kind, name in STAND_INS}
        try:
            for (kind, name), own in methods.items():
                setattr(kind, name, swapped(own, STAND_INS[kind, name]))
            yield
        finally:
            for (kind, name), own in methods.items():
                setattr(kind, name, own)


def predict(
    policy: UserCode, obs: Observation, deterministic: bool, mask: object, agent: str | None = None
) -> Action:
    """Call `predict` with the keywords that it takes."""
    offered = {"deterministic": deterministic, "mask": mask, "agent": agent}
    keywords = {k: v for k, v in offered.items() if v is not None and accepts(policy.predict, k)}
    if mask is not None and _names(policy.predict, "action_masks"):  # as MaskablePPO's does
        keywords["action_masks"] = mask
    # A model of Stable-Baselines3 keeps its normalizer in its environment.
    if hasattr(policy, "get_vec_normalize_env") and (normalizer := policy.get_vec_normalize_env()):
        obs = normalizer.normalize_obs(obs)
    action = policy.predict(obs, **keywords)
    has_state = type(action) is tuple and len(action) == 2 and action[1] is None
    return action[0] if has_state else action  # Stable-Baselines3 returns (action, None)


def _names(function: Callable[..., object], keyword: str) -> bool:
    """Whether it has that very parameter. One with `**kwargs` may pass them on to anything."""
    try:
        return keyword in inspect.signature(function).parameters
    except (TypeError, ValueError):  # compiled code may have no signature
        return False


def as_batch(action: Action) -> Action:
    return map_leaves(lambda part: to_numpy(part)[None], action)
