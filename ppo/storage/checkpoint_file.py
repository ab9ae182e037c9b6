"""A checkpoint's content to and from its file. It needs no torch, unlike the policy in it."""

import contextlib
from pathlib import Path

from ppo.errors import InputError
from ppo.interfaces import State
from ppo.storage.archive import FORMAT_VERSION, is_archive, read_archive, write_archive
from ppo.storage.loaders import CONVERTERS
from ppo.storage.locations import CHECKPOINT, LAST, kept_policies
from ppo.storage.migrate import lifted_checkpoint
from ppo.storage.own_runs import is_own_run


def write_checkpoint(path: Path, content: State) -> None:
    write_archive(path, CHECKPOINT, content, FORMAT_VERSION)


def read_checkpoint(path: Path) -> State:
    """In today's form, with `is_own` for a run that this user has trained there.

    The policy in another tool's file is read as if it were a checkpoint.
    """
    convert = CONVERTERS.get(path.suffix.lower())
    if convert and not is_archive(path):  # `save` writes a checkpoint under any name
        return convert(path) | {"is_own": False}
    try:
        content = read_archive(path, CHECKPOINT)
    except InputError as error:
        if path.name == LAST and (other := intact_policy(path.parent)):
            raise InputError(f"{error}\n{other} is intact: name that file.") from None
        raise
    is_own = is_own_run(path.parent, content)
    try:
        return lifted_checkpoint(content) | {"is_own": is_own}
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is corrupt: it doesn't describe a policy ({error}).") from None


def intact_policy(folder: Path) -> Path | None:
    """The best policy of a run, or else the latest of the others, that can still be read."""
    for file in kept_policies(folder):
        with contextlib.suppress(InputError):
            read_archive(file, CHECKPOINT)
            return file
    return None
