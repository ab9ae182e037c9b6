"""Make the numbers that change between updates inputs of a compiled step, and not its constants."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ppo.algorithm.objective import Objective
from ppo.algorithm.schedules import Scheduled
from ppo.interfaces import Numbers


class Variables:
    """Made for one update. Inside each of its contexts, some of the loss's floats are tensors."""

    def __init__(self, objective: Objective, first_seen: Numbers, device: torch.device) -> None:
        learner = objective.learner
        self._value: Any = objective.value
        self._own, self._first_seen = vars(learner), first_seen
        self._offset = torch.zeros((), device=device)
        self._variance = torch.tensor(float(self._value.variance))
        self._stock = {
            "value_coef": torch.tensor(float(learner.value_coef)),
            "scheduled": Scheduled._make(torch.tensor(float(x)) for x in learner.scheduled),
        }

    @contextlib.contextmanager
    def for_a_graph(self) -> Iterator[None]:
        """It lasts for one update, in which only recomputed advantages move a number."""
        offset = self._value.offset
        vars(self._value).update(offset=self._offset.fill_(offset))
        try:
            yield
        finally:
            self._value.offset = offset

    @contextlib.contextmanager
    def for_compiling(self) -> Iterator[None]:
        """Those of the stock loss, and any other that has changed since it was first seen.

        One that never changes stays a float, on which a subclass's loss is free to branch.
        """
        own, value = self._own, self._value
        floats = {name: x for name, x in own.items() if isinstance(x, float)}
        changed = [k for k, x in floats.items() if self._first_seen.setdefault(k, float(x)) != x]
        stock, numbers = {name: own[name] for name in self._stock}, (value.offset, value.variance)
        own |= {name: torch.tensor(floats[name], dtype=torch.float64) for name in changed}
        own |= self._stock
        vars(value).update(offset=self._offset.fill_(value.offset), variance=self._variance)
        try:
            yield
        finally:
            # The loss may set them. Otherwise the same objects return, so no change is seen.
            now = {name: float(own[name]) for name in changed}
            own |= {name: floats[name] if x == floats[name] else x for name, x in now.items()}
            own |= stock
            value.offset, value.variance = numbers
