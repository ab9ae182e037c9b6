"""A run's folder, which one process at a time may write."""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from ppo.errors import InputError, RunError, notice
from ppo.interfaces import EnvSource, PathLike
from ppo.storage.locations import (
    BEST,
    CONFIG,
    CURVE,
    LAST,
    LAUNCHES,
    METRICS,
    RUNS,
    SEEDS,
    STUDY,
    env_label,
    is_set,
    newest_run,
    no_such_run,
    with_its_set,
)
from ppo.utils.files import PARTIAL, expand_path

RUN_FILES = CONFIG, METRICS, CURVE, LAST, BEST, SEEDS, STUDY, LAUNCHES
LOCK = ".lock"
NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL  # as on some clusters


class RunFolder:
    def __init__(self, path: Path, created: bool = False) -> None:
        # Absolute, in case the user's code changes the working directory.
        self.name, self._path, self.created = path, path.absolute(), created
        # The system drops the lock when its holder dies, so a killed run leaves no stale one.
        self._lock = filelock.FileLock(self._path / LOCK)
        try:
            self._acquire()
            # It tells this folder from a later one of the same name. Windows can't move one in use.
            self._handle = os.open(path, os.O_RDONLY) if os.name == "posix" else None
        except filelock.Timeout:
            raise InputError(f"{path} is in use by another process, which is training.") from None
        except OSError as error:
            raise InputError(f"can't write in {path}: {error.strerror}.") from None
        for leftover in self._path.glob(f".*{PARTIAL}"):
            if leftover.name[1:].startswith((*RUN_FILES, "step-", "source-", "events.out.")):
                leftover.unlink()

    @property
    def path(self) -> Path:
        self.check()
        return self._path

    def is_in_place(self) -> bool:
        """False once it is deleted or moved. Another may have taken its name."""
        try:
            return self._handle is None or os.path.samestat(
                os.stat(self._path), os.fstat(self._handle)
            )
        except OSError:
            return False

    def check(self) -> None:
        if not self.is_in_place():
            raise FileNotFoundError(errno.ENOENT, "the run's folder was deleted or moved")

    def holds(self, name: str) -> bool:
        return self.is_in_place() and os.path.isfile(self._path / name)

    @classmethod
    def create(cls, out: PathLike | None, env: EnvSource) -> "RunFolder":
        """A folder for a new run: `out`, or the next free one under `checkpoints/`."""
        path = expand_path(out) if out is not None else RUNS / env_label(env)
        try:
            if out is None:
                return cls(_next_free(path), created=True)
            created = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"can't make the folder {path}: {error.strerror}.") from None
        folder = cls(path, created)
        if taken := [name for name in RUN_FILES if (path / name).exists()]:
            folder.close()
            raise InputError(
                f"{path} already holds a run ({taken[0]}), which is never overwritten.\n"
                f"Continue it with --resume {path}, or choose another --out."
            )
        return folder

    @classmethod
    def reopen(cls, resume: PathLike | bool, out: PathLike | None) -> "RunFolder":
        """The folder of an earlier run. `resume=True` means `out`, or else the newest run."""
        if (path := _to_resume(resume, out)) is None:
            raise InputError(f"there is no run under {RUNS}/ to resume.")
        if not path.exists():
            raise no_such_run(path)
        if not ((path / CONFIG).is_file() or (path / LAST).is_file()):
            inside = newest_run(path)
            hint = f"Did you mean {inside}?" if inside else "For a policy alone, use --init-from."
            raise InputError(f"{path} is not a run's folder. {hint}")
        if out is not None and expand_path(out).resolve() != path.resolve():
            raise InputError(
                "a resumed run stays in its folder: leave --out out, or copy it first."
            )
        return cls(path)

    def discard(self) -> None:
        """Remove a new run that failed before it learned anything."""
        with contextlib.suppress(OSError):
            for name in RUN_FILES:
                (self.path / name).unlink(missing_ok=True)
            self.close()
            (self.path / LOCK).unlink(missing_ok=True)
            if self.created:
                self.path.rmdir()

    def close(self) -> None:
        self._lock.release()
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None

    def _acquire(self) -> None:
        try:
            self._lock.acquire(timeout=0)
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in NO_LOCKS:
                raise
            notice(f"warning: {self.name} can't be locked here: start no other run in it.")


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"can't write in {folder}: {error.strerror}.") from error


def resumes_a_set(resume: PathLike | bool, out: PathLike | None) -> bool:
    return bool(resume and (path := _to_resume(resume, out)) and is_set(path))


def _to_resume(resume: PathLike | bool, out: PathLike | None) -> Path | None:
    if resume is True and not out:
        newest = newest_run()
        return newest and with_its_set(newest)
    path = expand_path((out or "") if isinstance(resume, bool) else resume)
    return path.parent if path.name in (LAST, CONFIG, SEEDS, STUDY) else path


def _next_free(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    used = [int(path.name) for path in parent.iterdir() if path.name.isdecimal()]
    for number in itertools.count(max(used, default=-1) + 1):
        with contextlib.suppress(FileExistsError):  # another run may start at the same moment
            (parent / str(number)).mkdir()
            break
    return parent / str(number)
