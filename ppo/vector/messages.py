"""What travels between a worker and its parent."""

import itertools
import mmap
import os
import pickle
import tempfile
from typing import Any

import cloudpickle
import numpy as np

from ppo.vector.tape import Events


def shared_file(size: int) -> int:
    """A descriptor for shared memory. It has no name, so that no kill can leave it behind."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("ppo")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def map_file(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0)


def dumps(message: Any) -> bytes:
    try:
        return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    except Exception:  # the slower pickler also takes lambdas, and classes from a notebook
        return cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def simplify_infos(events: Events) -> None:
    """Turn numpy's float64 into the equal Python float, which pickles many times quicker."""
    for info in itertools.chain(*events.step_infos.values()):
        for key, value in info.items():
            if type(value) is np.float64:
                info[key] = float(value)


def dumps_reply(reply: Any) -> bytes:
    """Like `dumps`, but an info's values that can't be pickled travel as their `repr`."""
    try:
        return dumps(reply)
    except Exception:
        events = reply[-1] if isinstance(reply, tuple) else reply
        if not isinstance(events, Events):
            raise
    for info in itertools.chain(events.infos.values(), *events.step_infos.values()):
        for key, value in info.items():
            try:
                dumps(value)
            except Exception:
                info[key] = repr(value)
    return dumps(reply)
