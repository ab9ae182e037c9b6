"""Distributions over sequences of actions, which the cross-entropy method narrows."""

import numpy as np

from ppo.spaces.actions import ActionLayout

FIRST_STD = 1.0  # in half-ranges: the best actions are often at a bound
# Neighboring steps are alike in a good plan, and independent draws would cancel out.
CORRELATION = 0.7


class Gaussians:
    """Over Box actions. A plan is (H, size) means, with -1 and 1 for the bounds."""

    def __init__(self, layout: ActionLayout, plan: np.ndarray) -> None:
        self.layout, self.plan, self.std = layout, plan, np.full(plan.shape, FIRST_STD)
        # An integer box is planned as numbers, and rounded.
        self.center = np.where(layout.choices, (layout.low + layout.high) / 2, layout.offset)
        self.scale = np.where(layout.choices, layout.choices / 2, layout.scale)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """(count, H, width) actions in the space. The first is the plan itself."""
        noise = rng.standard_normal((len(self.plan), count, self.plan.shape[1]))
        for t in range(1, len(noise)):
            noise[t] = CORRELATION * noise[t - 1] + (1 - CORRELATION**2) ** 0.5 * noise[t]
        noise[:, : int(count > 1)] = 0
        return self._actions(self.plan + self.std * noise.swapaxes(0, 1))

    def draw_evenly(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._actions(rng.uniform(-1, 1, (count, *self.plan.shape)))

    def refit(self, elites: np.ndarray, smoothing: float) -> None:
        scaled = (elites - self.center) / self.scale
        self.plan = smoothing * self.plan + (1 - smoothing) * scaled.mean(axis=0)
        self.std = smoothing * self.std + (1 - smoothing) * scaled.std(axis=0)

    def _actions(self, scaled: np.ndarray) -> np.ndarray:
        actions = np.clip(self.center + self.scale * scaled, self.layout.low, self.layout.high)
        return np.where(self.layout.whole, np.rint(actions), actions)


class Categoricals:
    """Over Discrete actions. A plan is (H, choices): probabilities less those of an even choice."""

    def __init__(self, layout: ActionLayout, plan: np.ndarray) -> None:
        # Halved, so that a plan that was sure a step ago can still change.
        self.plan, self.start, self.even = plan / 2, int(layout.low[0]), 1 / plan.shape[1]

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        thresholds = (self.plan + self.even).cumsum(axis=1)[:, :-1]
        chosen = (rng.random((count, len(self.plan), 1)) >= thresholds).sum(axis=2)
        chosen[: int(count > 1 and self.plan.any())] = self.plan.argmax(axis=1)
        return self.start + chosen[..., None]

    def draw_evenly(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.start + rng.integers(self.plan.shape[1], size=(count, len(self.plan), 1))

    def refit(self, elites: np.ndarray, smoothing: float) -> None:
        shares = (elites - self.start == np.arange(self.plan.shape[1])).mean(axis=0)
        self.plan = smoothing * self.plan + (1 - smoothing) * (shares - self.even)
