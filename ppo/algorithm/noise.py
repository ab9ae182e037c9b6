"""The floor under a policy's noise, which is higher where noise costs nothing."""

import math

from ppo.algorithm.rollout import Rollout
from ppo.config.settings import parse_argument
from ppo.errors import notice_once
from ppo.interfaces import UserCode
from ppo.nn.distributions import log_stds
from ppo.utils.process_group import ProcessGroup


def keep_noise_up(learner: UserCode, was_punished: bool, progress: float) -> None:
    """After an update. A frozen `log_std` stays as it is."""
    least = parse_argument("min_std", learner.min_std)
    free = parse_argument("free_std", learner.free_std)
    if not (floor := noise_floor(least, 0.0 if was_punished else free, progress)):
        return
    if not (found := log_stds(learner.policy)):
        notice_once("warning: min_std has no effect, nor has free_std: the policy has no log_std.")
    for log_std in found:
        if log_std.requires_grad:
            log_std.data.clamp_(min=math.log(floor))


def punishes(rollout: Rollout, ranks: ProcessGroup) -> bool:
    """Whether a step had a negative reward or ended its episode, as noisy steps may."""
    is_costly = ((rollout.rewards < 0) | rollout.terminations) & rollout.valid
    return any(ranks.gather(bool(is_costly.any())))


def noise_floor(min_std: float | None, free_std: float, progress: float) -> float:
    """It falls from `free_std` to `min_std` over the run. Zero is no floor."""
    least = min_std or 0.0
    return least + max(0.0, free_std - least) * (1 - progress)
