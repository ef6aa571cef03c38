"""Read-only mappings of data files that hold no descriptor, and advice to the kernel about their pages."""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.system import cgroups, libc, shm

_MAP_FIXED = 0x10
_ADVICE_BYTES = 128 << 10
"""Linux cuts a longer request down to the device's read-ahead window, of which this is the usual least."""


class _Range:
    address = 0

    def __init__(self, size: int, flags: int, fd: int) -> None:
        self.size = size
        self._unmap = libc.munmap  # Module globals may be gone by the time this is collected.
        self.address = libc.mmap(size, mmap.PROT_READ, flags, fd, 0)

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)

    def view(self) -> shm.Bytes:
        array = np.asarray(shm.Window(self.address, self.size, self))
        array.flags.writeable = False
        return array


def map_file(path: str | os.PathLike[str]) -> shm.Bytes:
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return _Range(size, mmap.MAP_SHARED, file.fileno()).view() if size else np.empty(0, np.uint8)


class Shelf:
    """Files side by side in one range of addresses, so that one NumPy call gathers from any number of them."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        spans = np.array([-(-size // shm.PAGE) * shm.PAGE for size in sizes], np.int64)
        self.offsets: NDArray[np.int64] = np.cumsum(spans) - spans
        self._range = _Range(max(shm.PAGE, int(spans.sum())), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        self.bytes = self._range.view()

    def place(self, number: int, fd: int) -> None:
        if size := self._sizes[number]:
            address = self._range.address + int(self.offsets[number])
            libc.mmap(size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd, 0, address)


def most_mappings() -> int:
    text = cgroups.read_text("/", "proc/sys/vm/max_map_count").strip()
    return int(text) if text.isdigit() else 65_530


def will_need(address: int, size: int) -> None:
    """Have the kernel start to read these bytes of a mapped file, without waiting for them."""
    end = address + size
    for start in range(address - address % shm.PAGE, end, _ADVICE_BYTES):
        libc.madvise(start, min(_ADVICE_BYTES, end - start), mmap.MADV_WILLNEED)


def done_with(address: int, size: int) -> None:
    """Stop counting these bytes of a read-only mapping as this process's memory. They stay in the page cache."""
    libc.madvise(address - address % shm.PAGE, size + address % shm.PAGE, mmap.MADV_DONTNEED)
