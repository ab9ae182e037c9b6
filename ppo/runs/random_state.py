"""The global generators, on which a user's policy, learner or callback may draw."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from ppo.interfaces import State
from ppo.utils.seeds import derive_seed


def seed_globals(seed: int | None, *numbers: int) -> None:
    random.seed(derive_seed(seed, "global random", *numbers))
    np.random.seed(derive_seed(seed, "global numpy", *numbers))
    torch.manual_seed(derive_seed(seed, "global torch", *numbers))


def get_random_state() -> State:
    version, words, spare = random.getstate()
    return {
        "random": [version, np.array(words), spare],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
    }


def set_random_state(state: State) -> None:
    version, words, spare = state["random"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.tensor(state["torch"]))


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    before = get_random_state()
    try:
        yield
    finally:
        set_random_state(before)
