"""A file that a run adds to, and that anyone may delete, cut or save again meanwhile."""

import os
from pathlib import Path

from ppo.utils.files import write_atomically


class GrowingFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._left: tuple[int, ...] | None = None

    def is_as_left(self) -> bool:
        """Whether the last write succeeded, and nothing has touched the file since."""
        try:
            return _stamp(self.path.stat()) == self._left
        except OSError:
            return False

    def replace(self, data: bytes) -> None:
        self._left = None
        write_atomically(self.path, data)
        self._left = _stamp(self.path.stat())

    def append(self, data: bytes, sync: bool = False) -> None:
        self._left = None
        with self.path.open("r+b") as file:  # "a" would make a headless file in a lost one's place
            file.seek(0, os.SEEK_END)
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
            self._left = _stamp(os.fstat(file.fileno()))


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
