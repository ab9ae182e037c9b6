"""Change torch's global state for a while."""

import contextlib
from collections.abc import Iterator

import torch

from ppo.utils.seeds import borrowing_globals


@contextlib.contextmanager
def torch_threads(most: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, most))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For making weights. Orthogonal ones would round differently for each number of threads."""
    with borrowing_globals(), torch.random.fork_rng(devices=[]), torch_threads(1):
        torch.default_generator.manual_seed(seed)
        yield
