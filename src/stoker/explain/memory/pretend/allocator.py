"""A model of torch's caching allocator for CUDA, with its default settings and one stream."""

from __future__ import annotations

import bisect

_MIB = 1 << 20
_GRAIN = 512


class Chunk:
    __slots__ = ("after", "before", "free", "size", "small", "start")

    def __init__(self, start: int, size: int, small: bool) -> None:
        self.start, self.size, self.small = start, size, small
        self.free = False
        self.before: Chunk | None = None
        self.after: Chunk | None = None


class Allocator:
    """Best fit in one of two pools. A segment goes back to the driver only when all of it is free, and on demand."""

    def __init__(self) -> None:
        self.allocated = self.reserved = 0
        self._end = 0
        self._spare: dict[bool, list[tuple[int, int, Chunk]]] = {True: [], False: []}

    def take(self, size: int, room: int) -> Chunk:
        """Past ``room`` it empties its cache, as torch does before it gives up, and then goes on regardless."""
        size = -(-size // _GRAIN) * _GRAIN
        spare = self._spare[size <= _MIB]
        place = bisect.bisect_left(spare, (size,))
        chunk = spare.pop(place)[2] if place < len(spare) else self._new_segment(size, room)
        chunk.free = False
        if chunk.size - size > (0 if chunk.small else _MIB):
            rest = Chunk(chunk.start + size, chunk.size - size, chunk.small)
            rest.before, rest.after = chunk, chunk.after
            if chunk.after is not None:
                chunk.after.before = rest
            chunk.size, chunk.after = size, rest
            self._shelve(rest)
        self.allocated += chunk.size
        return chunk

    def free(self, chunk: Chunk) -> None:
        self.allocated -= chunk.size
        if chunk.after is not None and chunk.after.free:
            self._unshelve(chunk.after)
            _merge(chunk, chunk.after)
        if (before := chunk.before) is not None and before.free:
            self._unshelve(before)
            _merge(before, chunk)
            chunk = before
        self._shelve(chunk)

    def empty_cache(self) -> None:
        for spare in self._spare.values():
            self.reserved -= sum(size for size, _, chunk in spare if not (chunk.before or chunk.after))
            spare[:] = [entry for entry in spare if entry[2].before or entry[2].after]

    def _new_segment(self, size: int, room: int) -> Chunk:
        length = 2 * _MIB if size <= _MIB else 20 * _MIB if size < 10 * _MIB else -(-size // (2 * _MIB)) * 2 * _MIB
        if self.reserved + length > room:
            self.empty_cache()
        self.reserved += length
        self._end += length
        return Chunk(self._end - length, length, size <= _MIB)

    def _shelve(self, chunk: Chunk) -> None:
        chunk.free = True
        bisect.insort(self._spare[chunk.small], (chunk.size, chunk.start, chunk))

    def _unshelve(self, chunk: Chunk) -> None:
        spare = self._spare[chunk.small]
        del spare[bisect.bisect_left(spare, (chunk.size, chunk.start))]


def _merge(first: Chunk, second: Chunk) -> None:
    first.size += second.size
    first.after = second.after
    if second.after is not None:
        second.after.before = first
