"""A game like Atari's Pong, on frames so small that a network learns it in minutes."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SIDE, FRAMES, POINTS = 24, 2, 21
LEFT, RIGHT = 1, SIDE - 2  # the columns of the opponent's paddle and of ours
REACH = 2.5  # from a paddle's middle
OUR_SPEED, THEIR_SPEED, STEEPEST = 1.5, 0.7, 1.5
BACKGROUND, PADDLE, BALL = 87, 148, 236
MAX_STEPS = 5000


class SmallPong(gym.Env):
    """A point pays 1 or -1, and 21 end the game. Only the paddle's edge sends a ball steeply enough
    to win one. With the chance `sticky`, the last action is taken in place of the new one.
    """

    def __init__(self, sticky: float = 0.25) -> None:
        self.observation_space = spaces.Box(0, 255, (SIDE, SIDE, FRAMES), np.uint8)
        self.action_space = spaces.Discrete(3)
        self.sticky = sticky

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.ours = self.theirs = SIDE / 2
        self.won = self.lost = self.move = self.steps = 0
        self.frames = np.full((SIDE, SIDE, FRAMES), BACKGROUND, np.uint8)
        self._serve()
        return self._draw(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self.np_random.random() >= self.sticky:
            self.move = int(action) - 1
        self.ours = within(self.ours + OUR_SPEED * self.move, REACH, SIDE - REACH)
        self.theirs += within(self.y - self.theirs, -THEIR_SPEED, THEIR_SPEED)
        point = self._move_ball()
        if point:
            self.won, self.lost = self.won + (point > 0), self.lost + (point < 0)
            self._serve()
        self.steps += 1
        is_over = POINTS in (self.won, self.lost)
        return self._draw(), float(point), is_over, self.steps >= MAX_STEPS, {}

    def _serve(self) -> None:
        self.x, self.y = SIDE // 2, self.np_random.uniform(SIDE / 4, 3 * SIDE / 4)
        self.dx, self.dy = 1, self.np_random.uniform(-0.6, 0.6)

    def _move_ball(self) -> int:
        self.x, self.y = self.x + self.dx, self.y + self.dy
        if not 0 <= self.y < SIDE:
            self.y, self.dy = abs(self.y) if self.y < 0 else 2 * SIDE - self.y - 1e-9, -self.dy
        if self.x in (LEFT, RIGHT):
            offset = self.y - (self.ours if self.x == RIGHT else self.theirs)
            if abs(offset) > REACH:
                return -self.dx
            self.dx, self.dy = -self.dx, STEEPEST * offset / REACH
        return 0

    def _draw(self) -> np.ndarray:
        self.frames = np.roll(self.frames, -1, axis=2)
        frame = self.frames[..., -1]
        frame[:] = BACKGROUND
        for column, middle in ((LEFT - 1, self.theirs), (RIGHT + 1, self.ours)):
            frame[max(0, round(middle - REACH)) : round(middle + REACH), column] = PADDLE
        frame[int(self.y), self.x] = BALL
        return self.frames


def within(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
