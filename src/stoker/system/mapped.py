"""Read-only mappings of data files that hold no descriptor, and advice to the kernel about their pages."""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from stoker.system import libc, proc, shm

_MAP_FIXED = 0x10
_ADVICE_BYTES = 128 << 10
"""Linux cuts a longer request down to the device's read-ahead window, of which this is the usual least."""


def _read_only_view(fd: int | None, size: int) -> shm.Bytes:
    array = shm.Mapping(fd, 0, size, shared=fd is not None, writable=False).view(0, size)
    array.flags.writeable = False
    return array


def map_file(file: BinaryIO) -> shm.Bytes:
    size = os.fstat(file.fileno()).st_size
    return _read_only_view(file.fileno(), size) if size else np.empty(0, np.uint8)


class Shelf:
    """Files side by side in one range of addresses, so that one NumPy call gathers from any number of them."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        spans = np.array([-(-size // shm.PAGE) * shm.PAGE for size in sizes], np.int64)
        self.offsets: NDArray[np.int64] = np.cumsum(spans) - spans
        self.bytes = _read_only_view(None, max(shm.PAGE, int(spans.sum())))

    def place(self, number: int, fd: int) -> None:
        if size := self._sizes[number]:
            address = shm.address_of(self.bytes) + int(self.offsets[number])
            libc.mmap(size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd, 0, address)


def most_mappings() -> int:
    text = proc.read_text("/proc/sys/vm/max_map_count").strip()
    return int(text) if text.isdigit() else 65_530


def will_need(address: int, size: int) -> None:
    """Have the kernel start to read these bytes of a mapped file, without waiting for them."""
    end = address + size
    for start in range(address - address % shm.PAGE, end, _ADVICE_BYTES):
        libc.madvise(start, min(_ADVICE_BYTES, end - start), mmap.MADV_WILLNEED)


def done_with(address: int, size: int) -> None:
    """Stop counting these bytes of a read-only mapping as this process's memory. They stay in the page cache."""
    libc.madvise(address - address % shm.PAGE, size + address % shm.PAGE, mmap.MADV_DONTNEED)
