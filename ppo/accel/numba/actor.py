"""A policy as plain arrays, which can act in a worker that has no torch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ppo.accel.numba.kernels import acting
from ppo.accel.numba.kernels.jit import announcing_compilation
from ppo.accel.numba.kernels.network import activations_size, tanh
from ppo.accel.numba.kernels.table import (
    ACTION_HEAD,
    VALUE_HEAD,
    feeding,
    is_apart,
)
from ppo.vector.buffer import StepBuffer, rows_of


@dataclass
class CompiledActor:
    params: np.ndarray
    layers: np.ndarray
    columns: np.ndarray
    norms: np.ndarray
    # From leaves to features. None for a single Box, since a layout is slow to send to workers.
    encode: Callable[[list[np.ndarray]], np.ndarray] | None
    portable = True

    @property
    def num_features(self) -> int:
        return int(self.norms.shape[1]) - 1  # the last column is the value's

    def bind(self, buffer: StepBuffer, noise: np.ndarray) -> Callable[[int], bool]:
        self.params = aligned(self.params)  # here, since it may have come in a pickle
        features = buffer.obs[0].reshape(buffer.length + 1, buffer.num_envs, -1)
        is_float = not self.encode and features.dtype == np.float32
        if not (is_ready := is_float and features.flags.c_contiguous):
            features = np.empty((1, buffer.num_envs, self.num_features), np.float32)
        arrays = features, buffer.masks, noise, buffer.actions, buffer.log_probs, buffer.values
        network = self.params, feeding(self.layers, ACTION_HEAD), self.columns, self.norms
        step = functools.partial(acting.act, *network, *arrays, self._scratch())
        # A separate critic runs once, at the end. Between steps, its weights would push the
        # environments out of the processor's cache.
        critic_at = buffer.length - 1 if is_apart(self.layers) else None

        def act(t: int) -> bool:
            if not is_ready:
                features[0] = self._features([leaf[t] for leaf in buffer.obs])
            is_usable: bool = step(t)
            if t == critic_at:
                values = self.values([rows_of(leaf[:-1]) for leaf in buffer.obs])
                buffer.values[:] = values.reshape(buffer.values.shape)
            return is_usable

        return act

    def values(self, leaves: list[np.ndarray], *_: object) -> np.ndarray:
        """The values of a batch of observations, through the same arithmetic as acting."""
        return self._values(np.array(self._features(leaves), np.float32, order="C"))

    def load(self) -> None:
        """Compile in this process, so that workers find the kernel in the cache."""
        if not acting.act.signatures:
            with announcing_compilation():
                self._values(np.zeros((1, self.num_features), np.float32))

    def _features(self, leaves: list[np.ndarray]) -> np.ndarray:
        if self.encode:
            return self.encode(leaves)
        return leaves[0].reshape(-1, self.num_features)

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
        return aligned_zeros(1, activations_size(self.layers))[0]


def aligned_zeros(rows: int, width: int) -> np.ndarray:
    """Float32 rows of at least `width`, each at the start of a cache line, which is quicker."""
    width += -width % 16
    flat = np.zeros(rows * width + 15, np.float32)
    start = -flat.ctypes.data % 64 // 4
    return flat[start : start + rows * width].reshape(rows, width)


def aligned(values: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(1, len(values))[0, : len(values)]
    copy[:] = values
    return copy


def warm_up() -> None:
    """Pay numba's start-up cost. A worker does so while its parent imports torch."""
    tanh(np.float32(0))
