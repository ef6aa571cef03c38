"""The worker's side of an arena: recycled shared memory that results are built in.

An arena is one sparse file. Its first 16 MiB are the status board. Chunk ``k`` is the range from
``2**k`` to ``2**(k + 1)``, so an offset alone tells either side which chunk to map.
"""

from __future__ import annotations

import functools
import gc
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.system import shm
from stoker.transport.ranges import Ranges
from stoker.transport.recycler import Recycler

FIRST_CHUNK = 24
SMALL = 32 << 10
"""Leaves under this size are plain copies: an extent would cost more than it saves."""
LARGE = 1 << 20
"""Extents from this size are worth a system call to reuse at once."""

_WORTH_RECYCLING = 128 << 10
_TRIM_SECONDS = 2.0
_TRIM_TASKS = 8
_LINGER_LIMIT = 64 << 20

Extent = tuple[int, int]
"""Offset and size in bytes. It occupies whole pages."""


def whole_pages(size: int) -> int:
    return -(-size // shm.PAGE) * shm.PAGE


class Chunks:
    """The mappings of an arena's file, made on first use."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._mappings: dict[int, shm.Mapping] = {}

    def locate(self, offset: int) -> tuple[shm.Mapping, int]:
        base = 1 << (offset.bit_length() - 1)
        mapping = self._mappings.get(base)
        if mapping is None:
            mapping = self._mappings[base] = shm.Mapping(self._fd, base, base)
        return mapping, mapping.address + offset - base

    def clear(self) -> None:
        self._mappings.clear()


class Loan:
    """An extent that is lent to code in the worker, which holds it through views of one window."""

    __slots__ = ("claimed", "extent", "window")

    def __init__(self, extent: Extent, window: weakref.ref[shm.RawMemory]) -> None:
        self.extent = extent
        self.window = window
        self.claimed = False


class Arena:
    def __init__(self, fd: int, look_for_returns: Callable[[], None] = lambda: None) -> None:
        self._fd = fd
        self._look_for_returns = look_for_returns
        self._chunks = Chunks(fd)
        self._next_chunk = FIRST_CHUNK
        self._free = Ranges()
        self._unused = Ranges()
        self._lent: dict[int, Loan] = {}
        self._dropped: deque[int] = deque()
        self._lingering = 0
        self._trimmed_at = time.monotonic()
        self._tasks_since_trim = 0

    def lend(self, size: int) -> shm.Bytes:
        """Memory for the caller to fill. If it ends up in a result, it is sent without a copy."""
        offset, mapping, address = self._take(size)
        window = shm.RawMemory(address, size, mapping)
        on_death = functools.partial(_note, self._dropped, address)
        self._lent[address] = Loan((offset, size), weakref.ref(window, on_death))
        return np.asarray(window)

    def store(self, data: shm.Bytes) -> Extent:
        offset, mapping, address = self._take(data.size)
        np.asarray(shm.RawMemory(address, data.size, mapping))[:] = data
        return offset, data.size

    def claim(self, data: shm.Bytes) -> Loan | None:
        """Reserve for a result the lent block that ``data`` covers exactly, if there is one."""
        block = self._lent.get(shm.address_of(data))
        if block is None or block.claimed or block.extent[1] != data.size:
            return None
        block.claimed = True
        return block

    def hand_over(self, block: Loan) -> Extent:
        """The extent to send for a claimed block: itself, or a copy if the worker still holds a view."""
        window = block.window()
        if window is None:
            del self._lent[self._chunks.locate(block.extent[0])[1]]
            return block.extent
        extent = self.store(np.asarray(window))
        block.claimed = False
        self._lingering += extent[1]
        return extent

    def take_back(self, extents: Iterable[Extent]) -> None:
        for offset, size in extents:
            self._free.add(offset, offset + whole_pages(size))

    def after_task(self) -> None:
        """Return to the system the free pages that a whole period had no use for."""
        if self._lingering > _LINGER_LIMIT:
            self._lingering = 0
            gc.collect()  # A batch in a reference cycle allocates too few objects to trigger this itself.
        self._tasks_since_trim += 1
        if self._tasks_since_trim >= _TRIM_TASKS and time.monotonic() - self._trimmed_at >= _TRIM_SECONDS:
            self._reclaim_dropped()
            for start, end in self._unused:
                shm.punch(self._fd, start, end)
            self._unused = Ranges(self._free)
            self._trimmed_at, self._tasks_since_trim = time.monotonic(), 0

    def _take(self, size: int) -> tuple[int, shm.Mapping, int]:
        size = whole_pages(size)
        if size >= LARGE:
            self._look_for_returns()
        self._reclaim_dropped()
        offset = self._free.lowest_fit(size)
        if offset is None:
            offset = self._grow(size)
        mapping, address = self._chunks.locate(offset)
        self._free.remove(offset, offset + size)
        self._unused.remove(offset, offset + size)
        if size >= LARGE:
            shm.prefault(address, size)
        return offset, mapping, address

    def _reclaim_dropped(self) -> None:
        while self._dropped:
            address = self._dropped.popleft()
            block = self._lent.get(address)
            if block is not None and not block.claimed and block.window() is None:
                del self._lent[address]
                self.take_back([block.extent])

    def _grow(self, size: int) -> int:
        chunk = max(self._next_chunk, (size + shm.PAGE - 1).bit_length())
        base = 1 << chunk
        os.ftruncate(self._fd, 2 * base)
        self._next_chunk = chunk + 1
        # The last page stays out, so that free ranges never merge across two mappings.
        self._free.add(base, 2 * base - shm.PAGE)
        return base


def _note(dropped: deque[int], address: int, _reference: object) -> None:
    dropped.append(address)


_current: tuple[Arena, int, int] | None = None
_local = threading.local()


def install(arena: Arena) -> None:
    """Make this the arena that ``allocate`` uses on the calling thread."""
    global _current
    _current = (arena, os.getpid(), threading.get_ident())


def recycle_with(recycler: Recycler | None) -> Recycler | None:
    """Set what ``allocate`` uses on the calling thread when that has no arena, and return what it used before."""
    before: Recycler | None = getattr(_local, "recycler", None)
    _local.recycler = recycler
    return before


def is_installed() -> bool:
    return _current is not None


def reuses_memory() -> bool:
    """Fresh pages are in the cache, where the kernel has just cleared them. Reused ones are not."""
    return is_installed() or vars(_local).get("recycler") is not None


def allocate(size: int) -> shm.Bytes | None:
    """Bytes in this worker's arena or recycler, or None where ordinary memory is the better place."""
    if size < SMALL:
        return None
    if _current is not None and _current[1:] == (os.getpid(), threading.get_ident()):
        return _current[0].lend(size)
    recycler: Recycler | None = getattr(_local, "recycler", None)
    return recycler.lend(size) if recycler is not None and size >= _WORTH_RECYCLING else None


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """``np.empty`` for a batch: in a worker, what is written here reaches the consumer with no copy."""
    memory = None if dtype.hasobject else allocate(math.prod(shape) * dtype.itemsize)
    return np.empty(shape, dtype) if memory is None else np.ndarray(shape, dtype, memory)
