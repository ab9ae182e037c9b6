"""The processes that train one policy together. `runs/ranks.py` has the group of several."""

import contextlib
from typing import TYPE_CHECKING, TypeVar

from ppo.utils.machine import available_cores

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class ProcessGroup:
    """One process alone. Every rank must make the same calls in the same order."""

    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        """Each rank's value, on all of them."""
        return [value]

    def gather_at_first(self, value: T) -> list[T]:
        """Each rank's value on rank 0, and nothing elsewhere."""
        return [value]

    def share(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def mean(self, numbers: dict[str, float]) -> dict[str, float]:
        """The mean of each number over the ranks. One that a rank lacks is zero there."""
        each = self.gather(numbers)
        return {name: sum(one.get(name, 0) for one in each) / len(each) for name in numbers}

    def add_up(self, tensor: "Tensor") -> None:
        """Replace a tensor with its sum over the ranks."""

    def waiting_for_all(self) -> contextlib.AbstractContextManager[None]:
        """Ranks leave the block together, however long one of them works in it."""
        return contextlib.nullcontext()

    def cores(self) -> int:
        """This rank's share of its machine."""
        return available_cores()

    def device(self, name: str) -> str:
        return name
