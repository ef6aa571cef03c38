"""Nameless shared files and mappings of them that hold no descriptor."""

from __future__ import annotations

import errno
import mmap
import os
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.system import libc

PAGE = mmap.PAGESIZE
PREFIX = "stoker-"
Bytes = NDArray[np.uint8]

_PUNCH_HOLE_KEEP_SIZE = 3
_MADV_POPULATE_WRITE = 23


def has_memfd() -> bool:
    """False if the kernel lacks the call, or a sandbox forbids it."""
    try:
        os.close(libc.memfd_create(PREFIX + "probe"))
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES)
    return True


def create(purpose: str) -> int:
    """A new empty file that lives in memory, has no name to leak, and is not limited by /dev/shm."""
    if has_memfd():
        return libc.memfd_create(PREFIX + purpose)
    import tempfile

    fd, path = tempfile.mkstemp(prefix=PREFIX + purpose)
    os.unlink(path)
    return fd


def punch(fd: int, start: int, end: int) -> None:
    """Give the pages of a range back to the system. It reads as zeros afterwards."""
    if end > start:
        libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, start, end - start)


class Mapping:
    """A mapped range of a file, or of no file if ``fd`` is None. It is unmapped when collected.

    Python's own ``mmap`` keeps a duplicate of the descriptor, and batches may outlive every descriptor.
    The kernel counts a private writable mapping as memory in use, and refuses one that is larger than it has.
    """

    address = 0

    def __init__(self, fd: int | None, offset: int, size: int, *, shared: bool = True, writable: bool = True) -> None:
        flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE
        if fd is None:
            fd, flags = -1, flags | mmap.MAP_ANONYMOUS
        self.size = size
        self._unmap = libc.munmap  # Module globals may be gone by the time this is collected.
        self.address = libc.mmap(size, mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0), flags, fd, offset)

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)

    def view(self, start: int, size: int) -> Bytes:
        return np.asarray(RawMemory(self.address + start, size, self))


class RawMemory:
    """Raw memory that ``np.asarray`` accepts. Every view of that array keeps this, and so ``owner``, alive."""

    __slots__ = ("__array_interface__", "__weakref__", "owner")

    def __init__(self, address: int, size: int, owner: Any) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
        self.owner = owner


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def prefault(address: int, size: int) -> None:
    """Fault in a cold range with one call, which is about twice as fast as a fault for each page."""
    if sys.platform == "linux" and not libc.is_resident(address + size - PAGE):
        libc.madvise(address, size, _MADV_POPULATE_WRITE)


def discard(address: int, size: int) -> None:
    """Like ``punch``, for a mapped range whose descriptor may be closed."""
    if hasattr(mmap, "MADV_REMOVE"):
        libc.madvise(address, size, mmap.MADV_REMOVE)
