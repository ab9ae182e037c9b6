"""Refuse at once what can't fit in memory."""

from ppo.errors import InputError
from ppo.utils.machine import total_memory
from ppo.vector.buffer import buffer_bytes
from ppo.vector.stepper import BaseStepper, EnvInfo

# Beside the buffer, a row has its noise, advantage, return, index and the like.
BYTES_BESIDE_BUFFER = 100


def check_rollout_fits(stepper: BaseStepper, length: int) -> None:
    check_rollout_size(stepper.env_info, stepper.num_envs, length)


def check_rollout_size(env_info: EnvInfo, num_envs: int, length: int) -> None:
    observations, actions = env_info.observations, env_info.actions
    rows = length * num_envs
    # The features are held as float32 twice, and as float64 for their statistics.
    needed = buffer_bytes(observations, actions, length, num_envs)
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
