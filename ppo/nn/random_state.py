"""The global generators, on which a simulator or a user's own code may draw."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from ppo.interfaces import State
from ppo.utils.seeds import borrowing_globals, derive_seed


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
        "cuda": [torch.cuda.get_rng_state(gpu).numpy() for gpu in _gpus()],
    }


def set_random_state(state: State) -> None:
    version, words, spare = state["random"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.tensor(state["torch"]))
    for gpu, saved in zip(_gpus(), state.get("cuda", []), strict=False):
        torch.cuda.set_rng_state(torch.tensor(saved), gpu)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    with borrowing_globals():
        before = get_random_state()
    try:
        yield
    finally:
        with borrowing_globals():
            set_random_state(before)


@contextlib.contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """Inside, the generators follow from `seed`. Afterwards they go on from where they were."""
    with keeping_random_state():
        with borrowing_globals():
            random.seed(derive_seed(seed, "own random"))
            np.random.seed(derive_seed(seed, "own numpy"))
            # Not `torch.manual_seed`, which also leaves a seed for a GPU that is yet to start.
            torch.default_generator.manual_seed(derive_seed(seed, "own torch"))
            if _gpus():
                torch.cuda.manual_seed_all(derive_seed(seed, "own torch"))
        yield


def _gpus() -> range:
    """None until CUDA is in use, since asking for a generator's state would start it."""
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
