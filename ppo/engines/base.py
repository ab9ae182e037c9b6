"""What the learner hands to an engine, and what it asks of one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

ADAM_EPSILON = 1e-5
# The order of an engine's running totals.
METRICS = "policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "grad_norm"
# Turns one rank's flat gradient into that of all ranks, in place.
Pool = Callable[[Tensor], None]


class Objective(NamedTuple):
    clip: float
    value_coef: float
    entropy_coef: float
    max_grad_norm: float


@dataclass
class Batch:
    """A rollout's rows, ready to learn from."""

    states: Any
    actions: Any
    log_probs: Tensor
    advantages: np.ndarray
    returns: np.ndarray
    masks: Tensor | None = None
    memory: Tensor | None = None
    starts: Tensor | None = None  # the rows that begin a sequence


class Engine(Protocol):
    def updating(self, batch: Batch, objective: Objective) -> AbstractContextManager[None]:
        """The steps taken inside count only if all goes well; an exception undoes them."""

    def step(self, indices: Tensor, lr: float, pool: Pool | None = None) -> None:
        """One gradient step on these rows."""

    def totals(self) -> np.ndarray:
        """`METRICS`, each summed over the steps of this update so far."""

    def is_healthy(self, indices: Tensor) -> bool:
        """Whether the weights, and the loss that they give on these rows, are finite."""

    def state(self) -> dict[str, Any]:
        """Adam's (step, first moment, second moment) by parameter name, alike for both engines."""

    def restore(self, state: dict[str, Any]) -> None: ...
