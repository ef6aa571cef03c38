"""This process's open and mapped files."""

from __future__ import annotations

import bisect
import contextlib
import fcntl
import functools
import os
import stat
from typing import NamedTuple

from stoker.system import proc, shm

GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/accel", "/dev/dxg")
IN_MEMORY = ("/proc/", "/dev/shm/")
"""Files here are on no disk, and no other machine has them."""


class OpenFile(NamedTuple):
    fd: int
    identity: tuple[int, int]
    flags: int
    offset: int


def read_only_files() -> list[OpenFile]:
    """Regular files open for reading alone, with their offsets at this moment."""
    found = []
    for fd in map(int, proc.list_folder("/proc/self/fd")):
        with contextlib.suppress(OSError):
            info, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
            if stat.S_ISREG(info.st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
                found.append(OpenFile(fd, (info.st_dev, info.st_ino), flags, os.lseek(fd, 0, os.SEEK_CUR)))
    return found


def unshare_offsets(files: list[OpenFile]) -> None:
    """Give this process an offset of its own in each file. A fork shares one with all its relatives."""
    for file in files:
        with contextlib.suppress(OSError):
            info = os.fstat(file.fd)
            if (info.st_dev, info.st_ino) == file.identity:
                fresh = os.open(f"/proc/self/fd/{file.fd}", file.flags & ~os.O_NOFOLLOW)
                os.lseek(fresh, file.offset, os.SEEK_SET)
                os.dup2(fresh, file.fd, inheritable=os.get_inheritable(file.fd))
                os.close(fresh)


def blank(fd: int) -> None:
    """Point a descriptor at /dev/null. Closing it would let its owner write to whatever takes the number."""
    null = os.open(os.devnull, os.O_RDWR)
    if null != fd:
        os.dup2(null, fd)
        os.close(null)


def drop_gpu_devices() -> None:
    for fd, path in proc.descriptors():
        with contextlib.suppress(OSError):
            if path.startswith(GPU_DEVICES) and stat.S_ISCHR(os.fstat(fd).st_mode):
                blank(fd)


def path_to_descriptor(fd: int) -> str:
    """A path by which another process of this user opens one of ours."""
    return f"/proc/{os.getpid()}/fd/{fd}"


class FileRange(NamedTuple):
    path: str
    offset: int
    size: int
    writable: bool


class MappedFiles:
    """Finds the file behind an address, if mapping it again would show the same bytes."""

    def __init__(self, ignored: tuple[str, ...] = (), holder: int | None = None) -> None:
        """Paths that start with one of ``ignored`` are not given. ``holder`` has the files that lack a name open."""
        self._ignored = ignored
        # A private writable mapping may differ from its file, and stoker's own files are recycled.
        self._ranges = [
            each
            for each in proc.mapped_ranges()
            if each.path and each.inode and (each.shared or not each.writable) and not _is_ours(each.path)
        ]
        self._starts = [each.start for each in self._ranges]
        self._path_to_inode = functools.cache(functools.partial(_path_to_inode, holder or os.getpid()))

    def find(self, address: int, size: int) -> tuple[FileRange, int] | None:
        """The whole mapping that holds these bytes, and how far into it they start."""
        at = bisect.bisect_right(self._starts, address) - 1
        if at < 0 or address + size > self._ranges[at].end:
            return None
        found = self._ranges[at]
        path = self._path_to_inode(found.path, found.inode)
        if path is None or path.startswith(self._ignored):
            return None
        return FileRange(path, found.offset, found.end - found.start, found.writable), address - found.start


def _is_ours(path: str) -> bool:
    return path.endswith("(deleted)") and os.path.basename(path).removeprefix("memfd:").startswith(shm.PREFIX)


def _path_to_inode(holder: int, name: str, inode: int) -> str | None:
    with contextlib.suppress(OSError):
        if os.stat(name).st_ino == inode:
            return name
    for fd, target in proc.descriptors(holder):
        with contextlib.suppress(OSError):
            if target == name and os.stat(path := f"/proc/{holder}/fd/{fd}").st_ino == inode:
                return path
    return None
