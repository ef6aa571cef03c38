"""How many cores and how much memory this process may use."""

from __future__ import annotations

import os
from typing import NamedTuple

from stoker.system import cgroups, proc


class MemoryBudget(NamedTuple):
    """Bytes, by the tightest of the machine and the process's cgroups."""

    limit: int
    available: int
    """What can still be allocated without swapping. File cache counts as free, shared memory as used."""


def allowed_cpus() -> frozenset[int]:
    """The numbers of the CPUs on which the calling thread may run."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_cores(root: str = "/") -> float:
    """The cores that affinity and cgroup quotas allow: a quota may give a fraction, even less than 1."""
    return float(min([len(allowed_cpus()), *(cores for cores, _ in cgroups.cpu_quotas(root))]))


def usable_workers() -> int:
    return max(1, round(usable_cores()))


def local_world_size() -> int:
    """As torchrun sets it."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(ranks)) if ranks.isdecimal() else 1


def memory_budget(root: str = "/") -> MemoryBudget:
    """Read the memory limit and what is left of it now. ``root`` holds ``proc`` and ``sys``."""
    total, available = _machine_memory(root)
    limit = total
    for group_limit, used in cgroups.memory_limits(total, root):
        limit = min(limit, group_limit)
        available = min(available, group_limit - used)
    return MemoryBudget(limit, max(0, available))


def _machine_memory(root: str) -> tuple[int, int]:
    kilobytes = proc.read_counters(root, "proc/meminfo")
    if "MemTotal" in kilobytes and "MemAvailable" in kilobytes:
        return kilobytes["MemTotal"] * 1024, kilobytes["MemAvailable"] * 1024
    import psutil  # Slow to import, and needed only where there is no /proc.

    memory = psutil.virtual_memory()
    return memory.total, memory.available
