"""A model of torch's caching allocator for CUDA, with its default settings and one stream."""

from __future__ import annotations

import bisect
from typing import NamedTuple

_MIB = 1 << 20
_ALIGNMENT = 512
_SMALL_SEGMENT = 2 * _MIB


class Extent(NamedTuple):
    """A part of a segment. Extents sort in the order of best fit."""

    size: int
    start: int
    segment_size: int


class Allocator:
    """Best fit in one of two pools. A segment goes back to the driver only when all of it is free, and on demand."""

    def __init__(self) -> None:
        self.allocated = self.reserved = self._end = 0
        self._pools: dict[bool, list[Extent]] = {True: [], False: []}
        """The free extents of small segments, and of large ones."""
        self._free_at: dict[int, Extent] = {}
        """The free extent that begins or ends at an address."""

    def take(self, size: int, room: int) -> Extent:
        """Past ``room`` it empties its cache, as torch does before it gives up, and then goes on regardless."""
        size = -(-size // _ALIGNMENT) * _ALIGNMENT
        pool = self._pools[size <= _MIB]
        place = bisect.bisect_left(pool, (size,))
        extent = self._remove(pool[place]) if place < len(pool) else self._new_segment(size, room)
        if extent.size - size > (0 if size <= _MIB else _MIB):
            self._add(Extent(extent.size - size, extent.start + size, extent.segment_size))
            extent = Extent(size, extent.start, extent.segment_size)
        self.allocated += extent.size
        return extent

    def free(self, extent: Extent) -> None:
        self.allocated -= extent.size
        for edge in (extent.start, extent.start + extent.size):
            if beside := self._free_at.get(edge):
                self._remove(beside)
                extent = Extent(extent.size + beside.size, min(extent.start, beside.start), extent.segment_size)
        self._add(extent)

    def empty_cache(self) -> None:
        for extent in {each for each in self._free_at.values() if each.size == each.segment_size}:
            self.reserved -= self._remove(extent).size

    def _new_segment(self, size: int, room: int) -> Extent:
        length = _SMALL_SEGMENT if size <= _MIB else 20 * _MIB if size < 10 * _MIB else size + -size % (2 * _MIB)
        if self.reserved + length > room:
            self.empty_cache()
        self.reserved += length
        self._end += _ALIGNMENT + length  # The gap keeps extents of two segments from merging.
        return Extent(length, self._end - length, length)

    def _add(self, extent: Extent) -> None:
        bisect.insort(self._pools[extent.segment_size == _SMALL_SEGMENT], extent)
        self._free_at[extent.start] = self._free_at[extent.start + extent.size] = extent

    def _remove(self, extent: Extent) -> Extent:
        pool = self._pools[extent.segment_size == _SMALL_SEGMENT]
        del self._free_at[extent.start], self._free_at[extent.start + extent.size]
        return pool.pop(bisect.bisect_left(pool, extent))
