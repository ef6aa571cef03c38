"""Resident memory: a process tree's, and this process's own, cheap enough to read after every line of a script."""

from __future__ import annotations

import contextlib
import os
import re

import psutil

_FIELDS = re.compile(rb"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+) kB\nRssAnon:.*\nRssFile:\s*(\d+)")
_WORTH_A_RESET_KIB = 256


class Resident:
    """Pages of files are left out: the system takes them back when it needs to."""

    def __init__(self) -> None:
        self._status = _open("/proc/self/status", os.O_RDONLY)
        self._reset = _open("/proc/self/clear_refs", os.O_WRONLY)
        self._mark = 0
        self.read()

    def read(self) -> tuple[int, int]:
        """Bytes now, and the most since the last reading. It lowers the kernel's high-water mark to do so."""
        found = _FIELDS.search(os.pread(self._status, 1 << 14, 0)) if self._status >= 0 else None
        if found is None:
            return (size := psutil.Process().memory_info().rss), size
        mark, total, files = map(int, found.groups())
        passed = mark - total if mark > self._mark else 0
        self._mark = mark
        if mark - total > _WORTH_A_RESET_KIB:
            with contextlib.suppress(OSError):
                os.write(self._reset, b"5")
                self._mark = total
        return (total - files) << 10, (total - files + passed) << 10

    def close(self) -> None:
        for fd in (self._status, self._reset):
            with contextlib.suppress(OSError):
                os.close(fd)
        self._status = self._reset = -1


def of_tree(pid: int | None) -> int:
    """PSS, since RSS counts a shared page once for each worker. Where there is none, private memory."""
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.uss)
    return total


def _open(path: str, flags: int) -> int:
    try:
        return os.open(path, flags)
    except OSError:
        return -1
