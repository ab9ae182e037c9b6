"""A network of the user's: making it, and giving it what an `ActorCritic` has beside `act`."""

import contextlib
import copy
import inspect
from collections.abc import Iterator

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ppo.config.literals import recorded
from ppo.errors import InputError, user_code
from ppo.interfaces import Action, Observation, Policy, Settings, UserCode
from ppo.networks.acting import WithoutSampling, call_act, takes_noise, takes_released_masks_only
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.batches import device_of, on_device, to_numpy
from ppo.networks.predictor import Predictor
from ppo.networks.provenance import provenance_of
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.importing import name_of
from ppo.utils.nested import Nested, map_leaves
from ppo.utils.overrides import overridden


def check_call(maker: UserCode, setting: str, *args: object, **kwargs: object) -> None:
    """Refuse arguments that a class of the user's doesn't take."""
    try:
        inspect.signature(maker).bind(*args, **kwargs)
    except TypeError as error:
        name = getattr(maker, "__name__", f"the {setting}")
        raise InputError(
            f"the arguments don't fit {name}: {error}. See {setting}_kwargs."
        ) from None


def make_policy(
    maker: UserCode, spaces: tuple[Space, Space], kwargs: Settings, name: str | None = None
) -> UserCode:
    """`maker` is a class or function of the two spaces, or a module already made."""
    policy = maker
    if not isinstance(maker, nn.Module):
        check_call(maker, "policy", *spaces, **kwargs)
        with user_code("making the policy"):
            policy = maker(*spaces, **kwargs)
    if not (isinstance(policy, nn.Module) and hasattr(policy, "act")):
        raise InputError(
            f"the policy must be a torch.nn.Module with act(states, actions=None), and "
            f"{type(policy).__name__} is not."
        )
    _shape_lazy_weights(policy, spaces)
    _adopt(policy, spaces)
    if type(policy) is not ActorCritic or not (maker is ActorCritic or maker is policy):
        provenance = provenance_of(policy)
        provenance.maker = name or name_of(maker)
        provenance.maker_kwargs = None if policy is maker else recorded(_named(kwargs))
    return policy


def _shape_lazy_weights(policy: UserCode, spaces: tuple[Space, Space]) -> None:
    if any(map(nn.parameter.is_lazy, policy.parameters())):
        with user_code("the policy's first call"):
            PredictByAct(policy, *spaces)(copy.deepcopy(spaces[0]).sample(), deterministic=False)


def _named(kwargs: Settings) -> Settings:
    return kwargs | (
        {"encoder": name_of(kwargs["encoder"])} if callable(kwargs.get("encoder")) else {}
    )


def parts_of(policy: nn.Module) -> frozenset[str]:
    return frozenset(key.partition(".")[0] for key in policy.state_dict())


def _adopt(policy: UserCode, spaces: tuple[Space, Space]) -> None:
    policy.provenance = provenance = provenance_of(policy)
    provenance.spaces = provenance.spaces or spaces
    provenance.released_masks_only |= takes_released_masks_only(policy)
    provenance.own_parts = provenance.own_parts or parts_of(policy)
    defaults = {"observation_space": spaces[0], "action_space": spaces[1], "trained_steps": 0}
    for name, value in defaults.items():
        setattr(policy, name, getattr(policy, name, value))
    is_bypassed = (  # the stock `predict` doesn't go through `act`
        isinstance(policy, ActorCritic)
        and overridden(policy, ["act"])
        and not overridden(policy, ["predict"])
    )
    if is_bypassed or not hasattr(policy, "predict"):
        policy.predict = predict = PredictByAct(policy, *spaces)
        if is_bypassed or not hasattr(policy, "reset"):
            policy.reset = predict.reset


class PredictByAct:
    """The `predict` of a module that has only `act`."""

    def __init__(self, policy: Policy, observation_space: Space, action_space: Space) -> None:
        self.policy, self.actions = policy, ActionLayout(action_space)
        self.predictor = Predictor(ObservationLayout(observation_space), self.actions, None)

    def __call__(
        self,
        obs: Observation,
        deterministic: bool = True,
        mask: object = None,
        agent: object = None,
    ) -> Action:
        choose = ActChooser(self.policy, self.actions, deterministic)
        return self.predictor.predict(
            choose, obs, deterministic, mask, provenance_of(self.policy), agent
        )

    def reset(self) -> None:
        self.predictor.memory = None


class ActChooser:
    """Flat actions and the next memory, from any `act`."""

    def __init__(self, policy: Policy, actions: ActionLayout, deterministic: bool) -> None:
        self.policy, self.actions, self.deterministic = policy, actions, deterministic
        self._takes_noise = takes_noise(policy)
        self._has_switch = "deterministic" in inspect.signature(policy.act).parameters

    def __call__(
        self, states: Observation, mask: np.ndarray | None, memory: Tensor | None, noise: np.ndarray
    ) -> tuple[np.ndarray, Tensor | None]:
        device = device_of(self.policy)
        given = map_leaves(lambda x: on_device(x, device), (states, mask, memory, noise))
        out = self.act(*given)
        return self.actions.flatten(map_leaves(to_numpy, out["a"]), len(noise)), out.get("memory")

    def act(
        self, states: Observation, mask: Tensor | None, memory: Tensor | None, noise: Tensor
    ) -> dict[str, Nested]:
        rows, size = noise.shape[0], getattr(self.policy, "memory_size", 0)
        if size and memory is None:
            memory = torch.zeros(rows, size, device=noise.device)
        inputs = {"mask": mask, "memory": memory if size else None}
        inputs["noise"] = noise if self._takes_noise else None
        switch = {"deterministic": self.deterministic} if self._has_switch else {}
        sampling = WithoutSampling() if self.deterministic else contextlib.nullcontext()
        with _in_eval_mode(self.policy), sampling:
            return call_act(self.policy, rows, states, **inputs, **switch)


@contextlib.contextmanager
def _in_eval_mode(policy: object) -> Iterator[None]:
    modules = policy.modules() if isinstance(policy, nn.Module) else ()
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
