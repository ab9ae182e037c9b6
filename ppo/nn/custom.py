"""Make a policy from a user's class, and give it `predict`, `reset` and `trained_steps`."""

import contextvars
import copy
import inspect
from collections.abc import Iterable
from functools import partial

from gymnasium import Space
from torch import nn

from ppo.config.literals import recorded
from ppo.config.resolve import SHAPED_BY_TASK
from ppo.config.settings import parse_settings
from ppo.errors import InputError, user_code
from ppo.interfaces import Settings, State, UserCode
from ppo.nn.actor_critic import ActorCritic
from ppo.nn.predictor import Predictor
from ppo.nn.provenance import SAVED_DEFAULTS, provenance_of
from ppo.nn.state import Attributes
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.utils.importing import accepts, name_of
from ppo.utils.nested import KeyPath
from ppo.vector.masks import mask_leaf


def make_policy(
    maker: UserCode,
    spaces: tuple[Space, Space],
    kwargs: Settings,
    name: str | None = None,
    saved: State | None = None,
    critic_only: Iterable[KeyPath] = (),
) -> UserCode:
    """`maker` is a class or function of the two spaces, or a module already made.

    `saved` is the checkpoint whose weights it is to take. It is played without `critic_only`.
    """
    policy = maker if isinstance(maker, nn.Module) else _made(maker, spaces, kwargs, saved or {})
    if not (isinstance(policy, nn.Module) and hasattr(policy, "act")):
        raise InputError(
            f"the policy must be a torch.nn.Module with act(states, actions=None), and "
            f"{type(policy).__name__} is not."
        )
    if any(map(nn.parameter.is_lazy, policy.parameters())):
        with user_code("the policy's first call"):
            Predictor(policy, spaces)(copy.deepcopy(spaces[0]).sample(), deterministic=False)
    _adopt(policy, spaces, critic_only)
    # A checkpoint makes the stock network again from its architecture, and any other by its name.
    provenance, is_stock = provenance_of(policy), type(policy) is ActorCritic
    if not is_stock or provenance.architecture["encoder"]:
        provenance.attributes = provenance.attributes or Attributes(policy)
    if not (is_stock and maker in (ActorCritic, policy)):
        provenance.maker = name or name_of(maker)
        provenance.maker_kwargs = None if policy is maker else recorded(_named(kwargs))
    return policy


def check_call(maker: UserCode, setting: str, *args: object, **kwargs: object) -> None:
    """Refuse arguments that a class of the user's doesn't take."""
    try:
        inspect.signature(maker).bind(*args, **kwargs)
    except TypeError as error:
        name = getattr(maker, "__name__", f"the {setting}")
        raise InputError(
            f"the arguments don't fit {name}: {error}. See {setting}_kwargs."
        ) from None


def _made(maker: UserCode, spaces: tuple[Space, Space], kwargs: Settings, saved: State) -> UserCode:
    check_call(maker, "policy", *spaces, **kwargs)
    stored = saved.get("defaults", {})
    names = stored.keys() & {*SHAPED_BY_TASK, "memory_last"}
    defaults = parse_settings({name: stored[name] for name in names})
    context = contextvars.copy_context()
    context.run(SAVED_DEFAULTS.set, defaults)
    with user_code("making the policy"):
        return context.run(maker, *spaces, **kwargs)


def _adopt(policy: UserCode, spaces: tuple[Space, Space], critic_only: Iterable[KeyPath]) -> None:
    policy.provenance = provenance = provenance_of(policy)
    provenance.spaces = provenance.spaces or spaces
    provenance.critic_only |= frozenset(critic_only)
    if not accepts(policy.act, "mask"):  # it may well read the one in its observation itself
        leaf = mask_leaf(ObservationLayout(spaces[0]), ActionLayout(spaces[1]))
        provenance.ignores_masks = leaf is not None
    parts = frozenset(key.partition(".")[0] for key in policy.state_dict())
    provenance.own_parts = provenance.own_parts or parts
    policy.trained_steps = getattr(policy, "trained_steps", 0)
    if not hasattr(policy, "predict"):
        policy.predict = predictor = Predictor(policy, spaces)
        own_reset = getattr(policy, "reset", None)
        if own_reset is None or inspect.ismethod(own_reset):  # and not, say, a GRU's gate
            policy.reset = partial(_reset, predictor, own_reset)


def _reset(predictor: Predictor, own_reset: UserCode, *args: object, **kwargs: object) -> object:
    predictor.reset()
    return own_reset(*args, **kwargs) if own_reset else None


def _named(kwargs: Settings) -> Settings:
    encoder = kwargs.get("encoder")
    return kwargs | {"encoder": name_of(encoder)} if callable(encoder) else kwargs
