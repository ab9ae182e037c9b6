"""Notice an edit to the stock loss, of which the compiled engine's kernels would know nothing."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from ppo.algorithm import losses
from ppo.algorithm.schedules import Scheduled
from ppo.algorithm.statistics import ValueCorrection
from ppo.engines.base import Batch

Loss = Callable[..., dict[str, Tensor]]
# On the rows below, for the loss whose gradient the kernels hold.
KNOWN_ANSWERS = {
    "policy": 3.5008097,
    "value": 2.0442248,
    "entropy": -0.02333419,
    "scaled": 0.4542722,
}


def edited_loss(loss: Loss) -> str | None:
    """A reason for the torch engine, if `PPO.loss` no longer gives its known answers."""
    is_known = _gives_known_answers(loss, losses.clipped_objective, losses.value_error)
    return None if is_known else "its loss has been edited"


@functools.cache  # by the parts as well, which a notebook may replace at any time
def _gives_known_answers(loss: Loss, *_parts: object) -> bool:
    try:
        found = answers(loss)
    except Exception:  # it needs more than the stock loss does
        return False
    return found.keys() == KNOWN_ANSWERS.keys() and all(
        math.isclose(found[name], known, rel_tol=1e-6) for name, known in KNOWN_ANSWERS.items()
    )


def answers(loss: Loss) -> dict[str, float]:
    """On rows with ratios within and far beyond the clip range, and advantages of either sign."""
    rows = torch.arange(64, dtype=torch.float64, device="cpu")
    new, old, values, old_values, advantages, returns = (
        2 * torch.sin(k * rows) for k in range(1, 7)
    )
    batch = Batch(None, None, old, old_values, advantages, returns, rows, {})
    learner = SimpleNamespace(
        policy=None, scheduled=Scheduled(0, 0.2, 0.01), value_coef=0.5, _value=ValueCorrection()
    )
    terms = loss(learner, batch, {"log_pi_a": new, "v": values, "ent": values.exp()})
    terms["scaled"] = losses.value_error(values, returns, rows[3])
    return {name: float(term) for name, term in terms.items()}
