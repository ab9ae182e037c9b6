"""The cores and memory that this process may really use."""

import contextlib
import ctypes
import functools
import math
import os
import platform
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT = 2**25  # bytes of one block, which is all that glibc allows
MOST_KEPT = 2**28  # of all blocks together
_shares: list[int] = []


def limit_cores(cores: int) -> None:
    """For a process that shares the machine with others like it."""
    _shares.append(cores)


def available_cores() -> int:
    """The cores left by the affinity mask and the quota of a container or a scheduler's job."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if len(limit := _positive_numbers(folder, files)) == 2:
                cores = min(cores, math.ceil(limit[0] / limit[1]))
    return min([cores, *_shares])


@functools.cache
def total_memory() -> float:
    """Bytes of memory, or infinity where the system doesn't say."""
    limits: list[float] = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for folder in _cgroups("memory"):
        for file in ("memory.max", "memory.limit_in_bytes"):
            limits += _positive_numbers(folder, [file])
    return min(limits)


def keep_freed_memory() -> None:
    """Glibc would hand back a gradient step's memory, and have to fault it in for the next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, MOST_KEPT)


def release_freed_memory() -> None:
    """Glibc keeps what lies between blocks in use, as much of a compiler's garbage does."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _cgroups(controller: str) -> set[Path]:
    """The folders of this process's groups and all their ancestors, each of which may limit it."""
    folders = {CGROUP, CGROUP / controller}
    with contextlib.suppress(OSError):
        for line in os.fsdecode(MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            # Version 1 has a tree for each controller. Version 2 has one, and names none.
            if not controllers or controller in controllers.split(","):
                root, group = CGROUP / controller if controllers else CGROUP, Path(path.lstrip("/"))
                folders.update(root / part for part in (group, *group.parents))
    return folders


def _positive_numbers(folder: Path, files: list[str]) -> list[int]:
    # No limit is written as "max" or as -1.
    try:
        words = [word for file in files for word in (folder / file).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words if word.isdigit()]
