"""The seams between the parts, and names for the values that really can be anything.

This module lies beneath the types that its protocols pass, so those are parameters.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:  # a worker never imports torch
    from torch import Tensor

PathLike: TypeAlias = str | os.PathLike[str]
Observation: TypeAlias = Any  # one or a batch, in the structure of its space
Action: TypeAlias = Any  # likewise
Array: TypeAlias = Any  # NumPy's, or a tensor where the environment steps on tensors
Info: TypeAlias = dict[Any, Any]  # what an environment returns beside a step
State: TypeAlias = dict[str, Any]  # arrays and plain data, as a checkpoint holds them
Settings: TypeAlias = dict[str, Any]  # by name; each has the type that `Config` gives it
EnvSource: TypeAlias = Any  # a name, class, function or spec, or environments already made
UserCode: TypeAlias = Any  # a class, function or object of the user's, or `file.py:Name`
Schedule: TypeAlias = float | Callable[[float], float]  # a function is of progress, from 0 to 1
Numbers: TypeAlias = dict[str, float]  # metrics, by name

BufferT = TypeVar("BufferT", contravariant=True)
RolloutT = TypeVar("RolloutT", contravariant=True)
BatchT = TypeVar("BatchT", contravariant=True)


class Policy(Protocol):
    """What collecting and learning ask of a network."""

    def act(self, states: Observation, actions: Action = None) -> Mapping[str, Any]:
        """Sample actions, or score those given: `a`, and (rows,) `log_pi_a`, `ent` and `v`."""


class Stateful(Protocol):
    """What a checkpoint keeps, so that a resumed run goes on as an unbroken one."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> object: ...


class Learner(Stateful, Protocol[RolloutT]):
    """What the training loop asks of `PPO`, or of whatever stands in its place."""

    policy: Any  # a `Policy`, and a torch module

    @property
    def engine(self) -> str: ...

    def update(self, rollout: RolloutT, progress: float) -> Numbers:
        """Learn from a rollout, whole or not at all."""


class Engine(Stateful, Protocol[BatchT]):
    """The arithmetic of gradient steps. Its state is Adam's by parameter, alike for all engines."""

    def updating(self, batch: BatchT, objective: Any) -> AbstractContextManager[None]:
        """The steps taken inside count only if all goes well; an exception undoes them."""

    def step(self, rows: "Tensor", lr: float, pool: Callable[["Tensor"], None] | None) -> None:
        """One step on these rows. `pool` turns this rank's flat gradient into that of all ranks."""

    def values(self) -> "Tensor":
        """Of every row of the batch, under the weights as they are now."""

    def retarget(self, advantages: "Tensor", returns: "Tensor", value_offset: float) -> None:
        """Replace these of the batch, for the steps to come."""

    def totals(self) -> Numbers:
        """The metrics, each summed over the steps of this update so far."""

    def is_healthy(self, rows: "Tensor") -> bool:
        """Whether the weights, and the loss that they give on these rows, are finite."""


class Actor(Protocol[BufferT]):
    """A policy as the stepping loop sees it."""

    portable: bool  # whether it acts on NumPy's arrays without torch, and so may go to workers

    def bind(self, buffer: BufferT, noise: np.ndarray) -> Callable[[int], bool]:
        """A function of t that fills in the buffer's actions, log-probs and values at t.

        It returns False if the state, or the action that it led to, is unusable.
        """


class Critic(Protocol[BufferT]):
    """What a rollout asks of its actor once the steps are taken."""

    portable: bool

    def values(
        self, leaves: list[Array], buffer: BufferT, steps: np.ndarray, envs: np.ndarray
    ) -> Array:
        """The values of the observations that followed these steps of these environments."""


class Accelerator(Protocol):
    """What may replay an environment's step as a CUDA graph."""

    @property
    def is_on(self) -> bool: ...

    def caller(self, step: str, device: Any, owner: object = None) -> Callable[..., Any]:
        """Stands for `operator.call` during one rollout. The step runs the code of `owner`."""
