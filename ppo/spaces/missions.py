"""MiniGrid's missions, which are sentences from a template, as categories."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ppo.errors import InputError

MOST_MISSIONS = 10_000


class Missions(spaces.Discrete):
    """A policy gets the index of a sentence. An observation may hold either."""

    def __init__(self, sentences: Sequence[str]) -> None:
        super().__init__(len(sentences))
        self.sentences = list(sentences)
        self._indices = {sentence: index for index, sentence in enumerate(sentences)}

    def indices(self, value: Any, name: str) -> Any:
        """Of one sentence or a batch of them."""
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            return [self.indices(one, name) for one in value]
        if isinstance(value, str) and value not in self._indices:
            raise InputError(f"{value!r:.60} as {name}, which is none of its space's missions")
        return self._indices[value] if isinstance(value, str) else value

    def __repr__(self) -> str:
        return f"Missions({self.n}, such as {self.sentences[0]!r})"


def sentences_of(space: Any) -> list[str]:
    """All that a `MissionSpace` holds. BabyAI's subclass takes any text, and so has none."""
    if type(space).__name__ != "MissionSpace":
        return []
    placeholders = space.ordered_placeholders or []
    if math.prod(map(len, placeholders)) > MOST_MISSIONS:
        return []
    return sorted(set(itertools.starmap(space.mission_func, itertools.product(*placeholders))))
