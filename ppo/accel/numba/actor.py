"""A policy as plain arrays, which can act in a worker that has no torch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ppo.accel.numba.kernels import acting
from ppo.accel.numba.kernels.jit import announcing_compilation
from ppo.accel.numba.kernels.network import CHUNK, tanh
from ppo.accel.numba.kernels.table import (
    ACTION_HEAD,
    OUTPUTS,
    VALUE_HEAD,
    WRITES,
    feeding,
    is_apart,
)
from ppo.spaces.observations import ObservationLayout
from ppo.vector.buffer import StepBuffer


@dataclass
class CompiledActor:
    params: np.ndarray
    layers: np.ndarray
    columns: np.ndarray
    norms: np.ndarray
    observations: ObservationLayout
    portable = True

    def bind(self, buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
        self.params = aligned(self.params)  # here, since it may have come in a pickle
        leaves, width = self.observations.leaves, self.observations.num_features
        is_plain = len(leaves) == 1 and not leaves[0].is_categorical
        plain = buffer.obs[0].reshape(buffer.length + 1, buffer.num_envs, -1)
        is_ready = is_plain and plain.dtype == np.float32 and plain.flags.c_contiguous
        features = plain if is_ready else np.empty((1, buffer.num_envs, width), np.float32)
        arrays = features, buffer.masks, noise, buffer.actions, buffer.log_probs, buffer.values
        network = self.params, feeding(self.layers, ACTION_HEAD), self.columns, self.norms
        step = functools.partial(acting.act, *network, *arrays, self._scratch())
        # A separate critic runs once, at the end. Between steps, its weights would push the
        # environments out of the processor's cache.
        critic_at = buffer.length - 1 if is_apart(self.layers) else None

        def act(t: int) -> bool:
            if not is_ready:
                features[0] = (
                    plain[t] if is_plain else self.observations.features([a[t] for a in buffer.obs])
                )
            is_usable = step(t)
            if t == critic_at:
                rows = [array[:-1].reshape(-1, *array.shape[2:]) for array in buffer.obs]
                buffer.values[:] = self.values(rows).reshape(buffer.values.shape)
            return is_usable

        return act

    def values(self, leaves: list[np.ndarray], *_: object) -> np.ndarray:
        """The values of a batch of observations, through the same arithmetic as acting."""
        return self._values(self.observations.features(leaves))

    def load(self) -> None:
        """Compile in this process, so that workers find the kernel in the cache."""
        if not acting.act.signatures:
            with announcing_compilation():
                self._values(np.zeros((1, self.observations.num_features), np.float32))

    def _values(self, features: np.ndarray) -> np.ndarray:
        nothing = np.zeros((0, 0, 0), np.float32)  # with no action columns, nothing is sampled
        log_probs, values = np.zeros((2, 1, len(features)), np.float32)
        network = (
            self.params,
            feeding(self.layers, VALUE_HEAD),
            self.columns[:, :0].copy(),
            self.norms,
        )
        arrays = features[None], nothing.astype(bool), nothing, nothing, log_probs, values
        acting.act(*network, *arrays, self._scratch(), 0)
        return values[0]

    def _scratch(self) -> np.ndarray:
        activations = CHUNK * (self.layers[VALUE_HEAD, WRITES] + 1)
        return aligned_zeros(1, activations + self.layers[ACTION_HEAD, OUTPUTS])[0]


def aligned_zeros(rows: int, width: int) -> np.ndarray:
    """Float32 rows of at least `width`, each at the start of a cache line, which is quicker."""
    width += -width % 16
    room = np.zeros(rows * width + 15, np.float32)
    start = -room.ctypes.data % 64 // 4
    return room[start : start + rows * width].reshape(rows, width)


def aligned(values: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(1, len(values))[0, : len(values)]
    copy[:] = values
    return copy


def warm_up() -> None:
    """Pay numba's start-up cost. A worker does so while its parent imports torch."""
    tanh(np.float32(0))
