"""A game for two, in which one agent must remember what the other has signalled."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

ByAgent = dict[str, Any]


class Whisper:
    """The speaker sees a secret bit, and says one of two words. The listener hears it once.

    After `delay` steps of silence the listener guesses, and both earn 1 if it is right. So a policy
    with no memory earns 0.5, as does any if the listener is `deaf`.
    """

    metadata: ClassVar[ByAgent] = {}
    possible_agents: ClassVar[list[str]] = ["speaker", "listener"]

    def __init__(self, delay: int = 2, deaf: bool = False) -> None:
        self.delay, self.deaf, self.rng = delay, deaf, np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space:
        """The secret or the word as -1 or 1, else 0; and whether the guess is due."""
        return spaces.Box(-1, 1, (2,))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: object = None) -> tuple[ByAgent, ByAgent]:
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        self.secret = int(self.rng.integers(2))
        return self._observe(2 * self.secret - 1, 0), self._for_all({})

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        heard = 2 * int(actions["speaker"]) - 1 if self.time == 0 and not self.deaf else 0
        is_over = self.time == self.delay + 1
        reward = float(is_over and actions["listener"] == self.secret)
        self.time, self.agents = self.time + 1, [] if is_over else self.agents
        return self._observe(0, heard), *map(self._for_all, (reward, is_over, False, {}))

    def close(self) -> None:
        pass

    def _observe(self, secret: int, word: int) -> ByAgent:
        is_due = self.time == self.delay + 1
        return {
            "speaker": np.array([secret, is_due], np.float32),
            "listener": np.array([word, is_due], np.float32),
        }

    def _for_all(self, value: object) -> ByAgent:
        return dict.fromkeys(self.possible_agents, value)
