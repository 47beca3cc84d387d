"""How many compilers this machine can run at once."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _numbers(*names: str) -> list[int]:
    """The numbers in these cgroup files; none if a file is missing or says that there is no limit."""
    try:
        numbers = [int(word) for name in names for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cores


def usable_memory() -> int:
    """A container's limit does not show in the machine's free memory."""
    limits = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    own = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(limit - own for limit in limits)]))


def parallel_jobs(requested: int | None, memory_each: int) -> int:
    return max(1, min(requested or usable_cores(), usable_memory() // memory_each))
