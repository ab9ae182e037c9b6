"""The cores and memory that this process may really use."""

import contextlib
import functools
import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def available_cores() -> int:
    """The cores left by the affinity mask and a container's quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if len(limit := _positive_numbers(files)) == 2:
            cores = min(cores, math.ceil(limit[0] / limit[1]))
    return cores


@functools.cache
def total_memory() -> float:
    """Bytes of memory, or infinity where the system doesn't say."""
    limits: list[float] = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        limits += _positive_numbers([file])
    return min(limits)


def _positive_numbers(files: list[str]) -> list[int]:
    # No limit is written as "max" or as -1.
    try:
        words = [word for file in files for word in (CGROUP / file).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words if word.isdigit()]
