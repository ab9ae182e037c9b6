"""What a run has set on a simulator, which is taken back while the simulator scores the policy."""

import contextlib
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from ppo.interfaces import EnvSource
from ppo.vector.buffer import copy_of
from ppo.vector.making.simulators import holder_of


class Attributes:
    """Here a value is a list of one, and an empty list where there is no such attribute."""

    def __init__(self, env: EnvSource) -> None:
        self._env = env
        self.first: dict[str, list[object]] = {}  # of those that were set: as the run found them

    def set(self, name: str, value: object) -> None:
        if name not in self.first:
            self.first[name] = _copies(self._read(name))
        self._write(name, [value])

    def take_as_first(self) -> None:
        self.first = {name: _copies(self._read(name)) for name in self.first}

    @contextlib.contextmanager
    def as_at_first(self) -> Iterator[None]:
        attributes = dict(self.first)
        # ManiSkill's episodes are played out, as its own PPO scores them. Cut at the goal, a
        # quick success would earn less than a slow failure.
        if self._read("ignore_terminations"):
            attributes["ignore_terminations"] = [True]
        with contextlib.ExitStack() as stack:
            for name, values in attributes.items():
                stack.callback(self._write, name, self._read(name))
                self._write(name, _copies(values))
            yield

    def _read(self, name: str) -> list[object]:
        if (holder := holder_of(self._env, name)) is None:
            return []
        values = [getattr(holder, name)]
        # A property's setter may write into the very tensor that its getter gave.
        is_property = isinstance(getattr(type(holder), name, None), property)
        return _copies(values) if is_property else values

    def _write(self, name: str, values: list[object]) -> None:
        holder = holder_of(self._env, name)
        if values:
            setattr(holder or self._env, name, values[0])
        elif holder is not None:
            delattr(holder, name)


def _copies(values: list[object]) -> list[object]:
    """A simulator changes its tensors in place."""
    return [copy_of(x) if isinstance(x, Tensor | np.ndarray) else x for x in values]
