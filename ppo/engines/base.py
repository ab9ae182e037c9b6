"""What the learner hands to an engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from torch import Tensor

from ppo.interfaces import Action, Observation
from ppo.utils.nested import map_leaves

# Turns one rank's flat gradient into that of all ranks, in place.
Pool = Callable[[Tensor], None]
Metrics = dict[str, Tensor]


@dataclass
class Batch:
    """Rows of a rollout, ready to learn from. Each tensor's first axis is the rows."""

    states: Observation
    actions: Action
    log_probs_old: Tensor
    values_old: Tensor
    advantages: Tensor  # standardized over the whole rollout
    returns: Tensor
    rows: Tensor  # their indices in the rollout
    extras: dict[str, Tensor]  # their rows of `rollout.extras`
    masks: Tensor | None = None
    memory: Tensor | None = None
    starts: Tensor | None = None  # the rows that begin a sequence

    def __getitem__(self, rows: Tensor) -> "Batch":
        return Batch(**map_leaves(lambda tensor: tensor[rows], vars(self)))

    def select(self, rows: Tensor) -> "Batch":
        """As indexing does, but only for a vector of indices, and several times quicker."""
        return Batch(**map_leaves(lambda tensor: tensor.index_select(0, rows), vars(self)))


class Loss(Protocol):
    def __call__(self, batch: Batch, checked: bool = True) -> tuple[Tensor, Metrics]:
        """Unless it is `checked`, it reads no tensor's value, and so can be compiled."""


class Objective(Protocol):
    """What an update minimizes: as a function for autograd, and as numbers for the kernels."""

    learner: Any  # whose code and modules `loss` runs
    clip: float
    value_coef: float
    entropy_coef: float
    max_grad_norm: float
    minibatch_size: int
    value_offset: float  # taken off the returns, since it is added to the values in one step

    @property
    def loss(self) -> Loss: ...

    def explain(self, batch: Batch) -> NoReturn:
        """Raise, for a batch whose gradient isn't finite."""
