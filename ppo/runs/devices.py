"""What `--device auto` stands for."""

import itertools

from ppo.config.settings import Config
from ppo.utils.process_group import ProcessGroup
from ppo.vector.parallel import parallelEnv

# A smaller network waits on Python and not on arithmetic, and the CPU's kernels are far ahead.
WEIGHTS_FOR_A_GPU = 1_000_000


def fastest(device: str) -> str:
    """For work that a GPU always suits, such as a simulator's that lets its caller choose."""
    if device != "auto":
        return device
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def device_for(config: Config, envs: parallelEnv, ranks: ProcessGroup) -> str:
    if config.device != "auto":
        return config.device
    if envs.stepper.on_tensors:
        own = envs.stepper.device
        # Plain "cuda" gives each rank its own GPU.
        return "cuda" if own in ("cuda:0", ranks.device("cuda")) else own
    has_image = envs.stepper.env_info.observations.has_image
    is_large = count_weights(layer_sizes(config, envs)) >= WEIGHTS_FOR_A_GPU
    return fastest("auto") if has_image or is_large else "cpu"


def layer_sizes(config: Config, envs: parallelEnv) -> list[int]:
    """Of the stock network: the actor's, and then those of a critic of its own."""
    observations, actions = envs.stepper.env_info.observations, envs.stepper.env_info.actions
    sizes = [observations.num_features, *config.hidden, actions.num_outputs]
    if config.separate_critic or config.critic_only or config.critic_hidden is not None:
        sizes += [observations.num_features, *(config.critic_hidden or config.hidden), 1]
    return sizes


def count_weights(sizes: list[int]) -> int:
    return sum(a * b for a, b in itertools.pairwise(sizes))
