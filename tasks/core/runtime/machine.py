"""The processor, and the cores and memory that a container's or a job's limits leave of it."""

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    limits = [*_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for (limit,) in limits)])


def processor() -> str:
    """Name the CPU's architecture and instruction set, which decide how kernels round."""
    sets = {"AVX512": {"avx512vl", "avx512bw", "avx512dq"}, "AVX2": {"avx2"}, "SVE256": {"sve"}}
    best = next((name for name, flags in sets.items() if flags <= cpu_flags()), "DEFAULT")
    return f"{platform.machine()} {os.environ.get('ATEN_CPU_CAPABILITY', best).upper()}"


@cache
def cpu_flags() -> frozenset[str]:
    """Return the instruction sets that Linux lists for the CPU, or none on another system."""
    with suppress(OSError), open("/proc/cpuinfo") as file:
        for line in file:
            if found := re.match(r"(?:flags|Features)\s*:(.*)", line):
                return frozenset(found[1].split())
    return frozenset()


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each of this process's cgroups that sets a limit."""
    for group in _groups(controller):
        with suppress(OSError, ValueError):  # the other version of cgroups, or "max"
            numbers = [int(n) for file in files for n in (group / file).read_text().split()]
            if numbers[0] > 0:
                yield numbers


def _groups(controller: str) -> set[Path]:
    """Return the folders of this process's cgroups and their parents.

    A container may see only its own group, at the top.
    """
    groups = {_CGROUPS, _CGROUPS / controller}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = PurePath(path.lstrip("/"))
                top = _CGROUPS / controller if controllers else _CGROUPS
                groups |= {top / part for part in (group, *group.parents)}
    return groups
