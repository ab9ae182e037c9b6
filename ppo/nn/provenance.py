"""What is known of a policy beside its weights: its spaces, how it was made, how it learned."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from gymnasium import Space
from torch import nn

from ppo.errors import InputError
from ppo.interfaces import Settings, State
from ppo.nn.state import Attributes
from ppo.spaces.serial import outline
from ppo.utils.nested import KeyPath

# A user's class may build on `ActorCritic` and its defaults, which change between releases. While a
# saved policy is made again, these stand in for them.
SAVED_DEFAULTS: ContextVar[Settings] = ContextVar("SAVED_DEFAULTS")


@dataclass
class Provenance:
    spaces: tuple[Space, Space] | None = None  # of observations and of actions
    critic_only: frozenset[KeyPath] = frozenset()  # the leaves that no action depends on
    architecture: Settings = field(default_factory=dict)  # the keywords that make it again
    defaults: Settings = field(default_factory=dict)  # those of them that it wasn't given
    network_settings: Settings = field(default_factory=dict)  # those that PPO's defaults follow
    run_settings: Settings | None = None  # of the run that trained it
    needs_mask: bool = False  # whether it learned with action masks
    mask_is_observed: bool = False  # whether those came from the observation alone
    ignores_masks: bool = False  # since to it the mask in its observation is an input like others
    wrappers: State | None = None  # what the environments' wrappers had learned beside it
    copies_per_process: int | None = None  # in its run
    agents: State | None = None  # the `Roster` of a game of many, as plain data
    from_file: bool = False  # so that the code which its settings name is a stranger's
    # Of a class of the user's: its name, and unless it was made by hand, its keywords.
    maker: str | None = None
    maker_kwargs: Settings | str | None = None
    # The first parts of the keys in its `state_dict` when it was made. Others were attached later.
    own_parts: frozenset[str] | None = None
    attached: State = field(default_factory=dict)  # saved weights whose module isn't there yet
    attributes: Attributes | None = None  # of a policy that has code of the user's
    # Of the stock network as it was made: each module's class and plain attributes, and each
    # weight's shape. By these the compiled engine tells that nothing was changed since.
    made_modules: dict[str, tuple[type, State]] = field(default_factory=dict)
    made_weights: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def note_layers(self, policy: nn.Module) -> None:
        for path, module in list(policy.named_modules(prefix="policy"))[1:]:
            plain = {k: v for k, v in vars(module).items() if type(v) in (int, float, str, tuple)}
            self.made_modules[path] = type(module), plain
        self.made_weights = {name: p.shape for name, p in policy.named_parameters()}


def defaults_within(policy: nn.Module) -> Settings:
    """Those that the stock networks in a policy have taken, and agree on."""
    taken = [pair for module in policy.modules() for pair in provenance_of(module).defaults.items()]
    return {name: value for name, value in taken if all(k != name or v == value for k, v in taken)}


def provenance_of(policy: object) -> Provenance:
    found = getattr(policy, "provenance", None)
    return found if isinstance(found, Provenance) else Provenance()


def spaces_of(policy: object) -> tuple[Space, Space] | None:
    """The (observation, action) spaces that a network was made for, where they are known."""
    return provenance_of(policy).spaces


def check_fit(policy: object, observation_space: Space, action_space: Space) -> None:
    if ours := spaces_of(policy):
        check_spaces(ours, (observation_space, action_space))


def check_spaces(policy: Sequence[Space], env: Sequence[Space]) -> None:
    """Compare (observation, action) spaces. An observation's bounds and dtype may differ."""
    for name, ours, theirs in zip(("observation", "action"), policy, env, strict=True):
        bounds = name == "action"
        if ours is not theirs and outline(ours, bounds=bounds) != outline(theirs, bounds=bounds):
            raise InputError(
                f"the policy's {name} space is {ours}, but the environment's is {theirs}.\n"
                "Use the environment that it was made for, with the same arguments and wrappers."
            )
