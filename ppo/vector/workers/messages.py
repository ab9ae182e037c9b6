"""What travels between a worker and its parent."""

import copyreg
import io
import itertools
import mmap
import os
import pickle
import tempfile
from typing import Any

import cloudpickle
import numpy as np

from ppo.errors import InputError, describe
from ppo.vector.buffer import Events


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


class _Pickler(pickle.Pickler):
    """Infos are full of numpy's scalars, whose own way to pickle is several times slower."""

    dispatch_table = copyreg.dispatch_table | dict.fromkeys(
        [np.float64, np.float32], lambda x: (type(x), (float(x),))
    )


def dumps(message: Any) -> bytes:
    try:
        _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
        return buffer.getvalue()
    except Exception:  # the slower pickler also takes lambdas, and classes from a notebook
        return cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def dumps_by_value(message: Any, refusal: str, advice: str) -> bytes:
    """For messages with the user's objects, which another process may be unable to import."""
    try:
        return cloudpickle.dumps(message)
    except Exception as error:
        raise InputError(f"{refusal}: {describe(error)}.\n{advice}") from None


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
