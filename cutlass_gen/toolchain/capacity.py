"""How many compilers this machine can run at once."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from cutlass_gen.core.checks import whole_number

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _groups() -> Iterator[Path]:
    """This process's control groups and their ancestors, any of which may set a limit."""
    yield from (CGROUP, CGROUP / "cpu", CGROUP / "memory")
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            own = Path(name.lstrip("/"))
            yield from (CGROUP / controllers / group for group in (own, *own.parents))


def _limits(*names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each group that has them and sets a limit."""
    for group in _groups():
        with contextlib.suppress(OSError, ValueError):
            numbers = [int(word) for name in names for word in (group / name).read_text().split()]
            if numbers and min(numbers) > 0:
                yield numbers


def usable_cores() -> int:
    quotas = (*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([len(os.sched_getaffinity(0)), *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """A container's or a batch job's limit does not show in the machine's free memory."""
    limits = (*_limits("memory.max"), *_limits("memory.high"), *_limits("memory.limit_in_bytes"))
    own = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(limit - own for (limit,) in limits)]))


def check_jobs(requested: object) -> None:
    if requested is not None:
        whole_number("jobs", requested, 1, 4096)


def parallel_jobs(requested: int | None, memory_each: int) -> int:
    return max(1, min(requested or usable_cores(), usable_memory() // memory_each))


class MemoryBudget:
    """Lets compiles of very different sizes share the machine. One that is larger than all of it runs alone."""

    def __init__(self) -> None:
        self._total = usable_memory()
        self._reserved = 0
        self._released = threading.Condition()

    @contextlib.contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        with self._released:
            self._released.wait_for(lambda: self._reserved == 0 or self._reserved + size <= self._total)
            self._reserved += size
        try:
            yield
        finally:
            with self._released:
                self._reserved -= size
                self._released.notify_all()
