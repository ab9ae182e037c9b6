"""Make the numbers that change between updates inputs of a compiled step, and not its constants."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from ppo.algorithm.schedules import Scheduled
from ppo.algorithm.statistics import ValueCorrection
from ppo.interfaces import Numbers


@contextlib.contextmanager
def as_tensors(learner: Any, value: ValueCorrection, first_seen: Numbers) -> Iterator[None]:
    """The stock loss's numbers are tensors inside. So is any other float that has changed.

    One that never changes stays a float, on which a subclass's loss is free to branch.
    """
    own, scheduled = vars(learner), learner.scheduled
    stock = learner.value_coef, value.offset, value.variance
    floats = {name: number for name, number in own.items() if isinstance(number, float)}
    changed = [name for name, x in floats.items() if first_seen.setdefault(name, float(x)) != x]
    own |= {name: torch.tensor(floats[name], dtype=torch.float64) for name in changed}
    tensors = _tensors(*stock, *scheduled)
    own["value_coef"], value.offset, value.variance = tensors[:3]
    own["scheduled"] = Scheduled(*tensors[3:])
    try:
        yield
    finally:
        own |= {name: float(own[name]) for name in changed}  # the loss may have set them
        own["value_coef"], value.offset, value.variance = stock
        own["scheduled"] = scheduled


@functools.lru_cache(1)
def _tensors(*numbers: float) -> list[Any]:
    return [torch.tensor(float(number)) for number in numbers]
