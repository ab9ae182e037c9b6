"""Make any policy ready to be fitted to demonstrations, through the parts that it is made of."""

import math

import numpy as np
from torch import Tensor, nn

from ppo.interfaces import Observation, UserCode
from ppo.nn.acting import parts_in
from ppo.nn.distributions import ActionDistribution, log_stds
from ppo.nn.normalizers import ValueNormalizer, holding_updates

# So many rows that the run's own hardly move the statistics under the cloned weights.
SETTLED_COUNT = 10**9


def settle_statistics(policy: UserCode, states: Observation, rows: int) -> None:
    """Fix those of the observations at these. The returns' stay unknown."""
    if not hasattr(policy, "update_normalizers"):
        return
    with holding_updates() as updates:
        policy.update_normalizers(states, np.zeros(rows, np.float32))
    for update in updates:
        if not isinstance(update.statistics, ValueNormalizer):
            update.submit()
            update.statistics.count.fill_(SETTLED_COUNT)


def fix_noise(policy: nn.Module, std: float) -> list[nn.Parameter]:
    """Set its standard deviations, and return the weights that are to be fitted: all others."""
    fixed = log_stds(policy)
    for log_std in fixed:
        log_std.data.fill_(math.log(std))
    return [p for p in policy.parameters() if p.requires_grad and not any(p is x for x in fixed)]


def cloning_targets(policy: nn.Module, actions: Tensor) -> Tensor:
    """The flat actions to fit by likelihood, so that the likeliest come to be `actions`."""
    found = parts_in(policy, ActionDistribution)
    if len(found) != 1 or found[0].layout.width != actions.shape[1]:
        return actions
    return found[0]._cloning_targets(actions)  # noqa: SLF001
