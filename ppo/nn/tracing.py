"""What a policy's code must do differently while it is traced into a graph."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution

_IS_TRACING = ContextVar("is tracing", default=False)


def may_read(values: Tensor) -> bool:
    """Whether code may branch on them: a GPU would be waited for, and a trace would fix them."""
    return values.is_cpu and not torch.compiler.is_compiling() and not _IS_TRACING.get()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Inside, torch's distributions don't check their arguments, which they do by branching."""
    try:  # the switch can't be read, but it can be tried
        Bernoulli(torch.tensor(2.0, device="cpu"))
        validates = False
    except ValueError:
        validates = True
    Distribution.set_default_validate_args(False)
    token = _IS_TRACING.set(True)
    try:
        yield
    finally:
        _IS_TRACING.reset(token)
        Distribution.set_default_validate_args(validates)


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Torch's exporter warns of its own internals, and of packages that nothing here needs."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
