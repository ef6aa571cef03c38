"""A set of integers kept as sorted, merged ranges: the arena's free list."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator


class Ranges:
    def __init__(self, ranges: Iterable[tuple[int, int]] = ()) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in ranges:
            self.add(start, end)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._starts, self._ends, strict=True)

    def add(self, start: int, end: int) -> None:
        if end <= start:
            return
        first, last = bisect_left(self._ends, start), bisect_right(self._starts, end)
        if first < last:
            start, end = min(start, self._starts[first]), max(end, self._ends[last - 1])
        self._starts[first:last] = [start]
        self._ends[first:last] = [end]

    def remove(self, start: int, end: int) -> None:
        first, last = bisect_right(self._ends, start), bisect_left(self._starts, end)
        if first < last and start < end:
            kept = [(a, b) for a, b in ((self._starts[first], start), (end, self._ends[last - 1])) if a < b]
            self._starts[first:last] = [a for a, _ in kept]
            self._ends[first:last] = [b for _, b in kept]

    def lowest_fit(self, size: int) -> int | None:
        """The lowest start with room. Always choosing it keeps the pages in use few and warm."""
        return next((start for start, end in self if end - start >= size), None)
