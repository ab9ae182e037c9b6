"""The floor under a policy's noise, which is higher where noise costs nothing."""

from ppo.algorithm.rollout import Rollout
from ppo.utils.process_group import ProcessGroup


def punishes(rollout: Rollout, ranks: ProcessGroup) -> bool:
    """Whether a step had a negative reward or ended its episode, as noisy steps may."""
    is_costly = ((rollout.rewards < 0) | rollout.terminations) & rollout.valid
    return any(ranks.gather(bool(is_costly.any())))


def noise_floor(min_std: float | None, free_std: float, progress: float) -> float:
    """It falls from `free_std` to `min_std` over the run. Zero is no floor."""
    least = min_std or 0.0
    return least + max(0.0, free_std - least) * (1 - progress)
