"""An exported acting step, which can act in a worker that has no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppo.errors import InputError, RunError, describe
from ppo.spaces.actions import ActionLayout
from ppo.utils.onnx_runtime import session_for
from ppo.vector.buffer import StepBuffer
from ppo.vector.memory import FirstMemory, RolloutMemory

# Beside these, the graph takes the observation's leaves, and returns the policy's extras.
MASK, MEMORY, NOISE = "mask", "memory", "noise"
CHOSEN, NEXT_MEMORY, EXTRA = "chosen", "next memory", "extra "
Arrays = dict[str, np.ndarray]


class Port(NamedTuple):
    """An input or output of the graph, for one block."""

    shape: tuple[int, ...]
    dtype: str


class Draw(NamedTuple):
    """An input that stands for a random operator: a method of NumPy's generator."""

    method: str
    parameters: tuple[float, ...]


@dataclass
class ExportedActor:
    """The graph takes blocks of `rows` environments, and an environment's place never varies.

    So its rounding and its random draws are the same in whichever worker it is.
    """

    model: bytes
    inputs: dict[str, Port]  # the observation's leaves come first
    outputs: dict[str, Port]  # `CHOSEN` is the flat action, its log-prob and the value
    draws: dict[str, Draw]
    seed: int
    actions: ActionLayout
    name: str  # of the policy's method
    first_memory: FirstMemory | None
    portable = True

    def bind(self, buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
        blocks = _Blocks(self, buffer)
        columns = dict(zip(self.inputs, buffer.obs, strict=False)) | {MASK: buffer.masks}
        taken = [
            (blocks.ours(name), steps)
            for name, steps in (columns | {NOISE: noise}).items()
            if name in self.inputs
        ]
        taken += [(blocks.arrays[name], blocks.drawn(name)) for name in self.draws]
        chosen = blocks.ours(CHOSEN)
        kept = [(buffer.actions, chosen[:, :-2])]
        kept += [(buffer.log_probs, chosen[:, -2]), (buffer.values, chosen[:, -1])]
        for name in filter(lambda name: name.startswith(EXTRA), self.outputs):
            buffer.extras[name.removeprefix(EXTRA)] = steps = blocks.history(name)
            kept.append((steps, blocks.ours(name)))
        memory = None if self.first_memory is None else RolloutMemory(self.first_memory, buffer)
        if memory:
            into, out = blocks.ours(MEMORY), blocks.ours(NEXT_MEMORY)

        def act(t: int) -> bool:
            for place, steps in taken:
                place[...] = steps[t]
            if memory:
                into[...] = memory.read(t)
            blocks.run(is_first=not t)
            for steps, result in kept:
                steps[t] = result
            if memory:
                memory.write(t, out)
            self._check(chosen)
            return True

        return act

    def _check(self, chosen: np.ndarray) -> None:
        if not math.isfinite(chosen.sum()) and not (finite := np.isfinite(chosen).all(0)).all():
            name = "a" if not finite[:-2].all() else "v" if finite[-2] else "log_pi_a"
            raise RunError(f"{self.name} returned NaN or infinity in {name}.")
        if (layout := self.actions).mask_size:
            flat = chosen[:, :-2]
            nearest = np.minimum(np.maximum(np.rint(flat), layout.low), layout.high)
            if np.count_nonzero((nearest - flat) * layout.choices):
                raise InputError(f"{self.name} returned an a that is outside {layout.space}.")


class _Blocks:
    """Those that hold a buffer's environments, with arrays that the runtime reads and writes."""

    def __init__(self, actor: ExportedActor, buffer: StepBuffer) -> None:
        self._actor, self._length, rows = actor, buffer.length, actor.outputs[CHOSEN].shape[0]
        first, start = divmod(buffer.first, rows)
        self._numbers = range(first, math.ceil((buffer.first + buffer.num_envs) / rows))
        self._ours = slice(start, start + buffer.num_envs)
        self.arrays: Arrays = {
            name: np.zeros((len(self._numbers), *port.shape), port.dtype)
            for name, port in (actor.inputs | actor.outputs).items()
        }
        self._session = session_for(actor.model)
        self._bindings = [self._binding(k) for k in range(len(self._numbers))]

    def ours(self, name: str) -> np.ndarray:
        return self._rows(name)[self._ours]

    def history(self, name: str) -> np.ndarray:
        return np.zeros((self._length, *self.ours(name).shape), self.arrays[name].dtype)

    def drawn(self, name: str) -> np.ndarray:
        """(steps, blocks, ...)."""
        actor = self._actor
        (method, parameters), index = actor.draws[name], list(actor.draws).index(name)
        size = self._length, *actor.inputs[name].shape
        generators = [np.random.default_rng([actor.seed, index, k]) for k in self._numbers]
        return np.stack([getattr(rng, method)(*parameters, size) for rng in generators], axis=1)

    def run(self, is_first: bool) -> None:
        if is_first:  # other workers' rows need some state that the graph can take
            for name in self._actor.inputs.keys() - self._actor.draws.keys():
                rows, ours = self._rows(name), self._ours
                rows[: ours.start] = rows[ours.stop :] = rows[ours.start]
        try:
            for binding in self._bindings:
                self._session.run_with_iobinding(binding)
        except Exception as error:
            raise RunError(
                f"{self._actor.name} failed in ONNX Runtime: {describe(error):.300}\n"
                "With --compile off, it runs in torch."
            ) from None

    def _rows(self, name: str) -> np.ndarray:
        array = self.arrays[name]
        return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])

    def _binding(self, block: int) -> Any:
        binding = self._session.io_binding()
        for name, array in self.arrays.items():
            bind = binding.bind_input if name in self._actor.inputs else binding.bind_output
            part = array[block, ...]
            bind(name, "cpu", 0, part.dtype, part.shape, part.ctypes.data)
        return binding
