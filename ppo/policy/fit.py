"""Whether a policy fits an environment."""

from typing import Any

from gymnasium import spaces

from ppo.errors import InputError
from ppo.policy.actor_critic import ActorCritic
from ppo.spaces.serial import outline


def check_fit(policy: Any, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse other spaces than the policy's. An observation's bounds and dtype may differ."""
    if not isinstance(policy, ActorCritic):
        return
    for name, ours, theirs in [
        ("observation", policy.observation_space, observation_space),
        ("action", policy.action_space, action_space),
    ]:
        bounds = name == "action"
        if ours is not theirs and outline(ours, bounds=bounds) != outline(theirs, bounds=bounds):
            raise InputError(
                f"the policy's {name} space is {ours}, but the environment's is {theirs}.\n"
                "Use the environment that it was made for, with the same arguments and wrappers."
            )
