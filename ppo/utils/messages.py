"""How messages travel between a process and its child."""

import contextlib
import copyreg
import io
import pickle
from dataclasses import dataclass
from typing import IO

import cloudpickle
import numpy as np

from ppo.errors import InputError, describe

HEADER_BYTES = 8


@dataclass
class Channel:
    """Pickled messages, both ways. An empty one says that no more will come."""

    source: IO[bytes]
    sink: IO[bytes]

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # the other end's death shows when its answer is read
            self.sink.write(len(message).to_bytes(HEADER_BYTES) + message)
            self.sink.flush()

    def receive(self) -> bytes:
        """The next message. Raises EOFError once the other end has finished or died."""
        with contextlib.suppress(OSError):
            size = int.from_bytes(self.source.read(HEADER_BYTES))
            if size and len(message := self.source.read(size)) == size:
                return message
        raise EOFError

    def close(self) -> None:
        with contextlib.suppress(OSError), self.source:
            self.sink.close()


class _Pickler(pickle.Pickler):
    """Infos are full of numpy's scalars, whose own way to pickle is several times slower."""

    dispatch_table = copyreg.dispatch_table | dict.fromkeys(
        [np.float64, np.float32], lambda x: (type(x), (float(x),))
    )


def dumps(message: object) -> bytes:
    try:
        _Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
        return stream.getvalue()
    except Exception:  # the slower pickler also takes lambdas, and classes from a notebook
        return cloudpickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def dumps_by_value(message: object, refusal: str, advice: str) -> bytes:
    """For messages with the user's objects, which another process may be unable to import."""
    try:
        return cloudpickle.dumps(message)
    except Exception as error:
        raise InputError(f"{refusal}: {describe(error)}.\n{advice}") from None
