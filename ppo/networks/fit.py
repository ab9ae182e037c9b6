"""Whether a policy fits an environment."""

from collections.abc import Sequence

from gymnasium import spaces

from ppo.errors import InputError
from ppo.networks.actor_critic import ActorCritic
from ppo.networks.provenance import provenance_of
from ppo.spaces.serial import outline


def check_fit(policy: object, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    if ours := spaces_of(policy):
        check_spaces(ours, (observation_space, action_space))


def spaces_of(policy: object) -> tuple[spaces.Space, spaces.Space] | None:
    """The (observation, action) spaces that a network was made for, where they are known."""
    if isinstance(policy, ActorCritic):
        return policy.observation_space, policy.action_space
    return provenance_of(policy).spaces


def check_spaces(policy: Sequence[spaces.Space], env: Sequence[spaces.Space]) -> None:
    """Compare (observation, action) spaces. An observation's bounds and dtype may differ."""
    for name, ours, theirs in zip(("observation", "action"), policy, env, strict=True):
        bounds = name == "action"
        if outline(ours, bounds=bounds) != outline(theirs, bounds=bounds):
            raise InputError(
                f"the policy's {name} space is {ours}, but the environment's is {theirs}.\n"
                "Use the environment that it was made for, with the same arguments and wrappers."
            )
