"""A sparse task, for examples/curiosity.py."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces

PLAN = (
    "###########",
    "#S..#.....#",
    "#...#.....#",
    "#...#..#..#",
    "#......#..#",
    "########..#",
    "#...#.....#",
    "#E..#..####",
    "#.........#",
    "###########",
)
CELLS, WIDTH = "".join(PLAN), len(PLAN[0])
MOVES = -WIDTH, 1, WIDTH, -1
MAX_STEPS = 50


class Maze(gym.Env):
    """Walk from S to E. Arriving pays 1, and nothing else pays anything."""

    def __init__(self) -> None:
        self.observation_space = spaces.Discrete(len(CELLS))
        self.action_space = spaces.Discrete(len(MOVES))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.cell, self.steps = CELLS.index("S"), 0
        return self.cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if CELLS[self.cell + MOVES[action]] != "#":
            self.cell += MOVES[action]
        self.steps += 1
        is_out = CELLS[self.cell] == "E"
        return self.cell, float(is_out), is_out, self.steps >= MAX_STEPS, {}
