"""The arrays that a parent and its workers both map: those of one step, and those of a rollout."""

import mmap
import os
import pickle
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ppo.interfaces import Actor
from ppo.utils.processes import dumps
from ppo.vector.buffer import Events, StepBuffer, arrays_in, buffer_bytes, padded_bytes
from ppo.vector.stepper import Stepper


def shared_step(stepper: Stepper, file: int, is_new: bool = False) -> StepBuffer:
    """One step of all the environments. Its actions keep all the digits that a user gave them."""
    specs = stepper.specs(1, stepper.total_envs, np.float64)
    if is_new:
        os.ftruncate(file, buffer_bytes(specs))
    buffer = StepBuffer(arrays_in(mmap.mmap(file, 0), specs))
    if is_new:
        buffer.masks[:] = True
    return buffer


class Ran(NamedTuple):
    """What a worker's rollout holds beside the shared arrays."""

    events: Events
    memory: np.ndarray | None
    memories: list[np.ndarray]
    extras: dict[str, np.ndarray]
    step_seconds: list[float]
    seconds: float

    @classmethod
    def of(cls, buffer: StepBuffer, seconds: float) -> "Ran":
        policys = buffer.memory, buffer.memories, buffer.extras
        return cls(buffer.events, *policys, buffer.step_seconds, seconds)


class SharedRollout:
    """The parent's side. The file holds the pickled actor, and then a buffer for each worker."""

    def __init__(
        self,
        stepper: Stepper,
        file: int,
        buffer: StepBuffer,
        actor: Actor[StepBuffer],
        parts: Sequence[slice],
    ) -> None:
        self._file, self._buffer, self._parts, pickled = file, buffer, parts, dumps(actor)
        specs = [stepper.specs(buffer.length, envs.stop - envs.start) for envs in parts]
        first = padded_bytes((len(pickled),), np.uint8)
        self.offsets = list(accumulate(map(buffer_bytes, specs), initial=first))
        os.ftruncate(file, 0)  # so that it starts as zeros
        os.ftruncate(file, self.offsets[-1])
        memory = mmap.mmap(file, 0)
        memory.write(pickled)
        self._arrays = [arrays_in(memory, *pair) for pair in zip(specs, self.offsets, strict=False)]
        for arrays, envs in zip(self._arrays, parts, strict=True):
            arrays[len(buffer.obs)][:] = True  # the masks
            for shared, states in zip(arrays, buffer.states, strict=False):
                shared[0] = states[0, envs]

    def take_parts(self, replies: Sequence[Ran | None]) -> None:
        """From the last, so that the file shrinks as the buffer fills. None is a lost worker's."""
        for envs, ran in reversed([*zip(self._parts, replies, strict=True)]):
            arrays = self._arrays.pop()
            if ran:
                for mine, theirs in zip(self._buffer.arrays, arrays, strict=True):
                    mine[:, envs] = theirs
                _take_the_rest(self._buffer, ran, envs)
            os.ftruncate(self._file, self.offsets[len(self._arrays)])
            os.ftruncate(self._file, self.offsets[-1])  # to read past the end would be fatal


def open_part(
    group: Stepper, file: int, offset: int, length: int
) -> tuple[Actor[StepBuffer], StepBuffer]:
    """A worker's side. The buffer is gone once the parent has the reply."""
    memory = mmap.mmap(file, 0)
    arrays = arrays_in(memory, group.specs(length, group.num_envs), offset)
    return pickle.loads(memory), StepBuffer(arrays, group.first)


def _take_the_rest(buffer: StepBuffer, ran: Ran, envs: slice) -> None:
    def widened(steps: np.ndarray) -> np.ndarray:
        return np.zeros((len(steps), buffer.num_envs, *steps.shape[2:]), steps.dtype)

    buffer.events.merge(ran.events, 0, envs.start)
    buffer.extras = buffer.extras or {name: widened(x) for name, x in ran.extras.items()}
    buffer.memories = buffer.memories or list(map(widened, ran.memories))
    mine, theirs = ([*one.memories, *one.extras.values()] for one in (buffer, ran))
    for whole, part in zip(mine, theirs, strict=True):
        whole[:, envs] = part
    if ran.memory is not None:
        if buffer.memory is None:
            buffer.memory = widened(ran.memory[None])[0]
        buffer.memory[envs] = ran.memory
