"""What is known of an environment once it is built, and whether its rollouts fit in memory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ppo.errors import InputError
from ppo.interfaces import Info, State
from ppo.spaces.actions import ActionLayout
from ppo.spaces.observations import ObservationLayout
from ppo.spaces.padded import Limits
from ppo.spaces.serial import outline
from ppo.utils.machine import total_memory
from ppo.vector.buffer import array_specs, buffer_bytes
from ppo.vector.masks import masked_actions

# Beside the buffer, a row has its noise, advantage, return, index and the like.
BYTES_BESIDE_BUFFER = 100
AGENT = "agent"  # the key of a shared observation that says whose it is


class EnvInfo(NamedTuple):
    observations: ObservationLayout
    actions: ActionLayout
    metadata: Info
    render_mode: str | None
    time_limit: int | None
    wrappers_learn: bool = False  # whether `wrapper_state` has anything to give
    raw_atari_frames: bool = False  # single screens, neither shrunk nor stacked
    agents: State | None = None  # of a PettingZoo environment: its `Roster`, as plain data
    privileged_keys: tuple[str, ...] = ()  # of the observation: what a real robot can't sense


def agent_leaf(shared: ObservationLayout) -> int:
    return [leaf.path for leaf in shared.leaves].index((AGENT,))


def info_of(
    env: gym.Env | VectorEnv,
    observations: gym.Space,
    actions: gym.Space,
    limit: int | None,
    limits: Limits | None = None,
    first_mask: Callable[[], object] = lambda: None,
) -> EnvInfo:
    seen = ObservationLayout(observations, limits)
    layouts = seen, masked_actions(seen, actions, first_mask)
    return EnvInfo(*layouts, dict(env.metadata), getattr(env, "render_mode", None), limit)


def agreed(infos: Sequence[EnvInfo]) -> EnvInfo:
    """What holds for all the copies, once it is clear that they have the same spaces."""
    first = infos[0]
    for other in infos[1:]:
        for ours, theirs, bounds in (
            (first.observations.space, other.observations.space, False),
            (first.actions.space, other.actions.space, True),
        ):
            if outline(ours, bounds=bounds) != outline(theirs, bounds=bounds):
                raise InputError(
                    f"the copies of the environment differ: one has {ours} and another {theirs}.\n"
                    "Give them all the same spaces."
                )
    limits = [info.time_limit for info in infos if info.time_limit is not None]
    return first._replace(
        time_limit=max(limits) if len(limits) == len(infos) else None,
        wrappers_learn=any(info.wrappers_learn for info in infos),
        raw_atari_frames=any(info.raw_atari_frames for info in infos),
    )


def check_rollout_size(env_info: EnvInfo, num_envs: int, length: int) -> None:
    observations, actions = env_info.observations, env_info.actions
    rows = length * num_envs
    # The features are held as float32 twice, and as float64 for their statistics.
    needed = buffer_bytes(array_specs(observations, actions, length, num_envs))
    needed += rows * (16 * observations.num_features + BYTES_BESIDE_BUFFER)
    check_memory(
        needed,
        f"a rollout of {length:,} steps in {num_envs:,} environments",
        "--rollout-length or --num-envs",
    )


def check_memory(needed: int, what: str, flags: str) -> None:
    if needed > total_memory():
        raise InputError(
            f"{what} needs {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{total_memory() / 1e9:,.1f} GB.\nLower {flags}."
        )
