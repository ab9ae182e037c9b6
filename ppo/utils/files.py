"""Users' paths, and writing a file so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from ppo.errors import InputError

PARTIAL = ".partial"


def expand_path(path: str | os.PathLike[str]) -> Path:
    """The path, with a home folder in place of a leading `~` or `~user`."""
    try:
        return Path(path) if os.fspath(path).startswith(".") else Path(path).expanduser()
    except RuntimeError:
        raise InputError(
            f"can't find the home folder {Path(path).parts[0]} in {path}. Give the full path, "
            f"or write ./{path} if the name really starts with ~."
        ) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is written and synced."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink(missing_ok=True)
    # The new name is safe from a power cut only once the folder is synced, where that can be done.
    with contextlib.suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def output_file(
    out: str | os.PathLike[str], suffixes: Collection[str], flag: str = "--out"
) -> Path:
    """The path of a file to write, whose name says its format."""
    path = expand_path(out)
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{flag} needs a name that ends in {' or '.join(suffixes)}, not {out!s}.")
    check_writable(path)
    return path


def check_writable(path: Path) -> None:
    """Make a file's folder, and refuse now what would otherwise fail after the work."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"can't make the folder {path.parent}: {error.strerror}.") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"can't write {path}.")
