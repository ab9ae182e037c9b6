"""A run's folder, which one process at a time may write."""

import contextlib
import itertools
from pathlib import Path

import filelock

from ppo.errors import InputError
from ppo.interfaces import EnvSource, PathLike
from ppo.storage.locations import (
    BEST,
    CONFIG,
    CURVE,
    LAST,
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
from ppo.utils.files import PARTIAL

RUN_FILES = CONFIG, METRICS, CURVE, LAST, BEST, SEEDS, STUDY
LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path, created: bool = False) -> None:
        # Absolute, in case the user's code changes the working directory.
        self.name, self.path, self.created = path, path.absolute(), created
        # The system drops the lock when its holder dies, so a killed run leaves no stale one.
        self._lock = filelock.FileLock(self.path / LOCK)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"{path} is in use by another process, which is training.") from None
        except OSError as error:
            raise InputError(f"can't write in {path}: {error.strerror}.") from None
        for name in RUN_FILES:
            for leftover in self.path.glob(f".{name}.*{PARTIAL}"):
                leftover.unlink()

    @classmethod
    def create(cls, out: PathLike | None, env: EnvSource) -> "RunFolder":
        """A folder for a new run: `out`, or the next free one under `checkpoints/`."""
        path = Path(out).expanduser() if out is not None else RUNS / env_label(env)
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
        if out is not None and Path(out).expanduser().resolve() != path.resolve():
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


def resumes_a_set(resume: PathLike | bool, out: PathLike | None) -> bool:
    return bool(resume and (path := _to_resume(resume, out)) and is_set(path))


def _to_resume(resume: PathLike | bool, out: PathLike | None) -> Path | None:
    if resume is True and not out:
        newest = newest_run()
        return newest and with_its_set(newest)
    path = Path((out or "") if isinstance(resume, bool) else resume).expanduser()
    return path.parent if path.name in (LAST, CONFIG, SEEDS, STUDY) else path


def _next_free(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    used = [int(path.name) for path in parent.iterdir() if path.name.isdecimal()]
    for number in itertools.count(max(used, default=-1) + 1):
        with contextlib.suppress(FileExistsError):  # another run may start at the same moment
            (parent / str(number)).mkdir()
            break
    return parent / str(number)
