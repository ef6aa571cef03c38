"""How hard processes, disks and the CPU quota are pressed. Every reading is empty where the kernel does not tell."""

from __future__ import annotations

import os
from typing import NamedTuple

from stoker.system import cgroups
from stoker.system.proc import descriptors, list_folder, read_counters, read_text, stat_fields

NVIDIA_DEVICES = "/dev/nvidia"

_BUSY_SHARE = 0.25
"""Of the busiest thread's time. Pools that were started and never used stay far below it."""


class Usage(NamedTuple):
    user: float = 0.0
    kernel: float = 0.0
    threads: int = 0
    resident: int = 0


class Throttling(NamedTuple):
    quota: float
    periods: int
    throttled: int


class Disk(NamedTuple):
    reads: int
    read_seconds: float
    busy_seconds: float
    queued_seconds: float


def usage(pid: int) -> Usage:
    """CPU seconds since the process began, and its threads and resident bytes now. Cheap to read."""
    fields = stat_fields(pid)
    if len(fields) < 22:
        return Usage()
    tick, page = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
    return Usage(int(fields[11]) / tick, int(fields[12]) / tick, int(fields[17]), int(fields[21]) * page)


def thread_times(folder: str = "/proc/thread-self") -> tuple[float, float]:
    """Seconds that a thread has run, and has waited for a core."""
    fields = read_text(folder, "schedstat").split()
    return (int(fields[0]) * 1e-9, int(fields[1]) * 1e-9) if fields else (0.0, 0.0)


def busy_threads(pid: int) -> int:
    """How many of a process's threads have done a real part of its work."""
    times = [thread_times(f"/proc/{pid}/task/{name}")[0] for name in list_folder(f"/proc/{pid}/task")]
    least = _BUSY_SHARE * max(times, default=0)
    return sum(each > least for each in times)


def has_gpu_open(pid: int) -> bool:
    """A process cannot hold a GPU context without this, and asking NVML costs far more."""
    return any(path.startswith(NVIDIA_DEVICES) for _, path in descriptors(pid))


def throttling(root: str = "/") -> Throttling | None:
    """Of the cgroup with the tightest quota, since it was made."""
    quota, directory = min(cgroups.cpu_quotas(root), default=(0.0, ""))
    counts = read_counters(directory, "cpu.stat") if directory else {}
    return Throttling(quota, counts["nr_periods"], counts.get("nr_throttled", 0)) if "nr_periods" in counts else None


def disks(root: str = "/") -> dict[str, Disk]:
    rows = (line.split() for line in read_text(root, "proc/diskstats").splitlines())
    return {
        row[2]: Disk(int(row[3]), int(row[6]) / 1e3, int(row[12]) / 1e3, int(row[13]) / 1e3)
        for row in rows
        if len(row) >= 14 and row[3] != "0"
    }


def shared_memory_space(root: str = "/") -> tuple[int, int] | None:
    """The size of ``/dev/shm``, and what is free of it."""
    try:
        info = os.statvfs(os.path.join(root, "dev/shm"))
    except OSError:
        return None
    return info.f_blocks * info.f_frsize, info.f_bavail * info.f_frsize
