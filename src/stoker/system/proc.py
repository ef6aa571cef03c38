"""What the kernel says about processes. Every reading has a harmless value where its file is missing."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import threading
from collections.abc import Iterator
from typing import NamedTuple

VMSTAT = "/proc/vmstat"

FUTEX_CALL = {"x86_64": "202", "aarch64": "98", "riscv64": "98", "ppc64le": "221"}.get(os.uname().machine)


def read_text(*parts: str) -> str:
    """The content of a kernel file, or "" if it is missing or forbidden."""
    try:
        with open(os.path.join(*parts), "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def read_counters(*parts: str) -> dict[str, int]:
    """The ``name value`` lines of a kernel file."""
    rows = (line.split() for line in read_text(*parts).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def list_folder(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def descriptors(pid: int | str = "self") -> Iterator[tuple[int, str]]:
    """Yield each open descriptor of a process, with the path of its file."""
    for name in list_folder(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            yield int(name), os.readlink(f"/proc/{pid}/fd/{name}")


class MappedRange(NamedTuple):
    """A range of a process's addresses that shows a file, or memory that is shared."""

    start: int
    end: int
    writable: bool
    shared: bool
    offset: int
    device: str
    inode: int
    path: str


def mapped_ranges(pid: int | str = "self") -> Iterator[MappedRange]:
    """In the order of their addresses."""
    for line in read_text(f"/proc/{pid}/maps").split("\n")[:-1]:  # A name may hold any other line break.
        span, mode, offset, device, inode, *path = line.split(maxsplit=5)
        if inode != "0" or mode[3] == "s":
            start, end = (int(bound, 16) for bound in span.split("-"))
            writable, shared = mode[1] == "w", mode[3] == "s"
            yield MappedRange(start, end, writable, shared, int(offset, 16), device, int(inode), "".join(path))


def thread_count() -> int:
    return len(list_folder("/proc/self/task")) or threading.active_count()


def spare_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(list_folder("/proc/self/fd"))


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since boot, for cgroup limits too."""
    return read_counters(VMSTAT).get("oom_kill", 0)


def anonymous_memory(pid: int) -> int:
    """Resident bytes backed by no file, those shared with a fork's parent included. Cheap to read, except on gVisor."""
    kibibytes = read_counters(f"/proc/{pid}/status").get("RssAnon")
    if kibibytes is None:
        kibibytes = sum(map(int, re.findall(r"\nAnonymous: +(\d+)", read_text(f"/proc/{pid}/smaps"))))
    return kibibytes << 10


def private_memory(pid: int) -> int:
    """Bytes that this process alone has written, arenas aside. This walks its page tables."""
    sizes = read_counters(f"/proc/{pid}/smaps_rollup")
    if not sizes:
        return max(0, anonymous_memory(pid) - _inherited_memory(pid))
    # Arena pages that the consumer has not mapped count as private too. The others count half in PSS.
    mapped = read_counters(f"/proc/{pid}/status").get("RssShmem", 0)
    arenas = max(0, 2 * sizes.get("Pss_Shmem", 0) - mapped)
    return max(0, min(sizes.get("Private_Dirty", 0) - arenas, sizes.get("Pss_Anon", 1 << 60))) << 10


def _inherited_memory(pid: int) -> int:
    """gVisor does not tell which pages are shared, so a fork is taken to share all that its parent has."""
    fields = stat_fields(pid)
    # auxv holds addresses that exec chooses at random, so only a fork has the same as its parent.
    is_fork = fields and read_text(f"/proc/{pid}/auxv") == read_text(f"/proc/{fields[1]}/auxv")
    return anonymous_memory(int(fields[1])) if is_fork else 0


def stat_fields(pid: int) -> list[str]:
    """The fields of ``/proc/PID/stat`` after the name, which may hold spaces. The first is the state."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def is_stopped(pid: int) -> bool:
    """True if a signal has stopped it. A process that a debugger holds does not count."""
    return stat_fields(pid)[:1] == ["T"]


class Activity(NamedTuple):
    may_be_locked: bool
    """It waits for a lock or a thread. Where the kernel does not tell what it waits for, any sleep counts."""
    cpu_seconds: float
    io_bytes: int


def activity(pid: int) -> Activity:
    fields = stat_fields(pid)
    if not fields:
        return Activity(False, 0.0, 0)
    call = read_text(f"/proc/{pid}/syscall").partition(" ")[0]
    waits_in = read_text(f"/proc/{pid}/wchan")
    kernel_tells = (FUTEX_CALL and call) or waits_in not in ("", "0")
    io = read_counters(f"/proc/{pid}/io")
    return Activity(
        may_be_locked=(call == FUTEX_CALL or "futex" in waits_in) if kernel_tells else fields[0] == "S",
        cpu_seconds=(int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"),
        io_bytes=sum(io.get(name, 0) for name in ("rchar", "char", "wchar")),  # gVisor calls rchar "char".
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
