"""A policy as plain arrays, which can act in a worker that has no torch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from ppo.engines import kernels
from ppo.errors import notice
from ppo.spaces.observations import ObservationLayout
from ppo.vector.tape import Tape


@dataclass
class CompiledActor:
    params: np.ndarray
    layers: np.ndarray
    columns: np.ndarray
    norms: np.ndarray
    observations: ObservationLayout
    portable = True
    memory = None

    def bind(self, tape: Tape, noise: np.ndarray) -> Callable[[int], bool]:
        features = np.empty((tape.num_envs, self.observations.num_features), np.float32)
        step = self._stepper(features, tape.masks, noise, tape.actions, tape.log_probs, tape.values)
        leaves = self.observations.leaves
        is_plain = len(leaves) == 1 and not leaves[0].is_categorical
        plain = tape.obs[0].reshape(tape.length + 1, tape.num_envs, -1)

        def act(t: int) -> bool:
            features[:] = (
                plain[t] if is_plain else self.observations.features([a[t] for a in tape.obs])
            )
            return step(t)

        return act

    def values(self, leaves: list[np.ndarray], steps: Any, envs: Any) -> np.ndarray:
        """The values of a batch of observations, through the same arithmetic as acting."""
        return self._values(self.observations.features(leaves))

    def _values(self, features: np.ndarray) -> np.ndarray:
        rows, width = len(features), self.columns.shape[1]
        masks = np.ones((1, rows, int(self.columns[kernels.CHOICES].sum())), bool)
        noise, actions = np.zeros((2, 1, rows, width), np.float32)
        log_probs, values = np.zeros((2, 1, rows), np.float32)
        self._stepper(features, masks, noise, actions, log_probs, values)(0)
        return values[0]

    def _stepper(self, *arrays: np.ndarray) -> Callable[[int], bool]:
        network = self.params, self.layers, self.columns, self.norms
        row = np.empty(
            self.layers[-1, kernels.WRITES] + 1 + self.layers[-2, kernels.OUTPUTS], np.float32
        )
        return functools.partial(kernels.act, *network, *arrays, row)

    def load(self) -> None:
        """Compile in this process, so that workers find the kernel in the cache."""
        if not kernels.act.signatures:
            with announcing_compilation():
                self._values(np.zeros((1, self.observations.num_features), np.float32))


def announcing_compilation() -> Any:
    """A context that tells the user why it is slow, if numba starts to compile."""
    return numba.core.event.install_listener("numba:compile", _ANNOUNCER)


class _Announcer(numba.core.event.Listener):
    told = False

    def on_start(self, event: Any) -> None:
        if not self.told:
            self.told = True
            notice("Compiling the engine for this machine. It takes some seconds, and is cached.")

    def on_end(self, event: Any) -> None:
        pass


_ANNOUNCER = _Announcer()


def warm_up() -> None:
    """Pay numba's start-up cost. A worker does so while its parent imports torch."""
    kernels.tanh(np.float32(0))
