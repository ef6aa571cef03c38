"""What the kernel says about processes. Every reading has a harmless value where /proc is missing."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import NamedTuple

from stoker.system.cgroups import read_counters, read_text

VMSTAT = "/proc/vmstat"

_FUTEX_CALL = {"x86_64": "202", "aarch64": "98", "riscv64": "98", "ppc64le": "221"}


def thread_count() -> int:
    try:
        return len(os.listdir("/proc/self/task"))
    except OSError:
        return threading.active_count()


def spare_descriptors() -> int:
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with contextlib.suppress(OSError):
        limit -= len(os.listdir("/proc/self/fd"))
    return limit


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since boot, for cgroup limits too."""
    return read_counters(VMSTAT).get("oom_kill", 0)


def anonymous_memory(pid: int) -> int:
    """Resident bytes backed by no file, those shared with a fork's parent included. Cheap to read."""
    return read_counters(f"/proc/{pid}/status").get("RssAnon", 0) << 10


def private_memory(pid: int) -> int:
    """Bytes that this process alone has written, arenas aside. This walks its page tables."""
    sizes = read_counters(f"/proc/{pid}/smaps_rollup")
    # Arena pages that the consumer has not mapped count as private too. The others count half in PSS.
    mapped = read_counters(f"/proc/{pid}/status").get("RssShmem", 0)
    arenas = max(0, 2 * sizes.get("Pss_Shmem", 0) - mapped)
    return max(0, min(sizes.get("Private_Dirty", 0) - arenas, sizes.get("Pss_Anon", 1 << 60))) << 10


def stat_fields(pid: int) -> list[str]:
    """Those after the name, which may hold spaces. The first is the state."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def is_stopped(pid: int) -> bool:
    """By a signal, that is. A process that a debugger holds does not count."""
    return stat_fields(pid)[:1] == ["T"]


class Activity(NamedTuple):
    on_futex: bool
    cpu_seconds: float
    io_bytes: int


def activity(pid: int) -> Activity:
    fields = stat_fields(pid)
    if not fields:
        return Activity(False, 0.0, 0)
    call = read_text(f"/proc/{pid}/syscall").partition(" ")[0]
    io = read_counters(f"/proc/{pid}/io")
    return Activity(
        on_futex=call == _FUTEX_CALL.get(os.uname().machine) or "futex" in read_text(f"/proc/{pid}/wchan"),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"),
        io_bytes=io.get("rchar", 0) + io.get("wchar", 0),
    )


class RunQueueClock:
    """Seconds that the thread which made this has spent ready to run but without a core."""

    def __init__(self) -> None:
        try:
            self._fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        except OSError:
            self._fd = -1

    def read(self) -> float:
        return int(os.pread(self._fd, 80, 0).split()[1]) * 1e-9 if self._fd >= 0 else 0.0

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
